//! The store of private copies, which has one slot for each guarded path. The `guard` module defines these terms.
//!
//! Slots are keyed by path and not by project, because boxes that start in different folders can share a guarded file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use policy::Guarded;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use sys::disk;

use super::Records;
use super::stored::{self, StoredPath};

/// The folder in the store that has a link for each marked slot.
const MARKS: &str = "marked";

/// A guarded file or folder on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuardedPath {
    pub path: PathBuf,
    pub what: Guarded,
    pub is_folder: bool,
}

/// What a slot records about its guarded path. The paths in it are relative to that path.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct SlotRecord {
    /// The version of each file that the host and the copy last shared.
    pub base: BTreeMap<PathBuf, String>,
    /// The text of that version, for a git config. It is needed to merge by key.
    pub base_text: Option<Vec<u8>>,
    pub notes: Notes,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// Whether the host's file or folder is only a placeholder for the copy to be mounted over.
    pub is_placeholder: bool,
    /// The inode of the host's version when it was last parked. After a crash, it shows which version is where.
    pub own_inode: Option<u64>,
    /// The shared folders, which are not part of the copy.
    pub shared: Vec<PathBuf>,
    /// Whether the user has been told that an agent's private settings here are held.
    pub is_announced: bool,
    /// The digests of the changes that `trust` has printed.
    pub shown: BTreeSet<String>,
    /// The digests of the changes that `trust` has accepted, each with the time at which it did.
    pub trusted: BTreeMap<String, SystemTime>,
}

/// The format of `record.json`.
#[derive(Serialize, Deserialize)]
struct Stored {
    path: StoredPath,
    what: Guarded,
    is_folder: bool,
    base: Vec<(StoredPath, String)>,
    base_text: Option<Vec<u8>>,
    notes: Notes,
}

/// The store's folder for one guarded path.
#[derive(Clone)]
pub struct Slot {
    folder: PathBuf,
}

impl Records {
    pub fn store(&self) -> PathBuf {
        self.root.join("guards")
    }

    /// Returns the slot for `path`. Nothing is created until it is needed.
    pub fn slot(&self, path: &Path, is_folder: bool) -> Slot {
        let digest = hex::encode(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..16]);
        Slot { folder: self.store().join(format!("{}-{digest}", if is_folder { "folder" } else { "file" })) }
    }

    /// Returns the guarded paths whose slots are marked, among those that `is_wanted` accepts.
    pub fn marked_paths(&self, is_wanted: impl Fn(&Path) -> bool) -> Vec<GuardedPath> {
        let marks = self.store().join(MARKS);
        let names = disk::list(&marks).unwrap_or_default().into_iter().map(|(name, _)| name);
        let wanted = names.filter(|name| std::fs::read_link(marks.join(name)).is_ok_and(|path| is_wanted(&path)));
        wanted.filter_map(|name| Slot { folder: self.store().join(name) }.guarded()).collect()
    }

    /// Calls `read` with the location of the host's version of the file `path`, which is in the slot if a running box
    /// has removed it. Returns `None` if the host has only a placeholder.
    pub fn with_host_file<T>(&self, path: &Path, read: impl FnOnce(&Path) -> Option<T>) -> Option<T> {
        let slot = self.slot(path, false);
        let Some(_lock) = slot.folder.exists().then(|| slot.lock()) else { return read(path) };
        read(&slot.host_file(path)?)
    }

    /// Like [`Self::with_host_file`], but returns `None` instead of waiting for the slot's lock. It is for a caller
    /// that holds another slot's lock, and so could deadlock.
    pub fn try_with_host_file<T>(&self, path: &Path, read: impl FnOnce(&Path) -> Option<T>) -> Option<T> {
        let slot = self.slot(path, false);
        let Ok(lock) = File::open(&slot.folder) else { return read(path) };
        lock.try_lock().ok().and_then(|()| read(&slot.host_file(path)?))
    }

    /// Removes the slots of guarded paths that no longer exist. A slot with a held change is kept as long as the path's
    /// folder exists, and one with a parked version is always kept.
    pub fn remove_unused_slots(&self) {
        let names = disk::list(&self.store()).unwrap_or_default().into_iter().filter(|(name, _)| name != MARKS);
        for slot in names.map(|(name, _)| Slot { folder: self.store().join(name) }) {
            let is_needed = |GuardedPath { path, .. }| {
                let needed = if slot.is_marked() { path.parent().unwrap_or(&path) } else { &path };
                needed.try_exists().unwrap_or(true)
            };
            if !slot.is_parked() && !slot.guarded().is_some_and(is_needed) {
                let _ = slot.mark(None);
                disk::remove_tree(&slot.folder);
            }
        }
    }
}

impl Slot {
    /// Returns the path of the private copy.
    pub fn copy(&self) -> PathBuf {
        self.folder.join("copy")
    }

    /// Returns the path of the private copy, relative to the store.
    pub fn copy_in_store(&self) -> PathBuf {
        Path::new(self.folder.file_name().unwrap_or_default()).join("copy")
    }

    /// Returns where the host's version is kept while a box has removed it.
    pub fn parked(&self) -> PathBuf {
        self.folder.join("parked")
    }

    pub fn is_parked(&self) -> bool {
        disk::kind(&self.parked()).is_some()
    }

    /// Creates the slot if necessary, and locks it against other launchers until the result is dropped.
    pub fn lock(&self) -> io::Result<File> {
        let make = |_| disk::private_folders().create(&self.folder).and_then(|()| File::open(&self.folder));
        let folder = File::open(&self.folder).or_else(make)?;
        folder.lock().map(|()| folder)
    }

    /// Marks the slot as in use until the result is dropped. A run does this while its box depends on the placeholder,
    /// has the host's version parked, or can write the host's files. Several runs can use a slot at once.
    pub fn lock_in_use(&self) -> io::Result<File> {
        let lock_file = File::options().append(true).create(true).open(self.folder.join("claims"))?;
        lock_file.lock_shared().map(|()| lock_file)
    }

    /// Returns whether any run, including this one, is using the slot.
    pub fn is_in_use(&self) -> bool {
        File::open(self.folder.join("claims")).is_ok_and(|lock_file| lock_file.try_lock().is_err())
    }

    /// Loads the record. Returns an empty one if it is missing or damaged, as after a power cut. Where the two sides
    /// differ, the host's version then wins and the box's is saved under a quarantined name.
    pub fn load(&self) -> io::Result<SlotRecord> {
        let record = |Stored { base, base_text, notes, .. }| SlotRecord {
            base: base.into_iter().map(|(path, version)| (path.into(), version)).collect(),
            base_text,
            notes,
        };
        Ok(self.read()?.map(record).unwrap_or_default())
    }

    /// Saves the record without `fsync`, because a launch may be waiting for this.
    pub fn save(&self, guarded: &GuardedPath, record: &SlotRecord) -> io::Result<()> {
        let stored = Stored {
            path: guarded.path.as_path().into(),
            what: guarded.what,
            is_folder: guarded.is_folder,
            base: record.base.iter().map(|(path, version)| (path.as_path().into(), version.clone())).collect(),
            base_text: record.base_text.clone(),
            notes: record.notes.clone(),
        };
        let draft = self.folder.join("record.new");
        std::fs::write(&draft, stored::encode(&stored)?)?;
        std::fs::rename(draft, self.folder.join("record.json"))
    }

    pub fn is_marked(&self) -> bool {
        self.mark_path().is_symlink()
    }

    /// Marks the slot, or unmarks it if `guarded` is `None`. The mark is a link to the guarded path, so that a launch
    /// can skip the marks of other projects without opening their records.
    pub fn mark(&self, guarded: Option<&Path>) -> io::Result<()> {
        let mark = self.mark_path();
        match (guarded, mark.is_symlink()) {
            (Some(path), false) => {
                disk::private_folders().create(mark.parent().unwrap_or(&self.folder))?;
                std::os::unix::fs::symlink(path, mark)
            }
            (None, true) => std::fs::remove_file(mark),
            _ => Ok(()),
        }
    }

    /// Returns the digest of the sizes and times on both sides from when they were last found to agree.
    pub fn agreed_stamp(&self) -> Option<String> {
        std::fs::read_link(self.folder.join("agreed")).ok()?.into_os_string().into_string().ok()
    }

    /// Saves that digest. It is only a cache, so failures are ignored. It is stored as the target of a link, because
    /// that takes one system call to read.
    pub fn set_agreed_stamp(&self, digest: &str) {
        let _ = std::fs::remove_file(self.folder.join("agreed"));
        let _ = std::os::unix::fs::symlink(digest, self.folder.join("agreed"));
    }

    /// Moves everything in this slot to `other`, after the host has renamed the guarded path to `guarded`.
    pub fn move_to(&self, other: &Self, guarded: &GuardedPath) -> io::Result<()> {
        let (_lock, record) = (self.lock()?, self.load()?);
        disk::remove_tree(&other.folder);
        other.mark(self.is_marked().then_some(&guarded.path))?;
        std::fs::rename(&self.folder, &other.folder)?;
        other.save(guarded, &record)?;
        self.mark(None)
    }

    /// Returns where the host's version of `path` is, or `None` if the host has only a placeholder.
    fn host_file(&self, path: &Path) -> Option<PathBuf> {
        if self.is_parked() {
            return Some(self.parked());
        }
        let is_empty = disk::stat(path).is_ok_and(|stat| stat.st_size == 0);
        (!is_empty || !self.load().is_ok_and(|record| record.notes.is_placeholder)).then(|| path.to_owned())
    }

    fn guarded(&self) -> Option<GuardedPath> {
        self.read().ok()?.map(|Stored { path, what, is_folder, .. }| GuardedPath { path: path.into(), what, is_folder })
    }

    fn read(&self) -> io::Result<Option<Stored>> {
        let path = self.folder.join("record.json");
        match std::fs::read(&path).map(|bytes| stored::decode(&path, &bytes)) {
            Ok(Ok(stored)) => Ok(Some(stored)),
            Ok(Err(newer @ super::Error::Newer { .. })) => Err(io::Error::other(newer)),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            _ => Ok(None),
        }
    }

    fn mark_path(&self) -> PathBuf {
        self.folder.with_file_name(MARKS).join(self.folder.file_name().unwrap_or_default())
    }
}
