//! Reads and writes the files of one guarded path, or of its private copy. It follows no link.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, Dir, Mode, OFlags, Stat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType, make_folder};

use super::Watcher;
use super::quarantined_name::is_quarantined;
use crate::records::copies::GuardedPath;

/// The limits on the number and total size of the files in one guarded path.
const MAX_FILES: usize = 50_000;
const MAX_BYTES: u64 = 256 << 20;

/// A file, link or folder, read into memory.
#[derive(Clone, Debug)]
pub enum Node {
    /// A regular file. A copy keeps its modification time, because git takes a new time as a sign of a change.
    File {
        content: Vec<u8>,
        mode: u32,
        modified: SystemTime,
    },
    Link(PathBuf),
    Folder,
    /// A pipe, a socket or a device, which can't be copied.
    Other,
}

/// The nodes of one guarded path, by relative path. A single guarded file has one node, whose path is empty.
pub type Tree = BTreeMap<PathBuf, Node>;

/// A difference between two trees at one relative path. `None` means that nothing is there on that side.
#[derive(Clone, Debug)]
pub struct Change {
    pub relative: PathBuf,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

impl Node {
    pub fn empty_file() -> Self {
        Self::File { content: Vec::new(), mode: 0o644, modified: SystemTime::now() }
    }

    pub fn content(&self) -> Option<&[u8]> {
        if let Self::File { content, .. } = self { Some(content) } else { None }
    }

    pub fn is_empty_file(&self) -> bool {
        self.content().is_some_and(<[u8]>::is_empty)
    }

    pub fn is_executable(&self) -> bool {
        matches!(self, Self::File { mode, .. } if mode & 0o100 != 0)
    }

    /// Returns a file that has this one's mode and the given content.
    pub fn with_content(&self, content: Vec<u8>) -> Self {
        let mode = if let Self::File { mode, .. } = self { *mode } else { 0o644 };
        Self::File { content, mode, modified: SystemTime::now() }
    }

    /// Returns a string that is equal for two nodes exactly when git would call them equal. Slots store these strings.
    pub fn version(&self) -> String {
        let (kind, bytes) = match self {
            Self::File { content, .. } => (if self.is_executable() { "program" } else { "file" }, content.as_slice()),
            Self::Link(target) => ("link", target.as_os_str().as_bytes()),
            Self::Folder => return "folder".into(),
            Self::Other => return "other".into(),
        };
        format!("{kind} {}", hex::encode(Sha256::digest(bytes)))
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { content, .. }, Self::File { content: others, .. }) => {
                content == others && self.is_executable() == other.is_executable()
            }
            (Self::Link(target), Self::Link(others)) => target == others,
            (Self::Folder, Self::Folder) | (Self::Other, Self::Other) => true,
            _ => false,
        }
    }
}

impl Change {
    /// Returns whether the change only adds or removes a folder. An empty folder means nothing to git or to the tools
    /// that run guarded files.
    pub fn is_only_a_folder(&self) -> bool {
        self.old.iter().chain(&self.new).all(|node| *node == Node::Folder)
    }
}

/// Like `Path::join`, but adds no trailing slash if `relative` is empty.
pub fn join(root: &Path, relative: &Path) -> PathBuf {
    if relative.as_os_str().is_empty() { root.to_owned() } else { root.join(relative) }
}

/// Returns the changes from `old` to `new` in an order in which they can be applied: first the removals, deepest first,
/// and then the rest from the top down.
pub fn changes(old: &Tree, new: &Tree) -> Vec<Change> {
    let change = |relative: &PathBuf| Change {
        relative: relative.clone(),
        old: old.get(relative).cloned(),
        new: new.get(relative).cloned(),
    };
    let removed = old.keys().rev().filter(|relative| !new.contains_key(*relative));
    let written = new.iter().filter(|(relative, node)| old.get(*relative) != Some(node)).map(|(relative, _)| relative);
    removed.chain(written).map(change).collect()
}

/// Reads the files of one guarded path, on the host or in the copy. It skips quarantined files.
#[derive(Clone)]
pub struct Reader {
    pub guarded: GuardedPath,
    /// The shared folders in the guarded path, which are skipped too.
    pub shared: Vec<PathBuf>,
    /// If there is a watcher, each folder is watched before it is read, so that no later change is missed.
    pub watcher: Option<Arc<Watcher>>,
}

impl Reader {
    /// Reads the tree at `root`. It is empty if nothing is there, or if a file is where a folder should be or the
    /// reverse.
    pub fn read(&self, root: &Path) -> io::Result<Tree> {
        self.read_where(root, |_| true)
    }

    pub fn read_where(&self, root: &Path, is_wanted: impl Fn(&Path) -> bool) -> io::Result<Tree> {
        let (mut tree, mut budget) = (Tree::new(), MAX_BYTES);
        self.walk(root, |relative, _| {
            let node = is_wanted(relative).then(|| read_within(&join(root, relative), &mut budget)).transpose()?;
            tree.extend(node.flatten().map(|node| (relative.to_owned(), node)));
            Ok(())
        })?;
        Ok(tree)
    }

    /// Returns a digest of the names, inodes, sizes and change times in both `roots`, without reading any content.
    ///
    /// Returns `None` if a file is so new that it could change again within the same tick of the file system's clock,
    /// since the digest would then miss that change.
    pub fn stamp(&self, roots: [&Path; 2]) -> Option<String> {
        let (mut hasher, now) = (DefaultHasher::new(), UNIX_EPOCH.elapsed().ok()?);
        for root in roots {
            let add = |relative: &Path, stat: &Stat| {
                let changed =
                    Duration::new(stat.st_ctime.unsigned_abs(), u32::try_from(stat.st_ctime_nsec).unwrap_or(0));
                let tick = if stat.st_ctime_nsec == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
                (relative.as_os_str(), stat.st_ino, stat.st_size, changed).hash(&mut hasher);
                if changed + tick < now { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
            };
            self.walk(root, add).ok()?;
            hasher.write_u8(0);
        }
        Some(format!("{:x}", hasher.finish()))
    }

    pub fn watch(&self, path: &Path) {
        self.watcher.iter().for_each(|watcher| watcher.add_guarded(&self.guarded.path, path));
    }

    fn walk(&self, root: &Path, mut visit: impl FnMut(&Path, &Stat) -> io::Result<()>) -> io::Result<()> {
        if !self.guarded.is_folder {
            self.watch(root);
            let file = unless_absent(disk::stat(root))?.filter(|stat| disk::type_of(stat) == FileType::RegularFile);
            return file.map_or(Ok(()), |stat| visit("".as_ref(), &stat));
        }
        let (mut waiting, mut count) = (vec![PathBuf::new()], 0);
        while let Some(relative) = waiting.pop() {
            let path = join(root, &relative);
            let opened = open_unlocking(&path, OFlags::RDONLY | OFlags::DIRECTORY, Mode::RWXU);
            let Some(folder) = unless_absent(opened)? else { continue };
            self.watch(&path);
            let mut entries = Dir::new(folder)?;
            while let Some(entry) = entries.next().transpose()? {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name == "." || name == ".." {
                    continue;
                }
                count += 1;
                if count > MAX_FILES {
                    return Err(too_large());
                }
                let look = || rustix::fs::statat(entries.fd()?, name, AtFlags::SYMLINK_NOFOLLOW);
                let stat = match look() {
                    Err(Errno::ACCESS) => disk::set_mode(&path, Mode::RWXU).and_then(|()| look()),
                    stat => stat,
                };
                let Some(stat) = unless_absent(stat)? else { continue };
                let below = relative.join(name);
                match disk::type_of(&stat) {
                    FileType::RegularFile if is_quarantined(name) => continue,
                    FileType::Directory if self.shared.contains(&below) => continue,
                    FileType::Directory => waiting.push(below.clone()),
                    _ => {}
                }
                visit(&below, &stat)?;
            }
        }
        Ok(())
    }
}

/// Reads the one node at `path`. For a folder, that does not include its contents.
pub fn read_node(path: &Path) -> io::Result<Option<Node>> {
    read_within(path, &mut { MAX_BYTES })
}

/// Like [`read_node`], but subtracts the file's size from `budget`, and fails if the file is larger.
fn read_within(path: &Path, budget: &mut u64) -> io::Result<Option<Node>> {
    let Some(stat) = unless_absent(disk::stat(path))? else { return Ok(None) };
    Ok(match disk::type_of(&stat) {
        FileType::Directory => Some(Node::Folder),
        FileType::Symlink => {
            let target = disk::open_parent(path).and_then(|(folder, name)| rustix::fs::readlinkat(folder, name, []));
            Some(target.map_or(Node::Other, |target| Node::Link(OsStr::from_bytes(target.as_bytes()).into())))
        }
        FileType::RegularFile => {
            let file = unless_absent(open_unlocking(path, OFlags::RDONLY, Mode::RUSR))?;
            file.map(|file| read_file(&file.into(), budget)).transpose()?
        }
        _ => Some(Node::Other),
    })
}

/// Reads an open file from its start, wherever an earlier read left off.
pub fn read_open(file: &File) -> io::Result<Node> {
    io::Seek::rewind(&mut &*file)?;
    read_file(file, &mut { MAX_BYTES })
}

fn read_file(file: &File, budget: &mut u64) -> io::Result<Node> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(Node::Other);
    }
    let mut content = Vec::with_capacity(usize::try_from(metadata.len().min(*budget)).unwrap_or(0) + 1);
    file.take(*budget + 1).read_to_end(&mut content)?;
    *budget = budget.checked_sub(content.len() as u64).ok_or_else(too_large)?;
    Ok(Node::File { content, mode: metadata.mode() & 0o777, modified: metadata.modified()? })
}

/// Puts `node` at `path` with an atomic rename, or removes what is there if `node` is `None`. A folder that is not
/// empty is never removed.
pub fn write(path: &Path, node: Option<&Node>) -> io::Result<()> {
    let Some(node) = node else {
        return match disk::remove(path) {
            Err(cause) if !disk::means_absent(cause) && cause != Errno::NOTEMPTY => Err(cause.into()),
            _ => Ok(()),
        };
    };
    make_folder(path.parent().unwrap_or(path))?;
    if disk::kind(path).is_some_and(|kind| (kind == FileType::Directory) != (*node == Node::Folder)) {
        disk::remove(path)?;
    }
    let (folder, name) = disk::open_parent(path)?;
    // The temporary file has a quarantined name, so that no tool runs it and no `Reader` picks it up.
    let draft = format!(".quarantined{}", disk::unique_suffix());
    let made = match node {
        Node::Folder => return Ok(make_folder(path)?),
        Node::Other => return Ok(()),
        Node::Link(target) => rustix::fs::symlinkat(target, &folder, &draft).map_err(Into::into),
        Node::File { .. } => create(&path.with_file_name(&draft), node),
    };
    let placed = made.and_then(|()| Ok(rustix::fs::renameat(&folder, &draft, &folder, name)?));
    placed.inspect_err(|_| _ = rustix::fs::unlinkat(&folder, &draft, AtFlags::empty()))
}

/// Creates a file at `path`, which must not exist. If writing fails, the partial file is removed.
pub fn create(path: &Path, node: &Node) -> io::Result<()> {
    let file = disk::open_file(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    let Node::File { content, mode, modified } = node else { return Ok(()) };
    let fill = || {
        file.write_all_at(content, 0)?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(*mode as _))?;
        file.set_modified(*modified)
    };
    fill().inspect_err(|_| _ = disk::remove(path))
}

/// Changes a file in place, so that mounts over it and bind mounts of it stay valid. The file is grown first, so a full
/// disk leaves it as it was.
pub fn overwrite(path: &Path, node: &Node) -> io::Result<()> {
    let Node::File { content, mode, modified } = node else { return Err(io::ErrorKind::Unsupported.into()) };
    let file = match open_unlocking(path, OFlags::WRONLY, Mode::WUSR) {
        Err(Errno::NOENT) => return write(path, Some(node)),
        opened => File::from(opened?),
    };
    let length = file.metadata()?.len();
    let length = usize::try_from(length.min(MAX_BYTES)).unwrap_or(0);
    // The difference between the two lengths is filled with newlines for a moment. A tool that reads the file just then
    // sees blank lines at its end, and not the remains of the other version.
    let blanks = vec![b'\n'; length.abs_diff(content.len())];
    if content.len() > length {
        file.write_all_at(&blanks, length as u64).inspect_err(|_| drop(file.set_len(length as u64)))?;
    }
    file.write_all_at(
        &if content.len() < length { [content.as_slice(), &blanks].concat() } else { content.clone() },
        0,
    )?;
    file.set_len(content.len() as u64)?;
    // Ignore these failures. We may be allowed to write another user's file, but not to set its mode or its time.
    let _ = rustix::fs::fchmod(&file, Mode::from_raw_mode(*mode as _));
    let _ = file.set_modified(*modified);
    Ok(())
}

/// Writes every node of `tree` at its path relative to `root`.
pub fn write_all(root: &Path, tree: &Tree) -> io::Result<()> {
    tree.iter().try_for_each(|(relative, node)| write(&join(root, relative), Some(node)))
}

/// Removes everything in the folder `root`.
pub fn empty(root: &Path) {
    for (name, kind) in disk::list(root).unwrap_or_default() {
        if kind == FileType::Directory {
            disk::remove_tree(&root.join(name))
        } else {
            _ = disk::remove(&root.join(name))
        }
    }
}

/// Opens `path`. If a box has taken away the owner's `needed` permissions, they are given back first.
fn open_unlocking(path: &Path, flags: OFlags, needed: Mode) -> Result<std::os::fd::OwnedFd, Errno> {
    let open = || disk::open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY);
    match open() {
        Err(Errno::ACCESS) => {
            disk::set_mode(path, Mode::from_raw_mode(disk::stat(path)?.st_mode) | needed).map_err(|_| Errno::ACCESS)?;
            open()
        }
        opened => opened,
    }
}

fn unless_absent<T>(result: Result<T, Errno>) -> Result<Option<T>, Errno> {
    result.map(Some).or_else(|cause| if disk::means_absent(cause) { Ok(None) } else { Err(cause) })
}

fn too_large() -> io::Error {
    io::Error::other(format!("it holds over {MAX_FILES} files or {} MiB", MAX_BYTES >> 20))
}
