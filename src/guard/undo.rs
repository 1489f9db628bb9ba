//! Guards for a backend that can't make a file in a writable folder read-only: a changed file is put back, and the
//! changed copy is quarantined.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::harmless::is_idle_hook;
use super::quarantine::{self, Sweep};
use super::{Error, Scan, Watcher};
use crate::disk::{self, FileType, unless_there};
use crate::hex;

/// The most bytes kept of one guarded path. Each entry counts for some.
const BUDGET: u64 = 16 << 20;
const ENTRY_COST: u64 = 4096;
/// More than this is a box that fights back, or two launchers with different copies.
const MOST_PUT_BACKS: u32 = 100;

#[derive(Debug, PartialEq, Eq)]
enum Node {
    File { content: Vec<u8>, mode: Mode },
    Link(PathBuf),
    Folder(BTreeMap<OsString, Node>, Mode),
}

#[derive(Default)]
pub struct Snapshot {
    kept: BTreeMap<PathBuf, Node>,
    put_backs: BTreeMap<PathBuf, u32>,
}

impl Snapshot {
    /// Each hook in one of the `hooks` folders is kept by itself, so that a new one is quarantined like any new file.
    pub fn take(paths: &[PathBuf], hooks: &BTreeSet<PathBuf>) -> Result<Self, Error> {
        let mut snapshot = Self::default();
        for path in paths {
            let failed = |cause| Error::Copy { path: path.clone(), cause };
            match capture(path, &mut { BUDGET }) {
                Ok(Node::Folder(entries, _)) if hooks.contains(path) => {
                    let hooks = entries.into_iter().map(|(name, node)| (path.join(name), node));
                    snapshot.kept.extend(hooks.filter(|(hook, _)| !is_idle_hook(hook)));
                }
                Ok(node) => drop(snapshot.kept.insert(path.clone(), node)),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(snapshot)
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.kept.keys()
    }

    /// In the order of [`Self::paths`].
    pub fn digests(&self) -> Vec<String> {
        self.kept.values().map(Node::digest).collect()
    }

    /// Copies all into the new folder `to`, each under its own whole path, for the user to find after a crash.
    pub fn save(&self, to: &Path) -> Result<(), Error> {
        self.kept.iter().try_for_each(|(path, node)| {
            let copy = to.join(path.strip_prefix("/").unwrap_or(path));
            let save = || {
                disk::private_folders().create(copy.parent().unwrap_or(to))?;
                let (folder, name) = disk::open_parent(&copy)?;
                Ok(write(node, &folder, name.as_ref()).or_else(unless_there)?)
            };
            save().map_err(|cause| Error::Copy { path: path.clone(), cause })
        })
    }

    pub fn watch(&self, watcher: &Watcher) {
        let mut waiting: Vec<(PathBuf, &Node)> = self.kept.iter().map(|(path, node)| (path.clone(), node)).collect();
        while let Some((path, node)) = waiting.pop() {
            if let Node::Folder(entries, _) = node {
                let _ = watcher.add(&path, true);
                waiting.extend(entries.iter().map(|(name, node)| (path.join(name), node)));
            } else {
                watcher.add_file(&path);
            }
        }
    }

    /// Makes what is at `path` now the copy to put back, if `is_right` holds from before it is read until after.
    pub fn accept(&mut self, path: &Path, is_right: impl Fn() -> bool) {
        let read = || capture(path, &mut { BUDGET }).ok();
        if let Some((kept, now)) =
            self.kept.get_mut(path).zip(read().filter(|now| is_right() && read().as_ref() == Some(now)))
        {
            *kept = now;
        }
    }

    /// Leaves out the paths that `wait` names.
    pub fn put_back(&mut self, scan: &mut Scan<'_>, sweep: &mut Sweep, wait: impl Fn(&Path) -> bool) {
        for (path, node) in self.kept.iter().filter(|(path, _)| !wait(path)) {
            let folder = path.parent().unwrap_or(path);
            let _ = scan.access.within(folder, || disk::stat(path));
            // A box can't remove the folder that it was given, so the user has moved the project.
            let has_moved = scan.files.rule_for(path).is_some_and(|(granted, _)| !disk::is_folder(granted));
            if has_moved || capture(path, &mut { BUDGET }).is_ok_and(|now| now == *node) {
                continue;
            }
            let count = self.put_backs.entry(path.clone()).or_default();
            *count += 1;
            let mut put_back = || -> io::Result<Option<PathBuf>> {
                scan.access.within(folder, || make_folder(folder))?;
                let changed = match scan.access.within(folder, || quarantine::rename(path, path)) {
                    Err(Errno::NOENT) => None,
                    moved => Some(moved?),
                };
                scan.access.within(folder, || place(node, path))?;
                let _ = quarantine::exclude(scan, path);
                if *count > MOST_PUT_BACKS { Err(io::Error::other("it keeps changing")) } else { Ok(changed) }
            };
            match put_back() {
                Ok(changed) => sweep.put_back.push((path.clone(), changed)),
                Err(cause) => sweep.failures.push(Error::PutBack { path: path.clone(), cause }),
            }
        }
    }
}

/// What [`Snapshot::digests`] would give for `path` now. `None` if nothing is there.
pub fn digest(path: &Path) -> Option<String> {
    match capture(path, &mut { BUDGET }) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        captured => Some(captured.map(|node| node.digest()).unwrap_or_default()),
    }
}

impl Node {
    fn digest(&self) -> String {
        let mut hash = Sha256::new();
        match self {
            Self::File { content, .. } => hash.update([b"file ", content.as_slice()].concat()),
            Self::Link(content) => hash.update([b"link ", content.as_os_str().as_encoded_bytes()].concat()),
            Self::Folder(entries, _) => {
                for (name, node) in entries {
                    hash.update([b"/", name.as_encoded_bytes(), b"/", node.digest().as_bytes()].concat());
                }
            }
        }
        hex::encode(&hash.finalize())
    }
}

fn capture(path: &Path, budget: &mut u64) -> io::Result<Node> {
    let stat = disk::stat(path)?;
    *budget = budget.checked_sub(ENTRY_COST).ok_or(io::ErrorKind::FileTooLarge)?;
    Ok(match disk::type_of(&stat) {
        FileType::Symlink => Node::Link(std::fs::read_link(path)?),
        FileType::Directory => {
            let entry = |(name, _): (OsString, _)| capture(&path.join(&name), budget).map(|node| (name, node));
            Node::Folder(
                disk::list(path)?.into_iter().map(entry).collect::<Result<_, _>>()?,
                Mode::from_raw_mode(stat.st_mode) | Mode::RWXU,
            )
        }
        _ => {
            let content = disk::read(path, *budget)?;
            *budget -= content.len() as u64;
            Node::File { content, mode: Mode::from_raw_mode(stat.st_mode) }
        }
    })
}

/// Whatever else a box has put in a folder's place is quarantined.
fn make_folder(path: &Path) -> Result<(), Errno> {
    match disk::stat(path).map(|stat| disk::type_of(&stat)) {
        Ok(disk::FileType::Directory) => return Ok(()),
        Ok(_) => drop(quarantine::rename(path, path)?),
        Err(cause) if disk::means_absent(cause) => make_folder(path.parent().ok_or(Errno::INVAL)?)?,
        Err(cause) => return Err(cause),
    }
    let (parent, name) = disk::open_parent(path)?;
    rustix::fs::mkdirat(&parent, name, Mode::from(0o777)).or_else(unless_there)
}

/// In one step, so that another box's launcher never sees a part of it.
fn place(node: &Node, path: &Path) -> Result<(), Errno> {
    let (folder, name) = disk::open_parent(path)?;
    let draft = disk::with_suffix(name, &format!(".quarantined{}", disk::unique_suffix()));
    write(node, &folder, draft.as_ref())?;
    let placed = match rustix::fs::renameat_with(&folder, &draft, &folder, name, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL) => rustix::fs::renameat(&folder, &draft, &folder, name),
        placed => placed,
    };
    if placed.is_err() && disk::remove(&path.with_file_name(&draft)).is_err() {
        let _ = std::fs::remove_dir_all(path.with_file_name(&draft));
    }
    // What has taken the place meanwhile has woken the next sweep.
    placed.or_else(unless_there)
}

fn write(node: &Node, folder: &OwnedFd, name: &Path) -> Result<(), Errno> {
    match node {
        Node::Link(content) => rustix::fs::symlinkat(content, folder, name),
        Node::File { content, mode } => {
            let mut file = File::from(disk::open_at(folder, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
            file.write_all(content).map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
            rustix::fs::fchmod(&file, *mode)
        }
        Node::Folder(entries, mode) => {
            rustix::fs::mkdirat(folder, name, Mode::RWXU)?;
            let made = disk::open_at(folder, name, OFlags::RDONLY | OFlags::DIRECTORY)?;
            rustix::fs::fchmod(&made, *mode)?;
            entries.iter().try_for_each(|(name, node)| write(node, &made, name.as_ref()))
        }
    }
}
