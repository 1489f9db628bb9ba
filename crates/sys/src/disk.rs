//! Reading and writing the host's files without following a link, since a box may have planted it.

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

/// The most that is read of a configuration file.
pub const SMALL_FILE: u64 = 1 << 20;
/// The kernel's own limit on the links in one path.
pub const MOST_LINKS: usize = 40;

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use super::*;

    /// Opens for use as a place, not for the content.
    pub const HANDLE: OFlags = OFlags::PATH;

    /// Opens `path`, and fails if any part of it is a link. With `HANDLE | NOFOLLOW`, the last may be.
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

    /// A path that leads to exactly this open file.
    pub fn path_of(file: &impl AsRawFd) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    /// Where an open file is now. Pipes and the like give a name that is no absolute path.
    pub fn place_of(file: &OwnedFd) -> Result<PathBuf, Errno> {
        Ok(OsStr::from_bytes(rustix::fs::readlink(path_of(file), [])?.as_bytes()).into())
    }
}

#[cfg(target_os = "macos")]
mod system {
    use super::*;

    pub const HANDLE: OFlags = OFlags::NONBLOCK;
    const NO_LINKS: OFlags = OFlags::from_bits_retain(libc::O_NOFOLLOW_ANY.cast_unsigned());
    /// AT_SYMLINK_NOFOLLOW_ANY.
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

    pub fn place_of(file: &OwnedFd) -> Result<PathBuf, Errno> {
        Ok(OsStr::from_bytes(rustix::fs::getpath(file)?.as_bytes()).into())
    }
}

pub use system::*;

pub fn open(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    open_at(CWD, path, flags)
}

/// The folder that holds `path`, and its name there.
pub fn open_parent(path: &Path) -> Result<(OwnedFd, &OsStr), Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open(parent, HANDLE | OFlags::DIRECTORY)?, name))
}

pub fn type_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Any other error leaves open what is there.
pub fn means_absent(cause: Errno) -> bool {
    matches!(cause, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// What is at `path`, if anything.
pub fn kind(path: &Path) -> Option<FileType> {
    stat(path).ok().map(|stat| type_of(&stat))
}

pub fn is_folder(path: &Path) -> bool {
    kind(path) == Some(FileType::Directory)
}

pub fn is_empty_folder(path: &Path) -> bool {
    list(path).is_ok_and(|names| names.is_empty())
}

/// Whether `path` is a folder whose mode the user, and so a box, can change.
pub fn is_own_folder(path: &Path) -> bool {
    stat(path)
        .is_ok_and(|stat| type_of(&stat) == FileType::Directory && stat.st_uid == rustix::process::geteuid().as_raw())
}

/// Opens a regular file. A pipe in its place is an error, not a wait.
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

/// The links in a folder, if it can be listed.
pub fn links_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let links = list(folder).unwrap_or_default().into_iter().filter(|(_, kind)| *kind == FileType::Symlink);
    links.map(|(name, _)| folder.join(name)).collect::<Vec<_>>().into_iter()
}

/// Puts `bytes` at `path` in one step, readable by the user alone.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_if(path, bytes, || true)
}

/// As [`replace`], unless `still_wanted` says no at the last moment.
pub fn replace_if(path: &Path, bytes: &[u8], still_wanted: impl FnOnce() -> bool) -> io::Result<()> {
    let (folder, name) = open_parent(path)?;
    let draft = with_suffix(name, &unique_suffix());
    let mut file = File::from(open_at(&folder, draft.as_ref(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
    let written = file.write_all(bytes).and_then(|()| file.sync_data());
    let rename = || Ok(rustix::fs::renameat(&folder, &draft, &folder, name)?);
    let placed = written.and_then(|()| if still_wanted() { rename() } else { Ok(()) });
    let _ = rustix::fs::unlinkat(&folder, &draft, AtFlags::empty());
    placed
}

/// Makes a folder and those above it, for the user alone. It follows links, so it is for where no box can write.
pub fn private_folders() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700);
    builder
}

/// Makes a folder and those above it, and follows no link.
pub fn make_folder(path: &Path) -> Result<(), Errno> {
    let missing: Vec<&Path> = path.ancestors().take_while(|above| kind(above).is_none()).collect();
    for folder in missing.into_iter().rev() {
        let (parent, name) = open_parent(folder)?;
        rustix::fs::mkdirat(&parent, name, Mode::from(0o777)).or_else(unless_there)?;
    }
    if is_folder(path) { Ok(()) } else { Err(Errno::NOTDIR) }
}

/// Removes a file, a link or an empty folder.
pub fn remove(path: &Path) -> Result<(), Errno> {
    let (folder, name) = open_parent(path)?;
    let flags = if is_folder(path) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    rustix::fs::unlinkat(&folder, name, flags)
}

/// Neither path may lead through a link.
pub fn rename(from: &Path, to: &Path, flags: RenameFlags) -> Result<(), Errno> {
    let ((from, old), (to, new)) = (open_parent(from)?, open_parent(to)?);
    match flags.is_empty() {
        true => rustix::fs::renameat(from, old, to, new),
        false => rustix::fs::renameat_with(from, old, to, new, flags),
    }
}

/// Removes a folder that nobody is using, whatever modes a box left in it.
pub fn remove_tree(path: &Path) {
    let mut waiting = vec![path.to_owned()];
    while let Some(folder) = waiting.pop() {
        let _ = set_mode(&folder, Mode::RWXU);
        let below = list(&folder).unwrap_or_default().into_iter().filter(|(_, kind)| *kind == FileType::Directory);
        waiting.extend(below.map(|(name, _)| folder.join(name)));
    }
    let _ = std::fs::remove_dir_all(path);
}

/// For creating something that another launcher may have created first.
pub fn unless_there(cause: Errno) -> Result<(), Errno> {
    if cause == Errno::EXIST { Ok(()) } else { Err(cause) }
}

pub fn with_suffix(name: &OsStr, suffix: &str) -> OsString {
    [name, suffix.as_ref()].into_iter().collect()
}

pub fn unique_suffix() -> String {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!(".{}-{}", now.as_nanos(), std::process::id())
}

/// Where a path leads, and by which links.
#[derive(Debug)]
pub struct Resolved {
    pub real: PathBuf,
    /// Each link's place and content.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// `None` if nothing is there, or the links go in a circle.
    pub kind: Option<FileType>,
}

/// Follows the links in an absolute `path`. The caller decides whether they are to be trusted.
pub fn resolve(path: &Path) -> Resolved {
    let mut names = path.as_os_str().as_bytes().split(|&byte| byte == b'/').skip(1);
    // Most paths are written plainly and have no link, which one system call shows.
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
                if so_far.links.len() < MOST_LINKS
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
