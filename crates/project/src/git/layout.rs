//! Finds a repository's worktree, git directory and common directory, as gitrepository-layout(5) describes them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sys::disk::{self, FileType};

use super::Config;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    /// The top folder of the worktree.
    pub root: PathBuf,
    pub git_dir: PathBuf,
    /// Holds the config, refs and objects. It differs from `git_dir` only in a linked worktree.
    pub common_dir: PathBuf,
}

impl Repository {
    /// The repository whose worktree starts at `root`. A box can write a `.git` file that names any folder, so such a
    /// file counts only if that folder points back at `root`, with its `gitdir` file or with `core.worktree`.
    pub fn at(root: &Path) -> Option<Self> {
        let dot_git = root.join(".git");
        if disk::kind(&dot_git)? == FileType::Directory {
            return Some(Self { root: root.to_owned(), git_dir: dot_git.clone(), common_dir: dot_git });
        }
        let git_dir = disk::resolve(&root.join(pointer_target(&dot_git)?)).real;
        let leads_to = |path: &Path, expected: &Path| disk::resolve(&git_dir.join(path)).real == expected;
        let common_dir = match read_path_file(&git_dir.join("gitdir")) {
            // A linked worktree. Its common directory is derived from the path of its git directory, because a box that
            // made this folder could point its `commondir` file anywhere.
            Some(back) => {
                let worktrees = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?;
                worktrees.parent().filter(|_| leads_to(&back, &dot_git))?.to_owned()
            }
            // A submodule, or another repository with a separate git directory.
            None => {
                let names_root = |name: &str| {
                    let config = Config::read(&git_dir.join(name));
                    config.last("core.worktree").is_some_and(|worktree| leads_to(worktree.as_ref(), root))
                };
                ["config", "config.worktree"].into_iter().any(names_root).then_some(())?;
                git_dir.clone()
            }
        };
        is_git_dir(&common_dir).then(|| Self { root: root.to_owned(), git_dir, common_dir })
    }

    /// The nearest repository whose worktree starts above `path`.
    pub fn around(path: &Path) -> Option<Self> {
        path.ancestors().skip(1).find_map(Self::at)
    }

    /// Whether git holds the index lock, which means that it may be changing the worktree too.
    pub fn is_busy(&self) -> bool {
        disk::kind(&self.git_dir.join("index.lock")).is_some()
    }
}

/// The directory whose config git reads in the worktree at `root`. Like git, this does not check that the directory
/// points back at the worktree, so the result must never be used to grant access.
pub fn common_dir_of(root: &Path) -> PathBuf {
    let dot_git = root.join(".git");
    let git_dir = disk::resolve(&pointer_target(&dot_git).map_or(dot_git, |target| root.join(target))).real;
    let worktrees = git_dir.parent().filter(|parent| parent.ends_with("worktrees"));
    worktrees.and_then(Path::parent).unwrap_or(&git_dir).to_owned()
}

/// If the `gitdir` file at `back_pointer` names a worktree that the box can't read, returns the git directory that
/// holds the file.
pub fn unseen_worktree<'a>(back_pointer: &'a Path, files: &policy::Files) -> Option<&'a Path> {
    let (git_dir, pointer) = back_pointer.parent().zip(read_path_file(back_pointer))?;
    (!files.readable(&disk::resolve(&git_dir.join(pointer)).real)).then_some(git_dir)
}

/// Whether git would accept `folder` as a complete git directory, with its own objects and refs.
pub fn is_git_dir(folder: &Path) -> bool {
    let names_a_commit = |head: Vec<u8>| {
        head.starts_with(b"ref: refs/") || head.get(..40).is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
    };
    disk::read(&folder.join("HEAD"), disk::SMALL_FILE).is_ok_and(names_a_commit)
        && ["objects", "refs"]
            .iter()
            .all(|name| rustix::fs::access(folder.join(name), rustix::fs::Access::EXEC_OK).is_ok())
}

/// The path in a `.git` file, as written.
pub fn pointer_target(file: &Path) -> Option<PathBuf> {
    let line = read_path_file(file)?;
    Some(OsStr::from_bytes(line.as_os_str().as_bytes().strip_prefix(b"gitdir: ")?).into())
}

/// The path in a `commondir` or `gitdir` file, as written.
pub fn read_path_file(file: &Path) -> Option<PathBuf> {
    let mut bytes = disk::read(file, disk::SMALL_FILE).ok()?;
    while bytes.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
    // Git would stop at a zero byte, and so read another path.
    (!bytes.is_empty() && !bytes.contains(&0)).then(|| OsStr::from_bytes(&bytes).into())
}
