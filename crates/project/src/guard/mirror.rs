//! Syncs the private copy of a guarded path with the host's version.
//!
//! It compares three versions of each file: the host's, the copy's, and the base, which the two last shared. The side
//! that differs from the base is the one that has changed.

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
use crate::records::copies::{GuardedPath, Slot, SlotRecord};

/// A guarded path with its slot locked. No other launcher changes the slot until this is dropped.
pub struct Mirror {
    pub guarded: GuardedPath,
    pub slot: Slot,
    pub reader: Reader,
    pub record: SlotRecord,
    /// The record as it is on disk, so that an unchanged one is not written again.
    saved: SlotRecord,
    _lock: File,
}

/// What [`Mirror::pull`] found.
#[derive(Default)]
pub struct Pulled {
    /// The host's files.
    pub host: Tree,
    /// Whether the host had changed anything since the base.
    pub has_host_changed: bool,
    /// The files that both sides had changed, each with the path where the box's version is now kept.
    pub set_aside: Vec<(PathBuf, PathBuf)>,
    /// The box's changes, which are the differences from the host's files to the copy's.
    pub changes: Vec<Change>,
}

impl Mirror {
    pub fn open(reader: &Reader, slot: &Slot) -> io::Result<Self> {
        let (lock, mut record) = (slot.lock()?, slot.load()?);
        let (guarded, mut reader, saved) = (reader.guarded.clone(), reader.clone(), record.clone());
        // A run stores the list of shared folders, because commands such as `trust` have no policy to get it from.
        match reader.watcher {
            Some(_) => record.notes.shared.clone_from(&reader.shared),
            None => reader.shared.clone_from(&record.notes.shared),
        }
        Ok(Self { guarded, slot: slot.clone(), reader, saved, record, _lock: lock })
    }

    /// Opens a mirror outside a run, as `trust` and crash recovery do.
    pub fn open_alone(records: &Records, guarded: GuardedPath) -> io::Result<Self> {
        let slot = records.slot(&guarded.path, guarded.is_folder);
        Self::open(&Reader { guarded, shared: Vec::new(), watcher: None }, &slot)
    }

    /// Returns where the host's version is now, which is in the slot while it is parked.
    pub fn host(&self) -> PathBuf {
        if self.slot.is_parked() { self.slot.parked() } else { self.guarded.path.clone() }
    }

    pub fn read(&self, root: &Path) -> io::Result<Tree> {
        self.reader.read(root)
    }

    /// Returns whether this is a single file that the box has removed. Its copy's content is then ignored.
    pub fn is_parked_file(&self) -> bool {
        !self.guarded.is_folder && self.slot.is_parked()
    }

    pub fn has_copy(&self) -> bool {
        disk::kind(&self.slot.copy()).is_some()
    }

    /// Brings the host's changes into the copy. If both sides have changed a file, the host's version wins, and the
    /// box's is saved beside it under a quarantined name.
    pub fn pull(&mut self) -> io::Result<Pulled> {
        self.pull_with(|_, _| false, false)
    }

    /// Like [`Self::pull`], for an entry where a box can write the host's files too. `is_unjudged` picks out the host's
    /// files that have not been accepted. They are skipped, unless `includes_unjudged` asks to pull them as the box's
    /// newest version.
    pub fn pull_with(
        &mut self,
        is_unjudged: impl Fn(&Path, Option<&Node>) -> bool,
        includes_unjudged: bool,
    ) -> io::Result<Pulled> {
        if !self.has_copy() {
            self.record.base.clear();
            self.record.base_text = None;
            self.guarded.is_folder.then(|| disk::make_folder(&self.slot.copy())).transpose()?;
        }
        let (mut host, mut copy) = (self.read(&self.host())?, self.read(&self.slot.copy())?);
        if self.record.notes.is_placeholder && !self.guarded.is_folder {
            host.retain(|_, node| !node.is_empty_file());
        }
        self.record.notes.is_placeholder &= host.is_empty();
        host.retain(|_, node| *node != Node::Other);
        let mut pulled = Pulled::default();
        // Go through the files that the host has changed since the base, removals first.
        let removed = self.record.base.keys().rev().filter(|relative| !host.contains_key(*relative));
        let written = host.iter().filter(|(relative, node)| self.record.base.get(*relative) != Some(&node.version()));
        for relative in removed.chain(written.map(|(relative, _)| relative)).cloned().collect::<Vec<_>>() {
            let (on_host, in_copy) = (host.get(&relative), copy.get(&relative));
            if !includes_unjudged && is_unjudged(&relative, on_host) {
                continue;
            }
            let merged = self.merge_config(on_host, in_copy);
            // If the pull would overwrite a change of the box's, save that version beside the host's file first.
            let is_changed =
                |node: &&Node| Some(&node.version()) != self.record.base.get(&relative) && Some(*node) != on_host;
            let overwritten =
                in_copy.filter(|_| merged.as_ref().is_none_or(|(_, has_conflict)| *has_conflict)).filter(is_changed);
            if let Some(overwritten) = overwritten
                .filter(|it| it.content().is_some_and(|it| !it.is_empty()) && !is_unjudged(&relative, on_host))
            {
                let path = tree::join(&self.guarded.path, &relative);
                let beside = |path: &Path| {
                    Ok(quarantine::without_duplicate(path, quarantine::create_beside(path, overwritten)?))
                };
                match beside(&path).or_else(|_: io::Error| beside(&self.guarded.path)) {
                    Ok(kept) => pulled.set_aside.push((path, kept)),
                    // The host has removed the folder too, so there is nowhere to save the box's version. It stays in
                    // the copy, where it counts as a new file.
                    Err(_) if on_host.is_none() => {
                        self.set_base(&relative, None);
                        continue;
                    }
                    Err(cause) => return Err(cause),
                }
            }
            let wanted = merged.map(|(node, _)| node).or(on_host.cloned());
            if in_copy != wanted.as_ref() {
                self.move_folder_aside(&relative, &mut copy, wanted.as_ref());
                self.write_copy(&relative, wanted.as_ref())?;
            }
            match wanted {
                Some(node) => copy.insert(relative.clone(), node),
                None => copy.remove(&relative),
            };
            self.set_base(&relative, on_host);
            pulled.has_host_changed = true;
        }
        if self.is_parked_file() {
            copy.clear();
        }
        // Whatever still differs is the box's change. A config counts only if one of its keys differs.
        pulled.changes = tree::changes(&host, &copy);
        pulled.changes.retain(|change| !is_unjudged(&change.relative, change.old.as_ref()));
        pulled.changes.retain(|change| self.changed_keys(change).is_none_or(|keys| !keys.is_empty()));
        Ok(Pulled { host, ..pulled })
    }

    /// Makes room for the host's file where the copy has a folder of that name. An empty folder is removed, and any
    /// other gets a quarantined name.
    fn move_folder_aside(&self, relative: &Path, copy: &mut Tree, wanted: Option<&Node>) {
        if copy.get(relative) == Some(&Node::Folder) && wanted.is_some() {
            let path = self.slot.copy().join(relative);
            if disk::remove(&path).is_err() {
                let _ = quarantine::rename(&path, &path);
            }
            copy.retain(|below, _| !below.starts_with(relative));
        }
    }

    /// Applies the host's changed keys to the copy of a git config. Returns the result, and whether a key conflicts
    /// with one of the box's changes. Returns `None` if the box has changed nothing, or the file can't be merged by
    /// key.
    fn merge_config(&self, on_host: Option<&Node>, in_copy: Option<&Node>) -> Option<(Node, bool)> {
        let (base, on_host, in_copy) = (self.record.base_text.as_deref()?, on_host?, in_copy?.content()?);
        let base_keys = Config::keys(base).filter(|_| base != in_copy)?;
        let host_changes = changed_keys(&base_keys, &Config::keys(on_host.content()?)?);
        let box_changes = changed_keys(&base_keys, &Config::keys(in_copy)?);
        let conflicts = |(key, values)| host_changes.get(key).is_some_and(|others| others != values);
        let merged = Config::with_keys(in_copy, &host_changes)?;
        Some((on_host.with_content(merged), box_changes.iter().any(conflicts)))
    }

    /// Returns the keys that `change` sets or removes, if this is a git config and both versions can be parsed.
    pub fn changed_keys(&self, change: &Change) -> Option<Keys> {
        (self.guarded.what == Guarded::GitConfig).then(|| config_changes(change)).flatten()
    }

    /// Returns the version of each file that `changes` holds back. A git config's version covers only its held keys,
    /// because the rest of the file changes whenever the host's does.
    pub fn held_versions(&self, changes: &[Change]) -> BTreeMap<PathBuf, Option<String>> {
        let version = |change: &Change| {
            self.changed_keys(change).map(|keys| digest_of(&keys)).or(change.new.as_ref().map(Node::version))
        };
        let files = changes.iter().filter(|change| !change.is_only_a_folder() && change.new != Some(Node::Other));
        files.map(|change| (change.relative.clone(), version(change))).collect()
    }

    /// Writes one of the box's changes to the host. Fails with `Interrupted` if the host has changed that file since it
    /// was read.
    pub fn push(&mut self, change: &Change) -> io::Result<()> {
        let path = tree::join(&self.host(), &change.relative);
        let now = tree::read_node(&path)?;
        let is_placeholder = self.record.notes.is_placeholder && now.as_ref().is_some_and(Node::is_empty_file);
        if now != change.old && now != change.new && !is_placeholder {
            return Err(io::Error::new(io::ErrorKind::Interrupted, "it has just changed"));
        }
        // The box decides only whether the file is executable. An existing file keeps the host's other permissions.
        let new = change.new.clone().map(|mut node| {
            if let Node::File { mode, .. } = &mut node {
                let old_mode =
                    if let Some(Node::File { mode, .. }) = &change.old { *mode } else { *mode & 0o755 | 0o600 };
                *mode = if *mode & 0o100 == 0 { old_mode & !0o111 } else { old_mode | 0o100 | (old_mode & 0o044) >> 2 };
            }
            node
        });
        // A single file is written in place, so that the mounts over it survive. If it has another hard link, such as
        // one in a backup, it is replaced instead, so that the other name keeps its content.
        let is_alone = !self.guarded.is_folder && disk::stat(&path).is_ok_and(|stat| stat.st_nlink == 1);
        match &new {
            Some(node) if is_alone => tree::overwrite(&path, node)?,
            node => tree::write(&path, node.as_ref())?,
        }
        self.set_base(&change.relative, tree::read_node(&path)?.filter(|now| *now == Node::Folder).or(new).as_ref());
        self.record.notes.is_placeholder = false;
        Ok(())
    }

    /// Writes `node` to the copy, or removes that file from the copy if `node` is `None`.
    pub fn write_copy(&self, relative: &Path, node: Option<&Node>) -> io::Result<()> {
        match node {
            Some(node) if !self.guarded.is_folder => {
                // The copy may just have been created, and its folder is not watched, so watch the file itself.
                tree::overwrite(&self.slot.copy(), node).map(|()| self.reader.watch(&self.slot.copy()))
            }
            node => tree::write(&tree::join(&self.slot.copy(), relative), node),
        }
    }

    /// Records `node` as the base of one file. If the copy has something else, that then counts as the box's change.
    pub fn set_base(&mut self, relative: &Path, node: Option<&Node>) {
        match node {
            Some(node) => self.record.base.insert(relative.to_owned(), node.version()),
            None => self.record.base.remove(relative),
        };
        if self.guarded.what == Guarded::GitConfig {
            self.record.base_text = node.and_then(Node::content).map(Vec::from);
        }
    }

    /// Makes an empty file or folder on the host for the copy to be mounted over. The record is saved first, so that
    /// the placeholder can be cleaned up after a crash.
    pub fn add_placeholder(&mut self) -> io::Result<()> {
        self.record.notes.is_placeholder = true;
        self.save(true)?;
        let (folder, name) = disk::open_parent(&self.guarded.path)?;
        match self.guarded.is_folder {
            true => Ok(rustix::fs::mkdirat(folder, name, rustix::fs::Mode::from(0o777))?),
            false => tree::create(&self.guarded.path, &Node::empty_file()),
        }
    }

    /// Removes the placeholder from the host, unless something has been written to it.
    pub fn remove_placeholder(&mut self) {
        let is_empty = disk::stat(&self.guarded.path).is_ok_and(|stat| self.guarded.is_folder || stat.st_size == 0);
        if std::mem::take(&mut self.record.notes.is_placeholder) && is_empty {
            let _ = disk::remove(&self.guarded.path);
        }
    }

    /// Deletes the copy, the placeholder and any parked version of the host's, and clears the record.
    pub fn forget(&mut self) -> io::Result<()> {
        self.remove_placeholder();
        remove(&self.slot.parked());
        remove(&self.slot.copy());
        self.record = SlotRecord::default();
        self.save(false)
    }

    /// Saves the record, and marks or unmarks the slot.
    pub fn save(&mut self, has_held_change: bool) -> io::Result<()> {
        let is_marked = has_held_change || self.record.notes.is_placeholder || self.slot.is_parked();
        if self.record != self.saved || (is_marked && !self.slot.is_marked()) {
            self.slot.save(&self.guarded, &self.record)?;
            self.saved = self.record.clone();
        }
        self.slot.mark(is_marked.then_some(&self.guarded.path))
    }

    /// Returns the full path of the changed file, which is the same on the host and in the box.
    pub fn path_of(&self, change: &Change) -> PathBuf {
        tree::join(&self.guarded.path, &change.relative)
    }
}

/// Returns the keys that `change` sets or removes in a git config. A removed key has no values. Returns `None` if the
/// change removes the file, or if either version can't be parsed.
pub fn config_changes(change: &Change) -> Option<Keys> {
    let old = change.old.as_ref().map_or(Some(&[][..]), Node::content)?;
    Some(changed_keys(&Config::keys(old)?, &Config::keys(change.new.as_ref()?.content()?)?))
}

fn changed_keys(old: &Keys, new: &Keys) -> Keys {
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.clone(), new.get(key).cloned().unwrap_or_default())).collect()
}

/// Returns the digest that identifies the result of `change` in a slot's [`Notes`](crate::records::copies::Notes).
pub fn digest(change: &Change) -> String {
    digest_of(&(&change.relative, change.new.as_ref().map(Node::version)))
}

/// Hashes the `Debug` text of `subject`. These digests are stored, so that text has to stay the same between releases.
pub fn digest_of(subject: &impl std::fmt::Debug) -> String {
    hex::encode(Sha256::digest(format!("{subject:?}")))
}

/// Removes a file or a whole folder, and ignores any failure.
pub fn remove(path: &Path) {
    if disk::is_folder(path) { disk::remove_tree(path) } else { _ = disk::remove(path) }
}
