//! The one walk that finds guarded files and project secrets. It follows no link.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::access::Access;
use super::{Error, Watcher};
use crate::disk::{self, FileType};
use crate::git::{self, Indexes, Repository};
use crate::policy::{Files, Guarded, Guards, Tier, Wildcard};

/// Folders listed from a root down: `a/b/.env` is found.
pub const LEVELS: usize = 3;
/// Folders in a submodule's name.
const MODULE_LEVELS: usize = 8;

/// What shows a folder to be a worktree or a git directory.
const OF_REPOSITORY: [&str; 5] = [".git", "HEAD", "commondir", "objects", "refs"];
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
    /// The first letters of the names that the walk looks for, by which it passes over most others.
    initials: BTreeSet<u8>,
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
            initials: guards.names.iter().map(initial).chain(OF_REPOSITORY.iter().map(initial)).collect(),
            failure: None,
            found: BTreeMap::new(),
            git_dirs: BTreeSet::new(),
            worktrees: BTreeSet::new(),
            secrets: BTreeSet::new(),
        };
        guards.roots.iter().for_each(|root| scan.walk(root, LEVELS));
        guards.git_dirs.iter().for_each(|git_dir| scan.git_dir(git_dir));
        guards.paths.iter().for_each(|(path, what)| scan.look_for(path, *what));
        scan.look_for_relative_hooks();
        scan
    }

    /// The names whose coming or going can change what a scan finds.
    pub fn telling_names(guards: &Guards) -> HashSet<OsString> {
        let of_git = IN_GIT_DIR.iter().map(|(name, _)| *name).chain(OF_REPOSITORY).chain(["modules", "worktrees"]);
        let hooks = guards.relative_hooks.iter().map(|(_, value)| value);
        let listed = guards.names.iter().chain(guards.paths.keys()).chain(hooks).flat_map(|path| path.iter());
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

    /// Looks into the repositories that the index of the worktree at `root` lists, however deep, because
    /// `git status` on the host enters them. Returns where their `.git` would be.
    pub fn look_into_submodules(&mut self, root: &Path, indexes: &mut Indexes) -> Vec<PathBuf> {
        let Some(repository) = Repository::at(root) else { return Vec::new() };
        let listed = indexes.submodules(&repository);
        let folders = match listed {
            Some(paths) => paths.iter().map(|path| root.join(path)).collect(),
            // Git may read an index that we can't.
            None if self.kind(&repository.git_dir.join("index")).is_some() => self.repositories_beneath(root),
            None => Vec::new(),
        };
        let pointers: Vec<PathBuf> = folders.iter().map(|folder| folder.join(".git")).collect();
        pointers.iter().for_each(|pointer| self.look_for(pointer, Guarded::Pointer));
        self.worktrees.extend(folders);
        pointers
    }

    pub fn look_into_all_submodules(&mut self) {
        let (mut done, mut indexes) = (BTreeSet::new(), Indexes::default());
        while let Some(root) = self.worktrees.difference(&done).next().cloned() {
            self.look_into_submodules(&root, &mut indexes);
            done.insert(root);
        }
        self.look_for_relative_hooks();
    }

    fn repositories_beneath(&mut self, root: &Path) -> Vec<PathBuf> {
        let (mut found, mut waiting) = (Vec::new(), vec![root.to_owned()]);
        while let Some(folder) = waiting.pop() {
            let entries = self.access.within(&folder, || disk::list(&folder));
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

    fn walk(&mut self, folder: &Path, levels: usize) {
        let entries = self.list(folder);
        // Where the file system ignores case, so does the host that looks for the file.
        let likely = entries.iter().map(|(name, _)| name).filter(|name| self.initials.contains(&initial(name)));
        let likely: Vec<&OsString> = likely.collect();
        let has = |wanted: &OsStr| likely.iter().any(|name| name.eq_ignore_ascii_case(wanted));
        // Git takes any such folder for a repository, whatever its name.
        if has("HEAD".as_ref()) && (has("commondir".as_ref()) || has("objects".as_ref()) && has("refs".as_ref())) {
            self.git_dir(folder);
        }
        if has(".git".as_ref()) {
            self.worktrees.insert(folder.to_owned());
            self.probe(folder, ".git".as_ref(), Guarded::Pointer);
        }
        for name in self.guards.names.iter().filter(|name| !likely.is_empty() && name.iter().next().is_some_and(has)) {
            self.probe(folder, name, Guarded::File);
        }
        for (name, kind) in &entries {
            let is_folder = *kind == FileType::Directory;
            if Wildcard::any(if is_folder { &self.guards.secret_folders } else { self.secret_names }, name) {
                self.secrets.insert(folder.join(name));
            }
            if is_folder && levels > 1 && name != ".git" && !Wildcard::any(&self.guards.skip, name) {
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
        self.inner_git_dirs(&folder.join("worktrees"), 1);
        self.inner_git_dirs(&folder.join("modules"), MODULE_LEVELS);
    }

    /// Git takes up what it finds here, so what can't be inspected, a link or a folder too deep, is a find itself.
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
        let lifted = self.files.rule_on(path).is_some_and(|rule| rule.tier == Tier::ReadWrite && rule.origin.is_user());
        if !lifted && path.parent().is_some_and(|parent| self.files.writable(parent)) {
            self.found.entry(path.to_owned()).or_insert(Found { what, beyond_link });
        }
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

fn initial(name: &impl AsRef<OsStr>) -> u8 {
    name.as_ref().as_encoded_bytes().first().map_or(0, u8::to_ascii_lowercase)
}
