//! Makes mount points and links in the box's own folders, where an earlier box may have left anything.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use sys::disk::{self, FileType, unless_there};

/// A name in an open folder.
pub struct Spot<'a> {
    pub folder: &'a OwnedFd,
    pub name: &'a Path,
}

/// Finds the spots for paths that start from one root. Neighbours share their open folder.
#[derive(Default)]
pub struct Spots {
    last: Option<(PathBuf, OwnedFd)>,
}

impl Spots {
    /// Makes the folders above `path`. Nothing may be mounted over them between one neighbour and the next.
    pub fn at<'a>(&'a mut self, root: &OwnedFd, path: &'a Path) -> io::Result<Spot<'a>> {
        let (above, name) = split(path)?;
        let held = self.last.take().filter(|(held, _)| held.as_os_str() == above.as_os_str());
        let held = held.map_or_else(|| open_folder(root, above).map(|folder| (above.to_owned(), folder)), Ok)?;
        Ok(Spot { folder: &self.last.insert(held).1, name })
    }
}

impl Spot<'_> {
    pub fn make_folder(&self) -> io::Result<()> {
        self.make(Some(FileType::Directory), || rustix::fs::mkdirat(self.folder, self.name, Mode::from(0o755)))
    }

    /// One that is there is left as it is.
    #[cfg(target_os = "linux")]
    pub fn make_file(&self) -> io::Result<()> {
        let (kind, mode) = (FileType::RegularFile, Mode::RUSR | Mode::WUSR);
        self.make(Some(kind), || rustix::fs::mknodat(self.folder, self.name, kind, mode, 0))
    }

    /// For writing.
    pub fn open_file(&self) -> io::Result<OwnedFd> {
        self.clear(Some(FileType::RegularFile))?;
        Ok(disk::open_at(self.folder, self.name, OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK)?)
    }

    pub fn make_link(&self, content: &Path) -> io::Result<()> {
        let is_there = || {
            let held = rustix::fs::readlinkat(self.folder, self.name, []);
            held.is_ok_and(|held| held.as_bytes() == content.as_os_str().as_encoded_bytes())
        };
        self.make(None, || match rustix::fs::symlinkat(content, self.folder, self.name) {
            Err(Errno::EXIST) if is_there() => Ok(()),
            made => made,
        })
    }

    /// Most spots are free, so `make` is tried before we look.
    fn make(&self, wanted: Option<FileType>, make: impl Fn() -> Result<(), Errno>) -> io::Result<()> {
        match make() {
            Err(Errno::EXIST) if self.clear(wanted)? => Ok(make().or_else(unless_there)?),
            made => Ok(made.or_else(unless_there)?),
        }
    }

    /// Unless a `wanted` is there: removes a link or an empty mount point of another run, and renames anything else.
    /// Returns whether the spot is free.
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
    disk::open_at(root, beneath(path), flags).or_else(|_| {
        let (above, name) = split(path)?;
        let folder = open_folder(root, above)?;
        Spot { folder: &folder, name }.make_folder()?;
        Ok(disk::open_at(&folder, name, flags)?)
    })
}

fn split(path: &Path) -> io::Result<(&Path, &Path)> {
    path.parent().zip(path.file_name().map(Path::new)).ok_or(io::ErrorKind::InvalidInput.into())
}

/// `path`, to be taken from a root other than ours.
pub fn beneath(path: &Path) -> &Path {
    Some(path.strip_prefix("/").unwrap_or(path)).filter(|rest| !rest.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
