//! Paths that lead through no link. `disk` needs `openat2` for that, which the landlock backend's boxes don't have.
//! Checking first is enough here: no box runs during an undo, and this one can reach only what that one could.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

pub use rustix::fs::FileType;
use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;
use sys::disk::{self, SMALL_FILE, type_of};

use crate::git::Config;

/// `path`, unless a link is on the way to it.
pub fn direct(path: &Path) -> Result<&Path, Errno> {
    if path.ancestors().skip(1).any(Path::is_symlink) { Err(Errno::LOOP) } else { Ok(path) }
}

pub fn stat(path: &Path) -> Result<Stat, Errno> {
    rustix::fs::lstat(direct(path)?)
}

pub fn kind(path: &Path) -> Option<FileType> {
    stat(path).ok().map(|stat| type_of(&stat))
}

pub fn is_folder(path: &Path) -> bool {
    kind(path) == Some(FileType::Directory)
}

/// Opens a regular file. A pipe in its place is an error, not a wait.
pub fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(direct(path)?, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// The first `most` bytes. None if it can't be read.
pub fn read(path: &Path, most: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = open(path).and_then(|file| file.take(most).read_to_end(&mut bytes));
    bytes
}

pub fn config(git_dir: &Path) -> Config {
    Config::parse(&read(&disk::resolve(&git_dir.join("config")).real, SMALL_FILE)).unwrap_or_default()
}

pub fn is_set(git_dir: &Path, key: &str, value: &str) -> bool {
    config(git_dir).last(key).is_some_and(|set| set == value)
}

/// Judged by the pointer alone, since the box may not see the repository that it leads to.
pub fn is_linked_worktree(folder: &Path) -> bool {
    let pointer = read(&folder.join(".git"), SMALL_FILE);
    let target = pointer.trim_ascii_end().strip_prefix(b"gitdir: ").map(super::path_of);
    target.and_then(Path::parent).is_some_and(|parent| parent.ends_with("worktrees"))
}

/// None if it is no folder that can be listed.
pub fn names_in(folder: &Path) -> Vec<OsString> {
    let entries = is_folder(folder).then(|| fs::read_dir(folder).ok()).flatten();
    entries.into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
}

/// Fails if anything is there.
pub fn create(path: &Path, mode: Mode) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::open(direct(path)?, flags, mode)?.into())
}

/// Replaces a file in one step.
pub fn put(path: &Path, content: &mut dyn Read) -> io::Result<()> {
    make_folders(path.parent().unwrap_or(path))?;
    let draft = path.with_added_extension("draft");
    discard(&draft);
    io::copy(content, &mut create(&draft, Mode::from_raw_mode(0o666))?)?;
    fs::rename(draft, path)
}

pub fn make_folders(path: &Path) -> io::Result<()> {
    match kind(path) {
        Some(FileType::Directory) => Ok(()),
        Some(_) => Err(io::Error::other(format!("{} is in the way", path.display()))),
        None => make_folders(path.parent().ok_or(io::ErrorKind::NotFound)?).and_then(|()| fs::create_dir(path)),
    }
}

/// One that is gone already is no error.
pub fn remove_file(path: &Path) -> io::Result<()> {
    match rustix::fs::unlink(direct(path)?) {
        Err(Errno::NOENT) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Fails unless it is empty.
pub fn remove_folder(path: &Path) -> io::Result<()> {
    fs::remove_dir(direct(path)?)
}

/// Removes a file or an empty folder, if it can.
pub fn discard(path: &Path) {
    let _ = remove_file(path).or_else(|_| remove_folder(path));
}
