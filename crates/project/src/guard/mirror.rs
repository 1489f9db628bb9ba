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
use crate::records::copies::{GuardedPath, Slot, SlotRecord};

/// A place and its slot, which no other launcher changes until this is dropped.
pub struct Mirror {
    pub guarded: GuardedPath,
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
        let (guarded, mut reader, saved) = (reader.guarded.clone(), reader.clone(), record.clone());
        // Outside a run, no policy says which folders are shared.
        match reader.watcher {
            Some(_) => record.notes.shared.clone_from(&reader.shared),
            None => reader.shared.clone_from(&record.notes.shared),
        }
        Ok(Self { guarded, slot: slot.clone(), reader, saved, record, _lock: lock })
    }

    /// For a command other than a run.
    pub fn open_alone(records: &Records, guarded: GuardedPath) -> io::Result<Self> {
        let slot = records.slot(&guarded.path, guarded.is_folder);
        Self::open(&Reader { guarded, shared: Vec::new(), watcher: None }, &slot)
    }

    /// Where the host's own files are.
    pub fn host(&self) -> PathBuf {
        if self.slot.is_parked() { self.slot.parked() } else { self.guarded.path.clone() }
    }

    pub fn read(&self, root: &Path) -> io::Result<Tree> {
        self.reader.read(root)
    }

    /// Whether the box has removed this file, whatever its copy still holds.
    pub fn is_parked_file(&self) -> bool {
        !self.guarded.is_folder && self.slot.is_parked()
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
        let removed = self.record.base.keys().rev().filter(|relative| !host.contains_key(*relative));
        let written = host.iter().filter(|(relative, node)| self.record.base.get(*relative) != Some(&node.version()));
        for relative in removed.chain(written.map(|(relative, _)| relative)).cloned().collect::<Vec<_>>() {
            let (on_host, in_copy) = (host.get(&relative), copy.get(&relative));
            if !includes_unjudged && is_unjudged(&relative, on_host) {
                continue;
            }
            let merged = self.merge_config(on_host, in_copy);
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
                    // Its folder has gone too, so it stays in the copy, as a new file.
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
        pulled.changes = tree::changes(&host, &copy);
        pulled.changes.retain(|change| !is_unjudged(&change.relative, change.old.as_ref()));
        pulled.changes.retain(|change| self.changed_keys(change).is_none_or(|keys| !keys.is_empty()));
        Ok(Pulled { host, ..pulled })
    }

    /// Where the host has a file and the copy a folder of that name, the folder is renamed.
    fn move_folder_aside(&self, relative: &Path, copy: &mut Tree, wanted: Option<&Node>) {
        if copy.get(relative) == Some(&Node::Folder) && wanted.is_some() {
            let path = self.slot.copy().join(relative);
            if disk::remove(&path).is_err() {
                let _ = quarantine::rename(&path, &path);
            }
            copy.retain(|below, _| !below.starts_with(relative));
        }
    }

    /// The copy's config with the host's changes to it, and whether any of them undoes one of the box's.
    fn merge_config(&self, on_host: Option<&Node>, in_copy: Option<&Node>) -> Option<(Node, bool)> {
        let (base, on_host, in_copy) = (self.record.base_text.as_deref()?, on_host?, in_copy?.content()?);
        let base_keys = Config::keys(base).filter(|_| base != in_copy)?;
        let host_changes = changed_keys(&base_keys, &Config::keys(on_host.content()?)?);
        let box_changes = changed_keys(&base_keys, &Config::keys(in_copy)?);
        let conflicts = |(key, values)| host_changes.get(key).is_some_and(|others| others != values);
        let merged = Config::with_keys(in_copy, &host_changes)?;
        Some((on_host.with_content(merged), box_changes.iter().any(conflicts)))
    }

    /// For a git config that can be read on both sides: the keys that `change` sets or removes.
    pub fn changed_keys(&self, change: &Change) -> Option<Keys> {
        (self.guarded.what == Guarded::GitConfig).then(|| config_changes(change)).flatten()
    }

    /// A config's version is that of its held keys, since the rest of it changes with the host's.
    pub fn held_versions(&self, changes: &[Change]) -> BTreeMap<PathBuf, Option<String>> {
        let version = |change: &Change| {
            self.changed_keys(change).map(|keys| digest_of(&keys)).or(change.new.as_ref().map(Node::version))
        };
        let files = changes.iter().filter(|change| !change.is_only_a_folder() && change.new != Some(Node::Other));
        files.map(|change| (change.relative.clone(), version(change))).collect()
    }

    /// Gives the host a change of the box's, unless the host has changed that file since it was read.
    pub fn push(&mut self, change: &Change) -> io::Result<()> {
        let path = tree::join(&self.host(), &change.relative);
        let now = tree::read_node(&path)?;
        let is_placeholder = self.record.notes.is_placeholder && now.as_ref().is_some_and(Node::is_empty_file);
        if now != change.old && now != change.new && !is_placeholder {
            return Err(io::Error::new(io::ErrorKind::Interrupted, "it has just changed"));
        }
        // Of a mode, only whether the file can be run is the box's to say.
        let new = change.new.clone().map(|mut node| {
            if let Node::File { mode, .. } = &mut node {
                let old_mode =
                    if let Some(Node::File { mode, .. }) = &change.old { *mode } else { *mode & 0o755 | 0o600 };
                *mode = if *mode & 0o100 == 0 { old_mode & !0o111 } else { old_mode | 0o100 | (old_mode & 0o044) >> 2 };
            }
            node
        });
        // A backup's other name for the file must not change with it.
        let is_alone = !self.guarded.is_folder && disk::stat(&path).is_ok_and(|stat| stat.st_nlink == 1);
        match &new {
            Some(node) if is_alone => tree::overwrite(&path, node)?,
            node => tree::write(&path, node.as_ref())?,
        }
        self.set_base(&change.relative, tree::read_node(&path)?.filter(|now| *now == Node::Folder).or(new).as_ref());
        self.record.notes.is_placeholder = false;
        Ok(())
    }

    pub fn write_copy(&self, relative: &Path, node: Option<&Node>) -> io::Result<()> {
        match node {
            Some(node) if !self.guarded.is_folder => {
                // It may be new, and a file has no folder of its own to be watched through.
                tree::overwrite(&self.slot.copy(), node).map(|()| self.reader.watch(&self.slot.copy()))
            }
            node => tree::write(&tree::join(&self.slot.copy(), relative), node),
        }
    }

    /// Notes what the host has at `inner`. If the copy has something else, that is then the box's change.
    pub fn set_base(&mut self, relative: &Path, node: Option<&Node>) {
        match node {
            Some(node) => self.record.base.insert(relative.to_owned(), node.version()),
            None => self.record.base.remove(relative),
        };
        if self.guarded.what == Guarded::GitConfig {
            self.record.base_text = node.and_then(Node::content).map(Vec::from);
        }
    }

    /// Makes an empty file or folder on the host, for the copy to be mounted over.
    pub fn add_placeholder(&mut self) -> io::Result<()> {
        self.record.notes.is_placeholder = true;
        self.save(true)?;
        let (folder, name) = disk::open_parent(&self.guarded.path)?;
        match self.guarded.is_folder {
            true => Ok(rustix::fs::mkdirat(folder, name, rustix::fs::Mode::from(0o777))?),
            false => tree::create(&self.guarded.path, &Node::empty_file()),
        }
    }

    pub fn remove_placeholder(&mut self) {
        let is_empty = disk::stat(&self.guarded.path).is_ok_and(|stat| self.guarded.is_folder || stat.st_size == 0);
        if std::mem::take(&mut self.record.notes.is_placeholder) && is_empty {
            let _ = disk::remove(&self.guarded.path);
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
    pub fn save(&mut self, has_held_change: bool) -> io::Result<()> {
        let is_marked = has_held_change || self.record.notes.is_placeholder || self.slot.is_parked();
        if self.record != self.saved || (is_marked && !self.slot.is_marked()) {
            self.slot.save(&self.guarded, &self.record)?;
            self.saved = self.record.clone();
        }
        self.slot.mark(is_marked.then_some(&self.guarded.path))
    }

    /// Where the changed file is to the host and to the box.
    pub fn path_of(&self, change: &Change) -> PathBuf {
        tree::join(&self.guarded.path, &change.relative)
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
    digest_of(&(&change.relative, change.new.as_ref().map(Node::version)))
}

pub fn digest_of(subject: &impl std::fmt::Debug) -> String {
    hex::encode(&Sha256::digest(format!("{subject:?}")))
}

pub fn remove(path: &Path) {
    if disk::is_folder(path) { disk::remove_tree(path) } else { _ = disk::remove(path) }
}
