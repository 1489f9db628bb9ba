//! Keeps the private copy of a guarded place in step with the host's. It compares three versions of each file: the
//! host's, the copy's, and the base, on which the two last agreed. That tells who changed it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use policy::{Guarded, Keys};
use sha2::{Digest, Sha256};
use sys::disk;

use super::quarantine;
use super::tree::{self, Change, Node, Reader, Tree};
use crate::git::Config;
use crate::records::Records;
use crate::records::copies::{Place, Slot, SlotRecord};

/// A place and its slot, which no other launcher changes until this is dropped.
pub struct Mirror {
    pub place: Place,
    pub slot: Slot,
    pub reader: Reader,
    pub record: SlotRecord,
    saved: SlotRecord,
    _lock: File,
}

/// What [`Mirror::pull`] found.
#[derive(Default)]
pub struct Pulled {
    pub host: Tree,
    /// Whether the host had changed anything.
    pub has_host_changed: bool,
    /// The files that both had changed, each with where the box's version is now.
    pub set_aside: Vec<(PathBuf, PathBuf)>,
    /// From the host's files to the copy's: what a box has changed.
    pub changes: Vec<Change>,
}

impl Mirror {
    pub fn open(reader: &Reader, slot: &Slot) -> io::Result<Self> {
        let (lock, mut record) = (slot.lock()?, slot.load()?);
        let (place, mut reader, saved) = (reader.place.clone(), reader.clone(), record.clone());
        // Outside a run, no policy says which folders are shared.
        match reader.watcher {
            Some(_) => record.notes.shared.clone_from(&reader.shared),
            None => reader.shared.clone_from(&record.notes.shared),
        }
        Ok(Self { place, slot: slot.clone(), reader, saved, record, _lock: lock })
    }

    /// For a command other than a run.
    pub fn open_alone(records: &Records, place: Place) -> io::Result<Self> {
        let slot = records.slot(&place.path, place.is_folder);
        Self::open(&Reader { place, shared: Vec::new(), watcher: None }, &slot)
    }

    /// Where the host's own files are.
    pub fn host(&self) -> PathBuf {
        if self.slot.is_parked() { self.slot.parked() } else { self.place.path.clone() }
    }

    pub fn read(&self, root: &Path) -> io::Result<Tree> {
        self.reader.read(root)
    }

    /// Whether the box has removed this file, whatever its copy still holds.
    pub fn is_parked_file(&self) -> bool {
        !self.place.is_folder && self.slot.is_parked()
    }

    pub fn has_copy(&self) -> bool {
        disk::kind(&self.slot.copy()).is_some()
    }

    /// Brings the host's changes into the copy, where they replace any of the box's. That is set aside.
    pub fn pull(&mut self) -> io::Result<Pulled> {
        self.pull_with(|_, _| false, false)
    }

    /// The same where a box can write the host's files too. Those that are `unjudged` are left as they are, or with
    /// `takes_them` are brought in as the box's newest version.
    pub fn pull_with(
        &mut self,
        is_unjudged: impl Fn(&Path, Option<&Node>) -> bool,
        takes_them: bool,
    ) -> io::Result<Pulled> {
        if !self.has_copy() {
            self.record.base.clear();
            self.record.base_text = None;
            self.place.is_folder.then(|| disk::make_folder(&self.slot.copy())).transpose()?;
        }
        let (mut host, mut copy) = (self.read(&self.host())?, self.read(&self.slot.copy())?);
        if self.record.notes.is_placeholder && !self.place.is_folder {
            host.retain(|_, node| !node.is_empty_file());
        }
        self.record.notes.is_placeholder &= host.is_empty();
        host.retain(|_, node| *node != Node::Other);
        let mut pulled = Pulled::default();
        let removed = self.record.base.keys().rev().filter(|inner| !host.contains_key(*inner));
        let written = host.iter().filter(|(inner, node)| self.record.base.get(*inner) != Some(&node.version()));
        for inner in removed.chain(written.map(|(inner, _)| inner)).cloned().collect::<Vec<_>>() {
            let (theirs, ours) = (host.get(&inner), copy.get(&inner));
            if !takes_them && is_unjudged(&inner, theirs) {
                continue;
            }
            let merged = self.merge_config(theirs, ours);
            let is_changed =
                |node: &&Node| Some(&node.version()) != self.record.base.get(&inner) && Some(*node) != theirs;
            let lost =
                ours.filter(|_| merged.as_ref().is_none_or(|(_, has_conflict)| *has_conflict)).filter(is_changed);
            if let Some(lost) =
                lost.filter(|it| it.content().is_some_and(|it| !it.is_empty()) && !is_unjudged(&inner, theirs))
            {
                let path = tree::join(&self.place.path, &inner);
                let beside =
                    |path: &Path| Ok(quarantine::without_duplicate(path, quarantine::create_beside(path, lost)?));
                match beside(&path).or_else(|_: io::Error| beside(&self.place.path)) {
                    Ok(kept) => pulled.set_aside.push((path, kept)),
                    // Its folder has gone too, so it stays in the copy, as a new file.
                    Err(_) if theirs.is_none() => {
                        self.set_base(&inner, None);
                        continue;
                    }
                    Err(cause) => return Err(cause),
                }
            }
            let wanted = merged.map(|(node, _)| node).or(theirs.cloned());
            if ours != wanted.as_ref() {
                self.clear_way(&inner, &mut copy, wanted.as_ref());
                self.write_copy(&inner, wanted.as_ref())?;
            }
            match wanted {
                Some(node) => copy.insert(inner.clone(), node),
                None => copy.remove(&inner),
            };
            self.set_base(&inner, theirs);
            pulled.has_host_changed = true;
        }
        if self.is_parked_file() {
            copy.clear();
        }
        pulled.changes = tree::changes(&host, &copy);
        pulled.changes.retain(|change| !is_unjudged(&change.inner, change.old.as_ref()));
        pulled.changes.retain(|change| self.changed_keys(change).is_none_or(|keys| !keys.is_empty()));
        Ok(Pulled { host, ..pulled })
    }

    /// Where the host has a file and the copy a folder of that name, the folder is renamed.
    fn clear_way(&self, inner: &Path, copy: &mut Tree, wanted: Option<&Node>) {
        if copy.get(inner) == Some(&Node::Folder) && wanted.is_some() {
            let path = self.slot.copy().join(inner);
            if disk::remove(&path).is_err() {
                let _ = quarantine::rename(&path, &path);
            }
            copy.retain(|below, _| !below.starts_with(inner));
        }
    }

    /// The copy's config with the host's changes to it, and whether any of them undoes one of the box's.
    fn merge_config(&self, theirs: Option<&Node>, ours: Option<&Node>) -> Option<(Node, bool)> {
        let (base, theirs, ours) = (self.record.base_text.as_deref()?, theirs?, ours?.content()?);
        let base_keys = Config::keys(base).filter(|_| base != ours)?;
        let their_changes = changed_keys(&base_keys, &Config::keys(theirs.content()?)?);
        let our_changes = changed_keys(&base_keys, &Config::keys(ours)?);
        let conflicts = |(key, values)| their_changes.get(key).is_some_and(|others| others != values);
        let merged = Config::with_keys(ours, &their_changes)?;
        Some((theirs.with_content(merged), our_changes.iter().any(conflicts)))
    }

    /// For a git config that can be read on both sides: the keys that `change` sets or removes.
    pub fn changed_keys(&self, change: &Change) -> Option<Keys> {
        (self.place.what == Guarded::GitConfig).then(|| config_changes(change)).flatten()
    }

    /// A config's version is that of its held keys, since the rest of it changes with the host's.
    pub fn held_versions(&self, changes: &[Change]) -> BTreeMap<PathBuf, Option<String>> {
        let version = |change: &Change| {
            self.changed_keys(change).map(|keys| digest_of(&keys)).or(change.new.as_ref().map(Node::version))
        };
        let files = changes.iter().filter(|change| !change.is_only_a_folder() && change.new != Some(Node::Other));
        files.map(|change| (change.inner.clone(), version(change))).collect()
    }

    /// Gives the host a change of the box's, unless the host has changed that file since it was read.
    pub fn push(&mut self, change: &Change) -> io::Result<()> {
        let path = tree::join(&self.host(), &change.inner);
        let now = tree::read_node(&path)?;
        let is_placeholder = self.record.notes.is_placeholder && now.as_ref().is_some_and(Node::is_empty_file);
        if now != change.old && now != change.new && !is_placeholder {
            return Err(io::Error::new(io::ErrorKind::Interrupted, "it has just changed"));
        }
        // Of a mode, only whether the file can be run is the box's to say.
        let new = change.new.clone().map(|mut node| {
            if let Node::File { mode, .. } = &mut node {
                let own = if let Some(Node::File { mode, .. }) = &change.old { *mode } else { *mode & 0o755 | 0o600 };
                *mode = if *mode & 0o100 == 0 { own & !0o111 } else { own | 0o100 | (own & 0o044) >> 2 };
            }
            node
        });
        // A backup's other name for the file must not change with it.
        let is_alone = !self.place.is_folder && disk::stat(&path).is_ok_and(|stat| stat.st_nlink == 1);
        match &new {
            Some(node) if is_alone => tree::overwrite(&path, node)?,
            node => tree::write(&path, node.as_ref())?,
        }
        self.set_base(&change.inner, tree::read_node(&path)?.filter(|now| *now == Node::Folder).or(new).as_ref());
        self.record.notes.is_placeholder = false;
        Ok(())
    }

    pub fn write_copy(&self, inner: &Path, node: Option<&Node>) -> io::Result<()> {
        match node {
            Some(node) if !self.place.is_folder => {
                // It may be new, and a file has no folder of its own to be watched through.
                tree::overwrite(&self.slot.copy(), node).map(|()| self.reader.watch(&self.slot.copy()))
            }
            node => tree::write(&tree::join(&self.slot.copy(), inner), node),
        }
    }

    /// Notes what the host has at `inner`. If the copy has something else, that is then the box's change.
    pub fn set_base(&mut self, inner: &Path, node: Option<&Node>) {
        match node {
            Some(node) => self.record.base.insert(inner.to_owned(), node.version()),
            None => self.record.base.remove(inner),
        };
        if self.place.what == Guarded::GitConfig {
            self.record.base_text = node.and_then(Node::content).map(Vec::from);
        }
    }

    /// Makes an empty file or folder on the host, for the copy to be mounted over.
    pub fn add_placeholder(&mut self) -> io::Result<()> {
        self.record.notes.is_placeholder = true;
        self.save(true)?;
        let (folder, name) = disk::open_parent(&self.place.path)?;
        match self.place.is_folder {
            true => Ok(rustix::fs::mkdirat(folder, name, rustix::fs::Mode::from(0o777))?),
            false => tree::create(&self.place.path, &Node::empty_file()),
        }
    }

    pub fn remove_placeholder(&mut self) {
        let is_empty = disk::stat(&self.place.path).is_ok_and(|stat| self.place.is_folder || stat.st_size == 0);
        if std::mem::take(&mut self.record.notes.is_placeholder) && is_empty {
            let _ = disk::remove(&self.place.path);
        }
    }

    /// Drops the copy, and the host's own if that is parked.
    pub fn forget(&mut self) -> io::Result<()> {
        self.remove_placeholder();
        remove(&self.slot.parked());
        remove(&self.slot.copy());
        self.record = SlotRecord::default();
        self.save(false)
    }

    /// `holds` is whether the copy has a change that the host lacks.
    pub fn save(&mut self, holds: bool) -> io::Result<()> {
        let is_marked = holds || self.record.notes.is_placeholder || self.slot.is_parked();
        if self.record != self.saved || (is_marked && !self.slot.is_marked()) {
            self.slot.save(&self.place, &self.record)?;
            self.saved = self.record.clone();
        }
        self.slot.mark(is_marked.then_some(&self.place.path))
    }

    /// Where the changed file is to the host and to the box.
    pub fn path_of(&self, change: &Change) -> PathBuf {
        tree::join(&self.place.path, &change.inner)
    }
}

/// The keys that `change` to a git config sets or removes. `None` if it removes the file, or one side can't be read.
pub fn config_changes(change: &Change) -> Option<Keys> {
    let old = change.old.as_ref().map_or(Some(&[][..]), Node::content)?;
    Some(changed_keys(&Config::keys(old)?, &Config::keys(change.new.as_ref()?.content()?)?))
}

fn changed_keys(old: &Keys, new: &Keys) -> Keys {
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.clone(), new.get(key).cloned().unwrap_or_default())).collect()
}

/// What stands for the result of `change` in a record's notes.
pub fn digest(change: &Change) -> String {
    digest_of(&(&change.inner, change.new.as_ref().map(Node::version)))
}

pub fn digest_of(subject: &impl std::fmt::Debug) -> String {
    hex::encode(&Sha256::digest(format!("{subject:?}")))
}

pub fn remove(path: &Path) {
    if disk::is_folder(path) { disk::remove_tree(path) } else { _ = disk::remove(path) }
}
