//! Makes mount points and links in the box's own folders, where an earlier box may have left anything.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};

use crate::disk::{self, FileType, unless_there};

/// A folder or an empty file at `path`, which starts from `root`.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub fn point(root: &OwnedFd, path: &Path, is_folder: bool) -> io::Result<OwnedFd> {
    if is_folder {
        return folder(root, path);
    }
    let found = disk::open_at(root, &beneath(path), disk::HANDLE).ok();
    let is_file =
        |found: &OwnedFd| rustix::fs::fstat(found).is_ok_and(|stat| disk::type_of(&stat) == FileType::RegularFile);
    found.filter(is_file).map_or_else(|| file(root, path), Ok)
}

/// Opened for writing.
pub fn file(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let (parent, name) = parent_of(root, path)?;
    move_aside(&parent, name, Some(FileType::RegularFile))?;
    Ok(disk::open_at(&parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK)?)
}

pub fn link(root: &OwnedFd, path: &Path, content: &Path) -> io::Result<()> {
    let (parent, name) = parent_of(root, path)?;
    if !rustix::fs::readlinkat(&parent, name, [])
        .is_ok_and(|held| held.as_bytes() == content.as_os_str().as_encoded_bytes())
    {
        move_aside(&parent, name, None)?;
        rustix::fs::symlinkat(content, &parent, name).or_else(unless_there)?;
    }
    Ok(())
}

fn folder(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = disk::HANDLE | OFlags::DIRECTORY;
    disk::open_at(root, &beneath(path), flags).or_else(|_| {
        let (parent, name) = parent_of(root, path)?;
        move_aside(&parent, name, Some(FileType::Directory))?;
        rustix::fs::mkdirat(&parent, name, Mode::from(0o755)).or_else(unless_there)?;
        Ok(disk::open_at(&parent, name, flags)?)
    })
}

fn parent_of<'p>(root: &OwnedFd, path: &'p Path) -> io::Result<(OwnedFd, &'p Path)> {
    let (above, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((folder(root, above)?, name.as_ref()))
}

/// Unless a `wanted` is there: removes a link or an empty mount point of another run, and renames anything else.
fn move_aside(parent: &OwnedFd, name: &Path, wanted: Option<FileType>) -> io::Result<()> {
    let Ok(found) = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return Ok(()) };
    let is_clear = match disk::type_of(&found) {
        kind if Some(kind) == wanted => true,
        FileType::Directory => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok(),
        kind => {
            (kind == FileType::Symlink || found.st_size == 0)
                && rustix::fs::unlinkat(parent, name, AtFlags::empty()).is_ok()
        }
    };
    if !is_clear {
        rustix::fs::renameat(parent, name, parent, disk::with_suffix(name.as_os_str(), &disk::unique_suffix()))?;
    }
    Ok(())
}

pub fn beneath(path: &Path) -> std::path::PathBuf {
    Path::new(".").join(path.strip_prefix("/").unwrap_or(path))
}
