//! Moves a file to a name under which nothing runs it. No content is ever lost this way.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use policy::Files;
use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use sys::disk;

use super::quarantined_name::candidates;
use super::tree::{self, Node};
use crate::git::{Repository, is_git_dir};

/// The lines that are added to `.git/info/exclude`.
const EXCLUDES: &str = "\n# Set aside by ralph-box.\n*.quarantined\n*.quarantined.[0-9]*\n";

/// Renames `path` to the first free quarantined name of `destination`, and returns that name.
pub fn rename(path: &Path, destination: &Path) -> Result<PathBuf, Errno> {
    // A box may have locked the file, to keep it from being quarantined.
    #[cfg(target_os = "macos")]
    disk::unlock(path);
    for new in candidates(destination).filter(|new| disk::kind(new).is_none()) {
        match disk::rename(path, &new, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => {}
            // Network file systems lack `NOREPLACE`, so rely on the check above that the name is free.
            Err(Errno::INVAL) => return disk::rename(path, &new, RenameFlags::empty()).map(|()| new),
            renamed => return renamed.map(|()| new),
        }
    }
    Err(Errno::EXIST)
}

/// Returns what blocks `path` from being created: anything at the path itself, or a file or link in place of a folder
/// above it.
pub fn obstacle(path: &Path) -> Option<&Path> {
    let nearest = path.ancestors().find(|above| disk::kind(above).is_some());
    nearest.filter(|nearest| *nearest == path || !disk::is_folder(nearest))
}

/// Writes `file` under the first free quarantined name of `path`, and returns that name.
pub fn create_beside(path: &Path, file: &Node) -> io::Result<PathBuf> {
    for new in candidates(path) {
        match tree::create(&new, file) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created.map(|()| new),
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

/// Removes the newly quarantined `copy` of `path` if the previous one has the same content. Returns the one that stays.
pub fn without_duplicate(path: &Path, copy: PathBuf) -> PathBuf {
    let read = |path: &Path| tree::read_node(path).ok().flatten().filter(|node| node.content().is_some());
    let before = candidates(path).take(1000).take_while(|name| *name != copy).last();
    let twin = before.filter(|before| read(before).is_some_and(|node| Some(node) == read(&copy)));
    twin.filter(|_| disk::remove(&copy).is_ok()).unwrap_or(copy)
}

/// Returns the path whose quarantined name `path` should get. That is usually `path` itself. But git uses everything in
/// its `modules` and `worktrees` folders, whatever the name, so a path in those is moved up into the git directory.
pub fn destination(path: &Path, is_git_dir: impl Fn(&Path) -> bool) -> PathBuf {
    let git_dir = path.ancestors().skip(1).find(|above| is_git_dir(above));
    let in_place =
        |git_dir: &&Path| ["modules", "worktrees"].iter().any(|subfolder| path.starts_with(git_dir.join(subfolder)));
    git_dir.filter(in_place).zip(path.file_name()).map_or_else(|| path.to_owned(), |(git_dir, name)| git_dir.join(name))
}

/// Keeps quarantined files out of `git add -A` in the repository around `path`. This is only a convenience, so failures
/// are ignored.
pub fn exclude(files: &Files, path: &Path) {
    // Skip a repository that is not complete yet, because a running `git init` fails if it finds the file there.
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

/// Returns the quarantined copies of `path` that exist, oldest first.
pub fn quarantined_copies(path: &Path) -> impl Iterator<Item = PathBuf> {
    candidates(path).take_while(|copy| disk::kind(copy).is_some())
}
