//! The one walk that finds guarded files and project secrets. It follows no link.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::io::Errno;

use super::access::Access;
use super::{Error, Watcher};
use crate::disk::{self, FileType};
use crate::git;
use crate::policy::{Files, Guarded, Guards, Origin, Tier, Wildcard};

/// Folders listed from a root down: `a/b/.env` is found.
const LEVELS: usize = 3;
/// Folders in a submodule's name.
const MODULE_LEVELS: usize = 8;

const IN_GIT_DIR: [(&str, Guarded); 5] = [
    ("config", Guarded::GitConfig),
    ("config.worktree", Guarded::GitConfig),
    ("hooks", Guarded::Hooks),
    ("commondir", Guarded::CommonDir),
    ("gitdir", Guarded::BackPointer),
];

#[derive(Clone, Debug)]
pub struct Found {
    pub what: Guarded,
    /// If this is a link: the rest of the way from it to the guarded file.
    pub beyond_link: Option<PathBuf>,
}

pub struct Scan<'a> {
    pub(super) files: &'a Files,
    pub(super) guards: &'a Guards,
    pub(super) access: Access<'a>,
    watcher: &'a Watcher,
    watched: HashSet<PathBuf>,
    secret_names: &'a [Wildcard],
    failure: Option<Error>,
    /// The guarded paths that the box could change.
    pub found: BTreeMap<PathBuf, Found>,
    pub git_dirs: BTreeSet<PathBuf>,
    /// The folders that hold a `.git`.
    pub worktrees: BTreeSet<PathBuf>,
    /// The files with one of the secret names.
    pub secrets: BTreeSet<PathBuf>,
}

impl<'a> Scan<'a> {
    /// Each folder is watched before it is read, so that no later change is missed.
    pub fn run(files: &'a Files, guards: &'a Guards, watcher: &'a Watcher, secret_names: &'a [Wildcard]) -> Self {
        let mut scan = Self {
            files,
            guards,
            access: Access::new(files),
            watcher,
            watched: HashSet::new(),
            secret_names,
            failure: None,
            found: BTreeMap::new(),
            git_dirs: BTreeSet::new(),
            worktrees: BTreeSet::new(),
            secrets: BTreeSet::new(),
        };
        guards.roots.iter().for_each(|root| scan.walk(root, LEVELS));
        guards.git_dirs.iter().for_each(|git_dir| scan.git_dir(git_dir));
        guards.paths.iter().for_each(|(path, what)| scan.look_for(path, *what));
        scan
    }

    /// The names whose coming or going can change what a scan finds.
    pub fn telling_names(guards: &Guards) -> HashSet<OsString> {
        let of_git = IN_GIT_DIR.iter().map(|(name, _)| *name).chain([".git", "HEAD", "objects", "refs"]);
        let listed = guards.names.iter().chain(guards.paths.keys()).flat_map(|path| path.iter());
        listed.chain(of_git.map(OsStr::new)).map(OsStr::to_owned).collect()
    }

    /// Whether every folder could be read.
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

    /// Also looks into the repositories that an index lists as submodules, however deep, because `git status` on the
    /// host enters them. Nothing says what was there at launch, so only what has changed `since` then counts.
    pub fn look_into_submodules(&mut self, since: SystemTime) {
        let walked: BTreeSet<PathBuf> = self.found.keys().cloned().collect();
        let mut waiting: Vec<PathBuf> = self.worktrees.iter().cloned().collect();
        while let Some(root) = waiting.pop() {
            let index = git::Repository::at(&root).as_ref().and_then(git::Index::read);
            for submodule in index.iter().flat_map(git::Index::submodules).map(|path| root.join(path)) {
                if self.worktrees.insert(submodule.clone()) {
                    self.look_for(&submodule.join(".git"), Guarded::Pointer);
                    waiting.push(submodule);
                }
            }
        }
        // File times come from a coarser clock.
        let since = since.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().saturating_sub(1).cast_signed();
        self.found.retain(|path, _| walked.contains(path) || !disk::stat(path).is_ok_and(|stat| stat.st_ctime < since));
    }

    fn walk(&mut self, folder: &Path, levels: usize) {
        let entries = self.list(folder);
        let has = |wanted: &OsStr| entries.iter().any(|(name, _)| name == wanted);
        // Git takes any such folder for a repository, whatever its name.
        if has("HEAD".as_ref()) && (has("commondir".as_ref()) || has("objects".as_ref()) && has("refs".as_ref())) {
            self.git_dir(folder);
        }
        if has(".git".as_ref()) {
            self.worktrees.insert(folder.to_owned());
            self.probe(folder, ".git".as_ref(), Guarded::Pointer);
        }
        for name in self.guards.names.iter().filter(|name| name.iter().next().is_some_and(has)) {
            self.probe(folder, name, Guarded::File);
        }
        for (name, kind) in &entries {
            if *kind != FileType::Directory {
                if Wildcard::any(self.secret_names, name) {
                    self.secrets.insert(folder.join(name));
                }
            } else if levels > 1 && name != ".git" && !Wildcard::any(&self.guards.skip, name) {
                let below = folder.join(name);
                if self.files.readable(&below) && !self.guards.roots.contains(&below) {
                    self.walk(&below, levels - 1);
                }
            }
        }
    }

    fn git_dir(&mut self, folder: &Path) {
        if !self.files.writable(folder) || !self.git_dirs.insert(folder.to_owned()) {
            return;
        }
        for (name, what) in IN_GIT_DIR {
            self.probe(folder, name.as_ref(), what);
        }
        self.folders_in(&folder.join("worktrees")).iter().for_each(|worktree| self.git_dir(worktree));
        self.modules(&folder.join("modules"), MODULE_LEVELS);
    }

    fn modules(&mut self, folder: &Path, levels: usize) {
        for below in self.folders_in(folder) {
            if self.kind(&below.join("HEAD")).is_some() {
                self.git_dir(&below);
            } else if levels > 1 {
                self.modules(&below, levels - 1);
            }
        }
    }

    /// Goes from `base` along `rest`, and stops at a link.
    fn probe(&mut self, base: &Path, rest: &Path, what: Guarded) {
        let mut at = base.to_owned();
        let mut parts = rest.iter();
        while let Some(part) = parts.next() {
            self.watch(&at, false);
            at.push(part);
            let beyond = parts.as_path();
            match self.kind(&at) {
                Some(FileType::Symlink) => return self.record(&at, what, Some(beyond.to_owned())),
                Some(kind) if beyond.as_os_str().is_empty() => return self.arrive(&at, kind, what),
                Some(FileType::Directory) => {}
                _ => return,
            }
        }
    }

    fn arrive(&mut self, path: &Path, kind: FileType, what: Guarded) {
        let leads_to = match (what, kind == FileType::Directory) {
            (Guarded::Pointer, true) => return self.git_dir(path),
            (Guarded::Pointer, false) => git::pointer_target(path),
            (Guarded::CommonDir, false) => git::named_in(path),
            (Guarded::Hooks, true) => {
                self.watch(path, true);
                None
            }
            (Guarded::File, _) | (Guarded::GitConfig | Guarded::BackPointer, false) => None,
            // Git can't use a folder as a file, nor the reverse.
            (Guarded::GitConfig | Guarded::CommonDir | Guarded::BackPointer, true) | (Guarded::Hooks, false) => return,
        };
        self.record(path, what, None);
        if let Some((folder, target)) = path.parent().zip(leads_to) {
            let target = disk::resolve(&folder.join(target)).real;
            if self.files.writable(&target) && self.kind(&target.join("HEAD")).is_some() {
                self.git_dir(&target);
            }
        }
    }

    fn record(&mut self, path: &Path, what: Guarded, beyond_link: Option<PathBuf>) {
        let lifted =
            self.files.rule_on(path).is_some_and(|rule| (rule.tier, rule.origin) == (Tier::ReadWrite, Origin::User));
        if !lifted && path.parent().is_some_and(|parent| self.files.writable(parent)) {
            self.found.entry(path.to_owned()).or_insert(Found { what, beyond_link });
        }
    }

    fn folders_in(&mut self, folder: &Path) -> Vec<PathBuf> {
        let entries = self.list(folder).into_iter();
        entries.filter(|(_, kind)| *kind == FileType::Directory).map(|(name, _)| folder.join(name)).collect()
    }

    pub fn list(&mut self, folder: &Path) -> Vec<(OsString, FileType)> {
        self.watch(folder, false);
        let entries = self.access.within(folder, || disk::list(folder));
        self.unless_absent(folder, entries).unwrap_or_default()
    }

    fn kind(&mut self, path: &Path) -> Option<FileType> {
        let stat = self.access.within(path.parent()?, || disk::stat(path));
        self.unless_absent(path, stat).map(|stat| disk::type_of(&stat))
    }

    fn watch(&mut self, folder: &Path, wholly: bool) {
        if self.files.writable(folder) && (self.watched.insert(folder.to_owned()) || wholly) {
            let _ = self.access.within(folder, || self.watcher.add(folder, wholly));
        }
    }

    fn unless_absent<T>(&mut self, path: &Path, result: Result<T, Errno>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS | Errno::PERM | Errno::NAMETOOLONG) => {}
            Err(cause) => self.failure = Some(Error::Search { path: path.to_owned(), cause: cause.into() }),
        }
        None
    }
}
