//! Gives a file a name under which nothing runs it. Nothing is deleted.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use policy::Files;
use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use sys::disk;

use super::quarantined_name::candidates;
use super::tree::{self, Node};
use crate::git::{Repository, is_git_dir};

const EXCLUDES: &str = "\n# Set aside by ralph-box.\n*.quarantined\n*.quarantined.[0-9]*\n";

/// Renames `path` to `destination` with the first free suffix.
pub fn rename(path: &Path, destination: &Path) -> Result<PathBuf, Errno> {
    for new in candidates(destination).filter(|new| disk::kind(new).is_none()) {
        match disk::rename(path, &new, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => {}
            // Network file systems lack the flag.
            Err(Errno::INVAL) => return disk::rename(path, &new, RenameFlags::empty()).map(|()| new),
            renamed => return renamed.map(|()| new),
        }
    }
    Err(Errno::EXIST)
}

/// What is at `path`, or is in the place of a folder above it.
pub fn obstacle(path: &Path) -> Option<&Path> {
    let nearest = path.ancestors().find(|above| disk::kind(above).is_some());
    nearest.filter(|nearest| *nearest == path || !disk::is_folder(nearest))
}

/// Writes `file` under the first free name beside `path`.
pub fn create_beside(path: &Path, file: &Node) -> io::Result<PathBuf> {
    for new in candidates(path) {
        match tree::create(&new, file) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created.map(|()| new),
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

/// Drops the new `copy` of `path` for the one before it, if the two are the same.
pub fn without_duplicate(path: &Path, copy: PathBuf) -> PathBuf {
    let read = |path: &Path| tree::read_node(path).ok().flatten().filter(|node| node.content().is_some());
    let before = candidates(path).take(1000).take_while(|name| *name != copy).last();
    let twin = before.filter(|before| read(before).is_some_and(|node| Some(node) == read(&copy)));
    twin.filter(|_| disk::remove(&copy).is_ok()).unwrap_or(copy)
}

/// Where `path` goes, but for the suffix. Among git's `modules` and `worktrees` any name would be taken up.
pub fn destination(path: &Path, is_git_dir: impl Fn(&Path) -> bool) -> PathBuf {
    let git_dir = path.ancestors().skip(1).find(|above| is_git_dir(above));
    let in_place =
        |git_dir: &&Path| ["modules", "worktrees"].iter().any(|subfolder| path.starts_with(git_dir.join(subfolder)));
    git_dir.filter(in_place).zip(path.file_name()).map_or_else(|| path.to_owned(), |(git_dir, name)| git_dir.join(name))
}

/// Keeps the quarantined files of the repository around `path` out of `git add -A`. That protects nothing, so a
/// failure does not count.
pub fn exclude(files: &Files, path: &Path) {
    // A `git init` that is still at work would fail on finding the file there.
    let Some(repository) = Repository::around(path).filter(|it| is_git_dir(&it.common_dir)) else { return };
    let list = repository.common_dir.join("info/exclude");
    let listed =
        disk::read(&list, disk::SMALL_FILE).is_ok_and(|text| String::from_utf8_lossy(&text).contains(EXCLUDES));
    if listed || path.starts_with(&repository.common_dir) || !files.writable(&list) {
        return;
    }
    let _ =
        disk::open(&repository.common_dir, disk::HANDLE).map(|it| rustix::fs::mkdirat(it, "info", Mode::from(0o777)));
    let opened = disk::open_file(&list, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND);
    let _ = opened.and_then(|mut file| file.write_all(EXCLUDES.as_bytes()));
}
