//! The fuzz target for the search for guarded files.
//!
//! The input is a program that builds a tree in a temporary folder, which holds `project` and a read-only `outside`.
//! Each instruction has four bytes: an [`Operation`], the folder to work in, one of [`NAMES`], and an operand. Folders
//! and paths are numbered in the order in which they were made. No link or pointer leads out of the temporary folder.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use policy::{Files, Guards, LEVELS, Origin, SecretNames, Tier};

use super::{TempFolder, is_within};
use crate::guard::{Scan, Watcher};

const MAX_INSTRUCTIONS: usize = 64;
const GUARDED_NAMES: [&str; 2] = [".envrc", ".vscode/tasks.json"];
const SECRET: &str = ".env";
const SKIPPED: &str = "node_modules";
const NAMES: [&str; 19] = [
    "a",
    "b",
    ".git",
    "HEAD",
    "objects",
    "refs",
    "config",
    "config.worktree",
    "hooks",
    "commondir",
    "gitdir",
    "modules",
    "worktrees",
    "index",
    ".envrc",
    ".vscode",
    "tasks.json",
    SECRET,
    SKIPPED,
];

#[derive(Clone, Copy)]
enum Operation {
    Folder,
    /// A folder with `HEAD`, `objects` and `refs`.
    GitDir,
    /// A file with the content of a `HEAD`.
    File,
    Link,
    /// A file with the content of a `.git` file.
    GitFile,
    /// A file that holds only a path, as `commondir` and `gitdir` do.
    PathFile,
    /// A config that sets `core.worktree`.
    Config,
    /// An index that lists one submodule.
    Index,
    /// Sets the owner's permissions of the operand, to the low bits of the name's byte.
    Mode,
}

const OPERATIONS: [Operation; 9] = {
    use Operation::*;
    [Folder, GitDir, File, Link, GitFile, PathFile, Config, Index, Mode]
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Folder,
    File,
    Link,
}

/// What the program has built. The checks use this record, and share no code with the search.
struct Tree {
    top: PathBuf,
    kinds: BTreeMap<PathBuf, Kind>,
    paths: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    /// The submodule that each index lists.
    submodules: BTreeMap<PathBuf, PathBuf>,
    modes: BTreeMap<PathBuf, u32>,
}

pub fn scan(program: &[u8]) {
    let temp = TempFolder::new();
    let (root, outside) = (temp.0.join("project"), temp.0.join("outside"));
    let tree = Tree::build(&temp.0, [&root, &outside], program);
    let mut files = Files::default();
    files.add(root.clone(), Tier::ReadWrite, Origin::Project);
    files.add(outside, Tier::ReadOnly, Origin::FLAG);
    let guards = Guards {
        roots: [root.clone()].into(),
        skip: vec![SKIPPED.to_owned().into()],
        secrets: SecretNames { files: vec![SECRET.to_owned().into()], ..SecretNames::default() },
        names: GUARDED_NAMES.map(PathBuf::from).into(),
        folders: vec![".vscode".into()],
        relative_hooks: [(None, "a/hooks".into())].into(),
        ..Guards::default()
    };
    thread_local! {
        // Closing an inotify instance takes longer than all the rest, so the inputs share one.
        static WATCHER: Watcher = Watcher::new();
    }
    WATCHER.with(|watcher| {
        while watcher.read(|_| ()) {}
        let mut scan = Scan::run(&files, &guards, watcher);
        scan.look_into_all_submodules(&mut Default::default());
        scan.check().unwrap();
        tree.assert_nothing_else_is_found(&root, &scan);
        tree.folders.iter().filter(|folder| is_searched(&root, folder)).for_each(|it| tree.assert_found_in(it, &scan));
    });
    for (path, mode) in &tree.modes {
        // A user other than root can't look beneath a locked folder.
        let Ok(metadata) = path.symlink_metadata() else { continue };
        assert_eq!(metadata.permissions().mode() & 0o777, *mode, "the mode of {path:?} is not restored");
    }
}

fn is_searched(root: &Path, folder: &Path) -> bool {
    let is_entered = |rest: &Path| rest.iter().all(|name| name != ".git" && name != SKIPPED);
    folder.strip_prefix(root).is_ok_and(|rest| rest.iter().count() < LEVELS && is_entered(rest))
}

impl Tree {
    fn build(top: &Path, first_folders: [&Path; 2], program: &[u8]) -> Self {
        let (kinds, paths, folders, submodules, modes) = Default::default();
        let mut tree = Self { top: top.to_owned(), kinds, paths, folders, submodules, modes };
        first_folders.into_iter().for_each(|folder| tree.add(folder, Kind::Folder, b""));
        program.as_chunks().0.iter().take(MAX_INSTRUCTIONS).for_each(|instruction| tree.execute(*instruction));
        // Modes are set last, and from the bottom up, so that none gets in the program's way.
        for (path, mode) in tree.modes.iter().rev() {
            fs::set_permissions(path, Permissions::from_mode(*mode)).unwrap();
        }
        tree
    }

    fn execute(&mut self, [operation, folder, name, operand]: [u8; 4]) {
        let folder = pick(&self.folders, folder).clone();
        let path = folder.join(pick(&NAMES, name));
        // The operand's low six bits choose a path. The next bit appends the name, so that a link can dangle or lead
        // to itself, and the top bit makes the path relative.
        let chosen = pick(&self.paths, operand & 0x3f).clone();
        let mut target = if operand & 0x40 == 0 { chosen.clone() } else { chosen.join(pick(&NAMES, name)) };
        if operand & 0x80 != 0 {
            let up = folder.strip_prefix(&self.top).unwrap().iter().map(|_| "..".as_ref());
            target = up.chain(target.strip_prefix(&self.top).unwrap()).collect();
        }
        let line = |start: &str| [start.as_bytes(), target.as_os_str().as_bytes(), b"\n"].concat();
        match pick(&OPERATIONS, operation) {
            Operation::Mode if self.kinds[&chosen] == Kind::Link => {}
            Operation::Mode => drop(self.modes.insert(chosen, u32::from(name & 7) << 6)),
            _ if self.kinds.contains_key(&path) => {}
            Operation::Folder => self.add(&path, Kind::Folder, b""),
            Operation::GitDir => {
                self.add(&path, Kind::Folder, b"");
                self.add(&path.join("HEAD"), Kind::File, b"ref: refs/heads/main\n");
                self.add(&path.join("objects"), Kind::Folder, b"");
                self.add(&path.join("refs"), Kind::Folder, b"");
            }
            Operation::File => self.add(&path, Kind::File, b"ref: refs/heads/main\n"),
            Operation::Link => self.add(&path, Kind::Link, target.as_os_str().as_bytes()),
            Operation::GitFile => self.add(&path, Kind::File, &line("gitdir: ")),
            Operation::PathFile => self.add(&path, Kind::File, &line("")),
            Operation::Config => self.add(&path, Kind::File, &line("[core]\nworktree = ")),
            Operation::Index => {
                // The path is relative to the folder above, which is the worktree if this is a `.git` folder.
                let listed = chosen.strip_prefix(folder.parent().unwrap()).unwrap_or("../outside".as_ref());
                self.add(&path, Kind::File, &index_with_submodule(listed));
                self.submodules.insert(path, listed.to_owned());
            }
        }
    }

    /// The `content` of a link is its target.
    fn add(&mut self, path: &Path, kind: Kind, content: &[u8]) {
        match kind {
            Kind::Folder => fs::create_dir(path).map(|()| self.folders.push(path.to_owned())),
            Kind::File => fs::File::create_new(path).and_then(|mut file| file.write_all(content)),
            Kind::Link => symlink(OsStr::from_bytes(content), path),
        }
        .unwrap();
        self.kinds.insert(path.to_owned(), kind);
        self.paths.push(path.to_owned());
    }

    fn kind(&self, path: &Path) -> Option<Kind> {
        self.kinds.get(path).copied()
    }

    /// A path that leads through a link is not in `kinds`, since the program never builds through one.
    fn assert_nothing_else_is_found(&self, root: &Path, scan: &Scan<'_>) {
        for path in scan.found.keys().chain(&scan.secrets).chain(&scan.git_dirs) {
            assert!(is_within(root, path), "{path:?} is outside the root");
            assert!(self.kind(path).is_some(), "{path:?} is not there, or is behind a link");
        }
        for (path, found) in &scan.found {
            assert_eq!(found.is_link, self.kind(path) == Some(Kind::Link), "{path:?}");
        }
        assert!(scan.worktrees.iter().all(|path| is_within(root, path)), "{:?}", scan.worktrees);
    }

    fn assert_found_in(&self, folder: &Path, scan: &Scan<'_>) {
        for path in GUARDED_NAMES.map(|name| folder.join(name)) {
            // A link on the way to a guarded name is reported in its place.
            let link = path.ancestors().find(|above| self.kind(above) == Some(Kind::Link));
            self.assert_found(link.unwrap_or(&path), &[Kind::Folder, Kind::File, Kind::Link], scan);
        }
        self.assert_found(&folder.join(".vscode"), &[Kind::Folder], scan);
        let secret = folder.join(SECRET);
        assert_eq!(scan.secrets.contains(&secret), self.kind(&secret).is_some_and(|kind| kind != Kind::Folder));

        let has = |name: &str| self.kind(&folder.join(name)).is_some();
        if has("HEAD") && (has("commondir") || has("objects") && has("refs")) {
            self.assert_found_in_git_dir(folder, scan);
        }
        self.assert_found_in_worktree(folder, scan);
    }

    fn assert_found_in_worktree(&self, worktree: &Path, scan: &Scan<'_>) {
        let dot_git = worktree.join(".git");
        self.assert_found(&dot_git, &[Kind::File, Kind::Link], scan);
        if self.kind(&dot_git) == Some(Kind::Folder) {
            self.assert_found_in_git_dir(&dot_git, scan);
            // `git status` enters a submodule at any depth.
            let is_checked_out = |path: &&PathBuf| path.iter().next().is_some() && path.iter().all(|it| it != ".git");
            if let Some(submodule) = self.submodules.get(&dot_git.join("index")).filter(is_checked_out) {
                self.assert_found_in_worktree(&worktree.join(submodule), scan);
            }
        }
    }

    fn assert_found_in_git_dir(&self, git_dir: &Path, scan: &Scan<'_>) {
        for name in ["config", "config.worktree", "commondir", "gitdir"] {
            self.assert_found(&git_dir.join(name), &[Kind::File, Kind::Link], scan);
        }
        self.assert_found(&git_dir.join("hooks"), &[Kind::Folder, Kind::Link], scan);
        for parent in ["worktrees", "modules"].map(|name| git_dir.join(name)) {
            self.assert_found(&parent, &[Kind::Link], scan);
            for inner in NAMES.map(|name| parent.join(name)) {
                self.assert_found(&inner, &[Kind::Link], scan);
                if self.kind(&inner.join("HEAD")).is_some() {
                    self.assert_found_in_git_dir(&inner, scan);
                }
            }
        }
    }

    /// Requires that the search has found `path`, if the program made it as one of `kinds`.
    fn assert_found(&self, path: &Path, kinds: &[Kind], scan: &Scan<'_>) {
        let is_guarded = self.kind(path).is_some_and(|kind| kinds.contains(&kind));
        assert!(!is_guarded || scan.found.contains_key(path), "{path:?} is missed in {:#?}", self.paths);
    }
}

fn pick<T>(choices: &[T], byte: u8) -> &T {
    &choices[usize::from(byte) % choices.len()]
}

/// An index of version 2, with SHA-1 ids and no checksum.
fn index_with_submodule(path: &Path) -> Vec<u8> {
    let path = path.as_os_str().as_bytes();
    let mut entry = [&[0; 24][..], &0o160000_u32.to_be_bytes(), &[0; 12], &[1; 20]].concat();
    entry.extend((path.len() as u16).to_be_bytes().iter().chain(path));
    entry.resize((entry.len() + 1).next_multiple_of(8), 0);
    [b"DIRC\0\0\0\x02\0\0\0\x01", &entry[..], &[0; 20]].concat()
}
