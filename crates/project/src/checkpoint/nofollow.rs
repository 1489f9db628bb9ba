//! File operations that refuse to follow symbolic links.
//!
//! `sys::disk` does the same without races, but it needs `openat2`, which is not available in a box of the landlock
//! backend. Checking the path before using it is enough here: no agent's box runs during an undo, and the helper's box
//! has the same file rules for the project as the agent's.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use rustix::fs::FileType;
use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;
use sys::disk::{self, SMALL_FILE, type_of};

use crate::git::Config;

/// Returns `path`, or `ELOOP` if any folder above it is a symbolic link.
pub fn checked(path: &Path) -> Result<&Path, Errno> {
    if path.ancestors().skip(1).any(Path::is_symlink) { Err(Errno::LOOP) } else { Ok(path) }
}

pub fn stat(path: &Path) -> Result<Stat, Errno> {
    rustix::fs::lstat(checked(path)?)
}

pub fn kind(path: &Path) -> Option<FileType> {
    stat(path).ok().map(|stat| type_of(&stat))
}

pub fn is_folder(path: &Path) -> bool {
    kind(path) == Some(FileType::Directory)
}

/// Opens a regular file for reading. On a named pipe it fails instead of blocking.
pub fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(checked(path)?, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Reads at most `limit` bytes. A file that can't be read counts as empty.
pub fn read(path: &Path, limit: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    bytes
}

/// Parses a repository's `config` file, which may be a link. One that can't be parsed counts as empty.
pub fn git_config(git_dir: &Path) -> Config {
    Config::parse(&read(&disk::resolve(&git_dir.join("config")).real, SMALL_FILE)).unwrap_or_default()
}

/// Whether the repository's `config` file sets `key` to `value`.
pub fn git_config_is(git_dir: &Path, key: &str, value: &str) -> bool {
    git_config(git_dir).last(key).is_some_and(|set| set == value)
}

/// The path in the folder's `.git` file, as it is written there.
pub fn gitfile_target(folder: &Path) -> Option<PathBuf> {
    let gitfile = read(&folder.join(".git"), SMALL_FILE);
    Some(super::names::path_of(gitfile.trim_ascii_end().strip_prefix(b"gitdir: ")?).to_owned())
}

/// Looks only at the folder's `.git` file, because the repository that it points to may be hidden from this box.
pub fn is_linked_worktree(folder: &Path) -> bool {
    gitfile_target(folder).is_some_and(|target| target.parent().is_some_and(|parent| parent.ends_with("worktrees")))
}

/// Lists a folder. The list is empty if the path is not a folder or can't be read.
pub fn list_folder(folder: &Path) -> Vec<OsString> {
    let entries = is_folder(folder).then(|| fs::read_dir(folder).ok()).flatten();
    entries.into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

/// Creates a new file. It fails if the path exists, even as a dangling link.
pub fn create(path: &Path, mode: Mode) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::open(checked(path)?, flags, mode)?.into())
}

/// Replaces a file atomically, by writing a temporary file and renaming it.
pub fn replace(path: &Path, content: &mut dyn Read) -> io::Result<()> {
    make_folders(path.parent().unwrap_or(path))?;
    let temporary = path.with_added_extension("draft");
    try_remove(&temporary);
    let written = io::copy(content, &mut create(&temporary, Mode::from_raw_mode(0o666))?);
    written.and_then(|_| fs::rename(&temporary, path)).inspect_err(|_| try_remove(&temporary))
}

pub fn make_folders(path: &Path) -> io::Result<()> {
    match kind(path) {
        Some(FileType::Directory) => Ok(()),
        Some(_) => Err(io::Error::other(format!("{} is in the way", path.display()))),
        None => make_folders(path.parent().ok_or(io::ErrorKind::NotFound)?).and_then(|()| fs::create_dir(path)),
    }
}

/// Succeeds also if the file does not exist.
pub fn remove_file(path: &Path) -> io::Result<()> {
    match rustix::fs::unlink(checked(path)?) {
        Err(Errno::NOENT) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Removes an empty folder.
pub fn remove_folder(path: &Path) -> io::Result<()> {
    fs::remove_dir(checked(path)?)
}

/// Removes a file or an empty folder, and ignores any error.
pub fn try_remove(path: &Path) {
    let _ = remove_file(path).or_else(|_| remove_folder(path));
}
