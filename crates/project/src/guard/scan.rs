//! The walk that finds guarded files and project secrets, at launch and during a run. It follows no link.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use policy::{Files, Guarded, Guards, LEVELS, Tier, Wildcard};
use rustix::io::Errno;
use sys::disk::{self, FileType};

use super::unlock::Unlocker;
use super::{Error, PlainFolders, Watcher};
use crate::git::{self, Indexes, Repository};

/// How many levels of `.git/modules` are searched. A submodule's name can have slashes, and each makes a level.
const MODULE_LEVELS: usize = 8;

/// The names that show a folder to be a worktree or a git directory.
const REPOSITORY_MARKERS: [&str; 5] = [".git", "HEAD", "commondir", "objects", "refs"];
const GUARDED_IN_GIT_DIR: [(&str, Guarded); 5] = [
    ("config", Guarded::GitConfig),
    ("config.worktree", Guarded::GitConfig),
    ("hooks", Guarded::Hooks),
    ("commondir", Guarded::CommonDir),
    ("gitdir", Guarded::BackPointer),
];

/// A guarded path that the scan has found.
#[derive(Clone, Debug)]
pub struct Found {
    pub what: Guarded,
    pub is_link: bool,
}

pub struct Scan<'a> {
    pub(super) files: &'a Files,
    pub(super) guards: &'a Guards,
    pub(super) unlocker: Unlocker<'a>,
    watcher: &'a Watcher,
    watched: HashSet<PathBuf>,
    /// The git directories that remain to be searched, while a search of one is under way. This is a queue and not
    /// recursion, because a box can chain any number of them.
    waiting: Option<Vec<PathBuf>>,
    /// The names that the walk looks for. Each has its first component, its whole relative path, and its kind. The kind
    /// is `None` for a name that is only reported.
    names: Vec<(&'a [u8], &'a Path, Option<Guarded>)>,
    /// The first bytes of those names and of the repository markers, so that most files can be skipped quickly.
    initials: [bool; 256],
    failure: Option<Error>,
    /// The guarded paths that the box could change.
    pub found: BTreeMap<PathBuf, Found>,
    /// The found paths that are links. A link can be partway along a guarded path, so each comes with the rest of every
    /// guarded path that goes through it, and that path's kind.
    pub links: BTreeMap<PathBuf, Vec<(PathBuf, Guarded)>>,
    pub git_dirs: BTreeSet<PathBuf>,
    /// The folders that contain a `.git`.
    pub worktrees: BTreeSet<PathBuf>,
    /// The files whose names mark them as secrets.
    pub secrets: BTreeSet<PathBuf>,
    /// The paths that `--guards git` leaves unguarded, and whose changes are only reported.
    pub reported: BTreeSet<PathBuf>,
    /// The folders that the walk has visited and that are not empty.
    pub folders: BTreeSet<PathBuf>,
    /// Only a launch has these.
    pub plain_folders: Option<PlainFolders>,
}

/// For each worktree, a stamp of its index file and the submodule folders that the index listed at that time.
pub type GitlinkCache = HashMap<PathBuf, (String, Vec<PathBuf>)>;

impl<'a> Scan<'a> {
    /// Scans all the places that `guards` names. Each folder is watched before it is read, so no later change is
    /// missed.
    pub fn run(files: &'a Files, guards: &'a Guards, watcher: &'a Watcher) -> Self {
        Self::run_skipping(files, guards, watcher, None)
    }

    /// Like [`Self::run`], but neither lists nor watches the `plain_folders`.
    pub fn run_skipping(
        files: &'a Files,
        guards: &'a Guards,
        watcher: &'a Watcher,
        plain_folders: Option<PlainFolders>,
    ) -> Self {
        // The order matters, because the first kind found for a path is kept. A folder that is both a guarded name and
        // a settings folder is thus guarded as a whole.
        let lists = [
            (&guards.names, Some(Guarded::File)),
            (&guards.folders, Some(Guarded::Settings)),
            (&guards.reported_names, None),
        ];
        let first_part =
            |name: &'a Path| name.as_os_str().as_encoded_bytes().split(|&byte| byte == b'/').next().unwrap_or_default();
        let names = lists
            .into_iter()
            .flat_map(|(names, what)| names.iter().map(move |it| (first_part(it), it.as_path(), what)));
        let (names, mut initials): (Vec<_>, _) = (names.collect(), [false; 256]);
        let all = names
            .iter()
            .map(|(_, name, _)| initial(&as_compared(name.as_os_str())))
            .chain(REPOSITORY_MARKERS.iter().map(initial));
        all.for_each(|letter| initials[usize::from(letter)] = true);
        let mut scan = Self {
            files,
            guards,
            unlocker: Unlocker::new(files),
            watcher,
            watched: HashSet::new(),
            waiting: None,
            names,
            initials,
            failure: None,
            found: BTreeMap::new(),
            links: BTreeMap::new(),
            git_dirs: BTreeSet::new(),
            worktrees: BTreeSet::new(),
            secrets: BTreeSet::new(),
            reported: BTreeSet::new(),
            folders: BTreeSet::new(),
            plain_folders,
        };
        guards.roots.iter().for_each(|root| scan.walk(root, LEVELS + guards.extra_levels));
        guards.git_dirs.iter().for_each(|git_dir| scan.git_dir(git_dir));
        guards.paths.iter().for_each(|(path, what)| scan.look_for(path, *what));
        scan.look_for_relative_hooks();
        scan
    }

    /// Returns the file names whose creation or removal can change what a scan finds.
    pub fn watched_names(guards: &Guards) -> HashSet<OsString> {
        let of_git = GUARDED_IN_GIT_DIR.iter().map(|(name, _)| *name).chain(REPOSITORY_MARKERS).chain([
            "modules",
            "worktrees",
            "index",
        ]);
        let hooks = guards.relative_hooks.iter().map(|(_, value)| value);
        let listed = guards
            .names
            .iter()
            .chain(&guards.folders)
            .chain(guards.paths.keys())
            .chain(hooks)
            .flat_map(|path| path.iter());
        listed.chain(of_git.map(OsStr::new)).map(OsStr::to_owned).collect()
    }

    /// Fails if some folder could not be read.
    pub fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Looks for one guarded path, if the box could create or change it.
    pub fn look_for(&mut self, path: &Path, what: Guarded) {
        let Some((base, rule)) = path.parent().and_then(|parent| self.files.rule_for(parent)) else { return };
        if let (Tier::ReadWrite, Ok(rest)) = (rule.tier, path.strip_prefix(base)) {
            self.probe(base, rest, what);
        }
    }

    /// Scans the submodules that the index of the worktree at `root` lists. They are scanned at any depth, because `git
    /// status` on the host enters them. Returns the path of each one's `.git`.
    pub fn look_into_submodules(&mut self, root: &Path, indexes: &mut Indexes) -> Vec<PathBuf> {
        let Some(repository) = Repository::at(root) else { return Vec::new() };
        let listed = indexes.submodules(&repository);
        let folders = match listed {
            Some(paths) => paths.iter().map(|path| root.join(path)).collect(),
            // Git may be able to read an index that we can't, so search the whole worktree instead.
            None if self.kind(&repository.git_dir.join("index")).is_some() => self.repositories_beneath(root),
            None => Vec::new(),
        };
        self.look_into(folders)
    }

    fn look_into(&mut self, folders: Vec<PathBuf>) -> Vec<PathBuf> {
        let pointers: Vec<PathBuf> = folders.iter().map(|folder| folder.join(".git")).collect();
        pointers.iter().for_each(|pointer| self.look_for(pointer, Guarded::Pointer));
        self.worktrees.extend(folders);
        pointers
    }

    /// Scans the submodules of every worktree found, and theirs in turn. An index is not read again if its stamp in
    /// `known` still matches.
    pub fn look_into_all_submodules(&mut self, known: &mut GitlinkCache) {
        let (mut done, mut indexes) = (BTreeSet::new(), Indexes::default());
        while done.len() < self.worktrees.len() {
            for root in self.worktrees.difference(&done).cloned().collect::<Vec<_>>() {
                let index = Repository::at(&root).and_then(|it| disk::stat(&it.git_dir.join("index")).ok());
                let stamp =
                    index.map(|it| format!("{} {} {}.{}", it.st_ino, it.st_size, it.st_ctime, it.st_ctime_nsec));
                match known.get(&root).filter(|(then, _)| Some(then) == stamp.as_ref()) {
                    Some((_, folders)) => drop(self.look_into(folders.clone())),
                    None => {
                        let pointers = self.look_into_submodules(&root, &mut indexes);
                        let folders = pointers.iter().filter_map(|it| it.parent().map(Path::to_owned)).collect();
                        known.extend(stamp.map(|stamp| (root.clone(), (stamp, folders))));
                    }
                }
                done.insert(root);
            }
        }
        self.look_for_relative_hooks();
    }

    /// Returns every folder at or beneath `root` that contains a `.git`.
    fn repositories_beneath(&mut self, root: &Path) -> Vec<PathBuf> {
        let (mut found, mut waiting) = (Vec::new(), vec![root.to_owned()]);
        while let Some(folder) = waiting.pop() {
            let entries = self.unlocker.within(&folder, || disk::list(&folder));
            for (name, kind) in self.unless_absent(&folder, entries).unwrap_or_default() {
                if name == ".git" {
                    found.push(folder.clone());
                } else if kind == FileType::Directory {
                    waiting.push(folder.join(name));
                }
            }
        }
        found
    }

    /// Scans `folder`, and the folders beneath it down to a depth of `levels`.
    fn walk(&mut self, folder: &Path, levels: usize) {
        if self.plain_folders.as_mut().is_some_and(|plain| plain.skip(folder, levels > 1)) {
            self.folders.insert(folder.to_owned());
            return;
        }
        let entries = self.list(folder);
        self.folders.extend((!entries.is_empty()).then(|| folder.to_owned()));
        // Names are compared without case, because a tool on a case-insensitive file system would find any spelling.
        let likely = entries.iter().map(|(name, _)| as_compared(name));
        let likely: Vec<_> = likely.filter(|name| self.initials[usize::from(initial(name))]).collect();
        let has = |wanted: &[u8]| {
            let wanted = as_compared(OsStr::from_bytes(wanted));
            likely.iter().any(|name| name.eq_ignore_ascii_case(&wanted))
        };
        let mut is_plain = !has(b"HEAD") && !has(b".git");
        // Git treats any folder with these names in it as a git directory, whatever the folder is called.
        if has(b"HEAD") && (has(b"commondir") || has(b"objects") && has(b"refs")) {
            self.git_dir(folder);
        }
        if has(b".git") {
            self.worktrees.insert(folder.to_owned());
            self.probe(folder, ".git".as_ref(), Guarded::Pointer);
        }
        let wanted = if likely.is_empty() { [].iter() } else { self.names.iter() };
        for (_, name, what) in wanted.filter(|(first, ..)| has(first)).copied().collect::<Vec<_>>() {
            is_plain = false;
            match what {
                Some(what) => self.probe(folder, name, what),
                None => self.reported.extend(Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())),
            }
        }
        for (name, kind) in &entries {
            let is_folder = *kind == FileType::Directory;
            if self.guards.secrets.matches(name, is_folder) {
                is_plain = false;
                self.secrets.insert(folder.join(name));
            }
            if is_folder && levels > 1 && name != ".git" && !Wildcard::any(&self.guards.skip, name) {
                is_plain = false;
                let below = folder.join(name);
                if self.files.readable(&below) && !self.guards.roots.contains(&below) {
                    self.walk(&below, levels - 1);
                }
            }
        }
        if let Some(plain) = self.plain_folders.as_mut().filter(|_| is_plain) {
            plain.add(folder, levels > 1, entries.len());
        }
    }

    /// Scans a git directory, and those of its worktrees and submodules.
    fn git_dir(&mut self, folder: &Path) {
        if !self.files.writable(folder) || !self.git_dirs.insert(folder.to_owned()) {
            return;
        }
        if let Some(waiting) = &mut self.waiting {
            return waiting.push(folder.to_owned());
        }
        self.waiting = Some(vec![folder.to_owned()]);
        while let Some(folder) = self.waiting.as_mut().and_then(Vec::pop) {
            for (name, what) in GUARDED_IN_GIT_DIR {
                self.probe(&folder, name.as_ref(), what);
            }
            self.inner_git_dirs(&folder.join("worktrees"), 1);
            self.inner_git_dirs(&folder.join("modules"), MODULE_LEVELS);
        }
        self.waiting = None;
    }

    /// Scans the git directories in a `worktrees` or `modules` folder. Git uses whatever it finds there, so anything
    /// that we can't inspect, such as a link or a folder that is too deep, is itself recorded as a guarded path.
    fn inner_git_dirs(&mut self, folder: &Path, levels: usize) {
        match self.kind(folder) {
            Some(FileType::Symlink) => self.record(folder, Guarded::Pointer, Some(PathBuf::new())),
            Some(FileType::Directory) if levels == 0 => self.record(folder, Guarded::File, None),
            Some(FileType::Directory) => {
                for (name, kind) in self.list(folder) {
                    let below = folder.join(name);
                    let is_worktree = kind == FileType::Directory && folder.ends_with("worktrees");
                    if is_worktree || self.kind(&below.join("HEAD")).is_some() {
                        self.git_dir(&below);
                    }
                    if !is_worktree && !git::is_git_dir(&below) {
                        self.inner_git_dirs(&below, levels - 1);
                    }
                }
            }
            _ => {}
        }
    }

    /// Looks for the guarded path `rest` beneath `base`, one component at a time. If it meets a link, it records that.
    fn probe(&mut self, base: &Path, rest: &Path, what: Guarded) {
        let mut at = base.to_owned();
        let mut parts = rest.iter();
        while let Some(part) = parts.next() {
            self.watch(&at);
            at.push(part);
            let beyond = parts.as_path();
            match self.kind(&at) {
                // A link in place of a settings folder is recorded when the guarded names inside it are probed.
                Some(FileType::Symlink) if what == Guarded::Settings => return,
                Some(FileType::Symlink) => return self.record(&at, what, Some(beyond.to_owned())),
                Some(kind) if beyond.as_os_str().is_empty() => return self.inspect(&at, kind, what),
                Some(FileType::Directory) => {}
                _ => return,
            }
        }
    }

    /// Records an existing guarded path. If it is a pointer, this also scans the git directory that it leads to.
    fn inspect(&mut self, path: &Path, kind: FileType, what: Guarded) {
        let leads_to = match (what, kind == FileType::Directory) {
            (Guarded::Pointer, true) => return self.git_dir(path),
            (Guarded::Pointer, false) => git::pointer_target(path),
            (Guarded::CommonDir, false) => git::read_path_file(path),
            (Guarded::File, _) | (Guarded::Hooks | Guarded::Settings, true) => None,
            (Guarded::GitConfig | Guarded::BackPointer, false) => None,
            // A folder where a file is expected, or the reverse, can't be used, so it needs no guard.
            (Guarded::GitConfig | Guarded::CommonDir | Guarded::BackPointer, true) => return,
            (Guarded::Hooks | Guarded::Settings, false) => return,
        };
        self.record(path, what, None);
        if let Some((folder, target)) = path.parent().zip(leads_to) {
            let target = disk::resolve(&folder.join(target)).real;
            if self.files.writable(&target) && self.kind(&target.join("HEAD")).is_some() {
                self.git_dir(&target);
            }
        }
    }

    /// Adds `path` to the results, unless the user has lifted its guard or the box can't write its folder.
    fn record(&mut self, path: &Path, what: Guarded, beyond_link: Option<PathBuf>) {
        let lifted = self.files.rule_on(path).is_some_and(|rule| rule.tier == Tier::ReadWrite && rule.origin.is_user());
        if (!lifted || what == Guarded::Settings) && path.parent().is_some_and(|parent| self.files.writable(parent)) {
            self.found.entry(path.to_owned()).or_insert(Found { what, is_link: beyond_link.is_some() });
            if let Some(way) = beyond_link.map(|rest| (rest, what)) {
                let ways = self.links.entry(path.to_owned()).or_default();
                ways.extend((!ways.contains(&way)).then_some(way));
            }
        }
    }

    /// Watches `folder`, and then lists it.
    pub fn list(&mut self, folder: &Path) -> Vec<(OsString, FileType)> {
        self.watch(folder);
        let entries = self.unlocker.within(folder, || disk::list(folder));
        self.unless_absent(folder, entries).unwrap_or_default()
    }

    fn kind(&mut self, path: &Path) -> Option<FileType> {
        let stat = self.unlocker.within(path.parent()?, || disk::stat(path));
        self.unless_absent(path, stat).map(|stat| disk::type_of(&stat))
    }

    fn watch(&mut self, folder: &Path) {
        if !self.watched.contains(folder) && self.files.writable(folder) {
            self.watched.insert(folder.to_owned());
            let _ = self.unlocker.within(folder, || self.watcher.add(folder));
        }
    }

    /// Treats a missing or unreachable path as absent, and keeps any other error for [`Self::check`].
    fn unless_absent<T>(&mut self, path: &Path, result: Result<T, Errno>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::PERM | Errno::NAMETOOLONG) => {}
            Err(cause) => self.failure = Some(Error::Search { path: path.to_owned(), cause: cause.into() }),
        }
        None
    }
}

/// Folds a name unless it is ASCII, whose case is cheaper to ignore in each comparison.
fn as_compared(name: &OsStr) -> Cow<'_, OsStr> {
    if name.is_ascii() { name.into() } else { policy::fold(name).into_os_string().into() }
}

fn initial(name: &impl AsRef<OsStr>) -> u8 {
    name.as_ref().as_encoded_bytes().first().map_or(0, u8::to_ascii_lowercase)
}

#[cfg(test)]
mod tests {
    use policy::Origin;

    use super::*;

    /// The scan finds a repository by the names in its folder. On APFS, git would open these under their plain names.
    #[test]
    fn a_name_counts_in_each_spelling_that_apfs_folds() {
        for (names, expected) in [(["HEAD", "objectſ", "REFſ"], 1), (["HEAD", "objectś", "refs"], 0)] {
            let folder = tempfile::tempdir().unwrap();
            let root = folder.path().canonicalize().unwrap();
            names.iter().for_each(|name| std::fs::create_dir(root.join(name)).unwrap());
            let mut files = Files::default();
            files.add(root.clone(), Tier::ReadWrite, Origin::Project);
            let guards = Guards { roots: [root].into(), ..Guards::default() };
            assert_eq!(Scan::run(&files, &guards, &Watcher::new()).git_dirs.len(), expected, "{names:?}");
        }
    }
}
