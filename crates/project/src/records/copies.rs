//! The store of the private copies of guarded files. It is keyed by path and not by project, because boxes that start
//! in different folders share the files.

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

const MARKS: &str = "marked";

/// A guarded file or folder of the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuardedPath {
    pub path: PathBuf,
    pub what: Guarded,
    pub is_folder: bool,
}

/// What is remembered of one place. Its paths start from that place.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct SlotRecord {
    /// The version of each file when the host and the copy last agreed on it.
    pub base: BTreeMap<PathBuf, String>,
    /// For a git config, the text of that version.
    pub base_text: Option<Vec<u8>>,
    pub notes: Notes,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// The host's empty file or folder is only there to be mounted over.
    pub is_placeholder: bool,
    /// That of the host's own file or folder, when it was last parked.
    pub own_inode: Option<u64>,
    /// The folders in it that are not part of the copy.
    pub shared: Vec<PathBuf>,
    /// A notice has said that an agent's private settings here are held.
    pub is_announced: bool,
    /// Digests of the changes that `trust` has printed, and of those that it has taken in, with the time.
    pub shown: BTreeSet<String>,
    pub trusted: BTreeMap<String, SystemTime>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    path: StoredPath,
    what: Guarded,
    is_folder: bool,
    base: Vec<(StoredPath, String)>,
    base_text: Option<Vec<u8>>,
    notes: Notes,
}

/// The store's folder for one place.
#[derive(Clone)]
pub struct Slot {
    folder: PathBuf,
}

impl Records {
    pub fn store(&self) -> PathBuf {
        self.root.join("guards")
    }

    /// Creates nothing yet.
    pub fn slot(&self, path: &Path, is_folder: bool) -> Slot {
        let digest = hex::encode(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..16]);
        Slot { folder: self.store().join(format!("{}-{digest}", if is_folder { "folder" } else { "file" })) }
    }

    /// The places that hold a change, or that a run has not put in order yet, whose path `is_wanted`.
    pub fn marked_paths(&self, is_wanted: impl Fn(&Path) -> bool) -> Vec<GuardedPath> {
        let marks = self.store().join(MARKS);
        let names = disk::list(&marks).unwrap_or_default().into_iter().map(|(name, _)| name);
        let wanted = names.filter(|name| std::fs::read_link(marks.join(name)).is_ok_and(|path| is_wanted(&path)));
        wanted.filter_map(|name| Slot { folder: self.store().join(name) }.guarded()).collect()
    }

    /// Calls `read` with where the host's own version of the file `path` is, unless the host has only a placeholder.
    /// A running box may have removed it for now.
    pub fn with_hosts_own<T>(&self, path: &Path, read: impl FnOnce(&Path) -> Option<T>) -> Option<T> {
        let slot = self.slot(path, false);
        let Some(_lock) = slot.folder.exists().then(|| slot.lock()) else { return read(path) };
        read(&slot.host_file(path)?)
    }

    /// The same for a caller that holds another slot's lock, and so must not wait. `None` if it would have to.
    pub fn try_with_host_file<T>(&self, path: &Path, read: impl FnOnce(&Path) -> Option<T>) -> Option<T> {
        let slot = self.slot(path, false);
        let Ok(lock) = File::open(&slot.folder) else { return read(path) };
        lock.try_lock().ok().and_then(|()| read(&slot.host_file(path)?))
    }

    /// Removes the copies of the places that are gone, but not a held change whose folder is still there.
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
    /// The private copy.
    pub fn copy(&self) -> PathBuf {
        self.folder.join("copy")
    }

    /// The same, from the store.
    pub fn copy_in_store(&self) -> PathBuf {
        Path::new(self.folder.file_name().unwrap_or_default()).join("copy")
    }

    /// Where the host's own file or folder is kept while a box has removed it.
    pub fn parked(&self) -> PathBuf {
        self.folder.join("parked")
    }

    pub fn is_parked(&self) -> bool {
        disk::kind(&self.parked()).is_some()
    }

    /// Makes the folder, and keeps other launchers from it until the result is dropped.
    pub fn lock(&self) -> io::Result<File> {
        let make = |_| disk::private_folders().create(&self.folder).and_then(|()| File::open(&self.folder));
        let folder = File::open(&self.folder).or_else(make)?;
        folder.lock().map(|()| folder)
    }

    /// A run keeps this while its box depends on a placeholder here, has the host's own parked, or can write the
    /// host's own files here.
    pub fn lock_in_use(&self) -> io::Result<File> {
        let lock_file = File::options().append(true).create(true).open(self.folder.join("claims"))?;
        lock_file.lock_shared().map(|()| lock_file)
    }

    pub fn is_in_use(&self) -> bool {
        File::open(self.folder.join("claims")).is_ok_and(|lock_file| lock_file.try_lock().is_err())
    }

    /// The default if it is missing or, as after a power cut, damaged. Where the two sides differ, the host's
    /// version then wins and the box's is set aside.
    pub fn load(&self) -> io::Result<SlotRecord> {
        let record = |Stored { base, base_text, notes, .. }| SlotRecord {
            base: base.into_iter().map(|(path, version)| (path.into(), version)).collect(),
            base_text,
            notes,
        };
        Ok(self.read()?.map(record).unwrap_or_default())
    }

    /// It does not wait for the disk, since every launch may come here.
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

    /// A mark is a link to the place, so that a launch can pass over those of other projects quickly.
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

    /// A digest of the sizes and times on both sides when they were last found to agree.
    pub fn agreed_stamp(&self) -> Option<String> {
        std::fs::read_link(self.folder.join("agreed")).ok()?.into_os_string().into_string().ok()
    }

    /// It only saves time, so no failure counts. It is a link, which takes one call to read.
    pub fn set_agreed_stamp(&self, digest: &str) {
        let _ = std::fs::remove_file(self.folder.join("agreed"));
        let _ = std::os::unix::fs::symlink(digest, self.folder.join("agreed"));
    }

    /// Hands all that it holds to `other`, after its place has been renamed to `place`.
    pub fn move_to(&self, other: &Self, guarded: &GuardedPath) -> io::Result<()> {
        let (_lock, record) = (self.lock()?, self.load()?);
        disk::remove_tree(&other.folder);
        other.mark(self.is_marked().then_some(&guarded.path))?;
        std::fs::rename(&self.folder, &other.folder)?;
        other.save(guarded, &record)?;
        self.mark(None)
    }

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
