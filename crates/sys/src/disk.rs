//! Reads and writes the host's files without following symlinks, because a box may have planted them.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

pub use rustix::fs::FileType;
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Errno;

/// The size limit for a configuration file, in bytes.
pub const SMALL_FILE: u64 = 1 << 20;
/// The kernel's limit on the number of symlinks in one path.
pub const MAX_SYMLINKS: usize = 40;

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use super::*;

    /// The flag for a descriptor that only refers to a file, and is not used to read or write it.
    pub const HANDLE: OFlags = OFlags::PATH;

    /// Opens `path`, and fails if any component is a symlink. With `HANDLE | NOFOLLOW`, the last one may be.
    pub fn open_at(folder: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
        rustix::fs::openat2(folder, path, flags | OFlags::CLOEXEC, mode, rustix::fs::ResolveFlags::NO_SYMLINKS)
    }

    pub fn stat(path: &Path) -> Result<Stat, Errno> {
        rustix::fs::fstat(open(path, HANDLE | OFlags::NOFOLLOW)?)
    }

    pub fn set_mode(path: &Path, mode: Mode) -> Result<(), Errno> {
        rustix::fs::chmod(path_of(&open(path, HANDLE)?), mode)
    }

    /// Returns a path that refers to this open file, even if the file has been renamed.
    pub fn path_of(file: &impl AsRawFd) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    /// Returns the current path of an open file. For a pipe or a socket, the result is not an absolute path.
    pub fn real_path(file: &OwnedFd) -> Result<PathBuf, Errno> {
        Ok(OsStr::from_bytes(rustix::fs::readlink(path_of(file), [])?.as_bytes()).into())
    }
}

#[cfg(target_os = "macos")]
mod system {
    use super::*;

    pub const HANDLE: OFlags = OFlags::NONBLOCK;
    const NO_LINKS: OFlags = OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY.cast_unsigned());
    /// This is `AT_SYMLINK_NOFOLLOW_ANY`.
    const AT_NO_LINKS: AtFlags = AtFlags::from_bits_retain(0x800);

    pub fn open_at(folder: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        rustix::fs::openat(folder, path, flags | NO_LINKS | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
    }

    pub fn stat(path: &Path) -> Result<Stat, Errno> {
        rustix::fs::statat(CWD, path, AT_NO_LINKS)
    }

    pub fn set_mode(path: &Path, mode: Mode) -> Result<(), Errno> {
        rustix::fs::chmodat(CWD, path, mode, AT_NO_LINKS)
    }

    pub fn real_path(file: &OwnedFd) -> Result<PathBuf, Errno> {
        Ok(OsStr::from_bytes(rustix::fs::getpath(file)?.as_bytes()).into())
    }
}

pub use system::*;

pub fn open(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    open_at(CWD, path, flags)
}

/// Opens the parent folder of `path`, and returns it with the file's name.
pub fn open_parent(path: &Path) -> Result<(OwnedFd, &OsStr), Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(parent, HANDLE | OFlags::DIRECTORY)?, name))
}

pub fn type_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Whether the error proves that the file is absent. After any other error, it may still exist.
pub fn means_absent(cause: Errno) -> bool {
    matches!(cause, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Returns the type of the file at `path`, or `None` if it is absent or can't be reached.
pub fn kind(path: &Path) -> Option<FileType> {
    stat(path).ok().map(|stat| type_of(&stat))
}

pub fn is_folder(path: &Path) -> bool {
    kind(path) == Some(FileType::Directory)
}

pub fn is_empty_folder(path: &Path) -> bool {
    list(path).is_ok_and(|names| names.is_empty())
}

/// Whether `path` is a folder that the user owns. A box runs as the user, so it could change the folder's mode.
pub fn is_own_folder(path: &Path) -> bool {
    stat(path)
        .is_ok_and(|stat| type_of(&stat) == FileType::Directory && stat.st_uid == rustix::process::geteuid().as_raw())
}

/// Opens a regular file. If a FIFO is there instead, this fails and does not block.
pub fn open_file(path: &Path, flags: OFlags) -> io::Result<File> {
    let file = File::from(open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Reads a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    open_file(path, OFlags::RDONLY)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}

pub fn list(path: &Path) -> Result<Vec<(OsString, FileType)>, Errno> {
    let mut entries = Vec::new();
    for entry in Dir::new(open(path, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let file_type = match entry.file_type() {
            _ if name == "." || name == ".." => None,
            FileType::Unknown => kind(&path.join(name)),
            known => Some(known),
        };
        entries.extend(file_type.map(|file_type| (name.to_owned(), file_type)));
    }
    Ok(entries)
}

/// Returns the symlinks in a folder, or none if it can't be listed.
pub fn links_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let links = list(folder).unwrap_or_default().into_iter().filter(|(_, kind)| *kind == FileType::Symlink);
    links.map(|(name, _)| folder.join(name)).collect::<Vec<_>>().into_iter()
}

/// Atomically replaces the file at `path` with one that holds `bytes` and that only the user can read.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_if(path, bytes, || true)
}

/// Like [`replace`], but changes nothing if `still_wanted`, which is called just before the rename, returns false.
pub fn replace_if(path: &Path, bytes: &[u8], still_wanted: impl FnOnce() -> bool) -> io::Result<()> {
    let (folder, name) = open_parent(path)?;
    let temp = with_suffix(name, &unique_suffix());
    let mut file = File::from(open_at(&folder, temp.as_ref(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
    let written = file.write_all(bytes).and_then(|()| file.sync_data());
    let rename = || Ok(rustix::fs::renameat(&folder, &temp, &folder, name)?);
    let renamed = written.and_then(|()| if still_wanted() { rename() } else { Ok(()) });
    let _ = rustix::fs::unlinkat(&folder, &temp, AtFlags::empty());
    renamed
}

/// Returns a recursive builder of folders with mode 0700. It follows symlinks, so use it only where no box can write.
pub fn private_folders() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700);
    builder
}

/// Creates a folder and its missing parents, without following symlinks.
pub fn make_folder(path: &Path) -> Result<(), Errno> {
    let missing: Vec<&Path> = path.ancestors().take_while(|above| kind(above).is_none()).collect();
    for folder in missing.into_iter().rev() {
        let (parent, name) = open_parent(folder)?;
        rustix::fs::mkdirat(&parent, name, Mode::from(0o777)).or_else(ignore_exists)?;
    }
    if is_folder(path) { Ok(()) } else { Err(Errno::NOTDIR) }
}

/// Removes a file, a link or an empty folder.
pub fn remove(path: &Path) -> Result<(), Errno> {
    let (folder, name) = open_parent(path)?;
    let flags = if is_folder(path) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    rustix::fs::unlinkat(&folder, name, flags)
}

/// Renames a file, and fails if the parent folder of either path is reached through a symlink.
pub fn rename(from: &Path, to: &Path, flags: RenameFlags) -> Result<(), Errno> {
    let ((from, old), (to, new)) = (open_parent(from)?, open_parent(to)?);
    match flags.is_empty() {
        true => rustix::fs::renameat(&from, old, &to, new),
        false => rustix::fs::renameat_with(&from, old, &to, new, flags),
    }
}

/// Takes away the lock that `chflags` can put on a file and on its folder.
#[cfg(target_os = "macos")]
pub fn unlock(path: &Path) {
    if let Ok((folder, name)) = open_parent(path) {
        [name, ".".as_ref()].into_iter().for_each(|name| crate::macos::unlock(&folder, name));
    }
}

/// Removes a folder that nobody is using, even if a box has made parts of it unreadable or read-only.
pub fn remove_tree(path: &Path) {
    let mut pending = vec![path.to_owned()];
    while let Some(folder) = pending.pop() {
        let _ = set_mode(&folder, Mode::RWXU);
        let below = list(&folder).unwrap_or_default().into_iter().filter(|(_, kind)| *kind == FileType::Directory);
        pending.extend(below.map(|(name, _)| folder.join(name)));
    }
    let _ = std::fs::remove_dir_all(path);
}

/// Treats `EEXIST` as success, for creating something that another launcher may have created first.
pub fn ignore_exists(cause: Errno) -> Result<(), Errno> {
    if cause == Errno::EXIST { Ok(()) } else { Err(cause) }
}

pub fn with_suffix(name: &OsStr, suffix: &str) -> OsString {
    [name, suffix.as_ref()].into_iter().collect()
}

pub fn unique_suffix() -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!(".{}-{}", now.as_nanos(), std::process::id())
}

/// The real path that a path resolves to, and the symlinks that were followed.
#[derive(Debug)]
pub struct Resolved {
    pub real: PathBuf,
    /// The path and the target of each symlink.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// This is `None` if the file does not exist or the symlinks form a loop.
    pub kind: Option<FileType>,
}

/// Resolves the symlinks in an absolute `path`. The caller decides whether to trust them.
pub fn resolve(path: &Path) -> Resolved {
    let mut names = path.as_os_str().as_bytes().split(|&byte| byte == b'/').skip(1);
    // Most paths are already canonical, and a single `stat` confirms that.
    if names.all(|name| !matches!(name, b"" | b"." | b"..")) {
        let direct = stat(path).map(|stat| type_of(&stat));
        if !matches!(direct, Err(Errno::LOOP) | Ok(FileType::Symlink)) {
            let kind = direct.ok();
            return Resolved { real: path.to_owned(), links: Vec::new(), kind };
        }
    }
    let mut resolved = Resolved { real: PathBuf::new(), links: Vec::new(), kind: None };
    follow(path, &mut resolved);
    resolved.kind = kind(&resolved.real).filter(|&kind| kind != FileType::Symlink);
    resolved
}

fn follow(path: &Path, so_far: &mut Resolved) {
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(so_far.real.pop()),
            Component::RootDir => so_far.real.push(part),
            _ => {
                so_far.real.push(part);
                if so_far.links.len() < MAX_SYMLINKS
                    && let Ok(content) = std::fs::read_link(&so_far.real)
                {
                    so_far.links.push((so_far.real.clone(), content.clone()));
                    so_far.real.pop();
                    follow(&content, so_far);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_reported_and_never_followed_unasked() {
        let temp = tempfile::tempdir().unwrap();
        let root = temp.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        std::fs::write(root.join("a/file"), "text").unwrap();
        symlink("a/b", root.join("link")).unwrap();
        symlink("circle", root.join("circle")).unwrap();

        let resolved = resolve(&root.join("link/../file"));
        assert_eq!(resolved.real, root.join("a/file"));
        assert_eq!(resolved.links, [(root.join("link"), "a/b".into())]);
        assert_eq!(read(&resolved.real, 4).unwrap(), b"text");
        assert!(read(&resolved.real, 3).is_err());
        assert!(read(&root.join("link/../file"), 4).is_err());
        assert_eq!(resolve(&root.join("circle")).kind, None);
    }
}
