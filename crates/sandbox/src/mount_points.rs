//! Creates mount points and symlinks in the box's private folders, where an earlier box may have left anything.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use sys::disk::{self, FileType, ignore_exists};

/// A name in an open folder, at which a mount point, a file or a symlink is to be created.
pub struct MountPoint<'a> {
    pub folder: &'a OwnedFd,
    pub name: &'a Path,
}

/// Opens the parent folders of paths under one root. It keeps the last one open, since siblings come in a row.
#[derive(Default)]
pub struct MountPoints {
    last: Option<(PathBuf, OwnedFd)>,
}

impl MountPoints {
    /// Creates the parents of `path`. Because the last parent is cached, nothing may be mounted over it between calls.
    pub fn prepare<'a>(&'a mut self, root: &OwnedFd, path: &'a Path) -> io::Result<MountPoint<'a>> {
        let (above, name) = split(path)?;
        let cached = self.last.take().filter(|(cached, _)| cached.as_os_str() == above.as_os_str());
        let cached = cached.map_or_else(|| open_folder(root, above).map(|folder| (above.to_owned(), folder)), Ok)?;
        Ok(MountPoint { folder: &self.last.insert(cached).1, name })
    }
}

impl MountPoint<'_> {
    pub fn make_folder(&self) -> io::Result<()> {
        self.make(Some(FileType::Directory), || rustix::fs::mkdirat(self.folder, self.name, Mode::from(0o755)))
    }

    /// Creates an empty file. An existing regular file is left as it is.
    #[cfg(target_os = "linux")]
    pub fn make_file(&self) -> io::Result<()> {
        let (kind, mode) = (FileType::RegularFile, Mode::RUSR | Mode::WUSR);
        self.make(Some(kind), || rustix::fs::mknodat(self.folder, self.name, kind, mode, 0))
    }

    /// Opens the file for writing, and creates it if necessary.
    pub fn open_file(&self) -> io::Result<OwnedFd> {
        self.clear(Some(FileType::RegularFile))?;
        Ok(disk::open_at(self.folder, self.name, OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK)?)
    }

    pub fn make_link(&self, content: &Path) -> io::Result<()> {
        let is_there = || {
            let target = rustix::fs::readlinkat(self.folder, self.name, []);
            target.is_ok_and(|target| target.as_bytes() == content.as_os_str().as_encoded_bytes())
        };
        self.make(None, || match rustix::fs::symlinkat(content, self.folder, self.name) {
            Err(Errno::EXIST) if is_there() => Ok(()),
            made => made,
        })
    }

    /// Calls `make`. If something is in the way, which is rare, it clears that away and calls `make` again.
    fn make(&self, wanted: Option<FileType>, make: impl Fn() -> Result<(), Errno>) -> io::Result<()> {
        match make() {
            Err(Errno::EXIST) if self.clear(wanted)? => Ok(make().or_else(ignore_exists)?),
            made => Ok(made.or_else(ignore_exists)?),
        }
    }

    /// Frees the name and returns true, unless a file of the `wanted` type is there. It removes a symlink, an empty
    /// file or an empty folder, which an earlier run may have left, and renames anything else.
    fn clear(&self, wanted: Option<FileType>) -> io::Result<bool> {
        let Self { folder, name } = *self;
        let Ok(found) = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { return Ok(true) };
        let is_removed = match disk::type_of(&found) {
            kind if Some(kind) == wanted => return Ok(false),
            FileType::Directory => rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR).is_ok(),
            kind => {
                (kind == FileType::Symlink || found.st_size == 0)
                    && rustix::fs::unlinkat(folder, name, AtFlags::empty()).is_ok()
            }
        };
        if !is_removed {
            rustix::fs::renameat(folder, name, folder, disk::with_suffix(name.as_os_str(), &disk::unique_suffix()))?;
        }
        Ok(true)
    }
}

fn open_folder(root: &OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = disk::HANDLE | OFlags::DIRECTORY;
    disk::open_at(root, relative_to_root(path), flags).or_else(|_| {
        let (above, name) = split(path)?;
        let folder = open_folder(root, above)?;
        MountPoint { folder: &folder, name }.make_folder()?;
        Ok(disk::open_at(&folder, name, flags)?)
    })
}

fn split(path: &Path) -> io::Result<(&Path, &Path)> {
    path.parent().zip(path.file_name().map(Path::new)).ok_or(io::ErrorKind::InvalidInput.into())
}

/// Makes an absolute path relative, so that it can be opened from the descriptor of another root.
pub fn relative_to_root(path: &Path) -> &Path {
    Some(path.strip_prefix("/").unwrap_or(path)).filter(|rest| !rest.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
