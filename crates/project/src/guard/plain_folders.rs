//! Remembers the large folders in which a launch found nothing, so that the next launch need not list them.
//!
//! Adding, removing or renaming an entry sets a folder's ctime, and no program can set that back. The sweeps list every
//! folder all the same.
//!
//! To watch a folder, the kernel visits each of its entries. So these folders are watched only once the command runs, and
//! their ctimes then show whether anything was missed.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use policy::Guards;
use serde::{Deserialize, Serialize};

use super::Watcher;

/// A folder with fewer entries is listed about as fast as it is looked up.
const MIN_ENTRIES: usize = 16;
/// The cache is written only if that saves the next launch from reading this many more entries.
const MIN_SAVED_ENTRIES: usize = 2000;
/// One sweep watches no more folders than this, since the box may be waiting for it.
const WATCH_BATCH: usize = 32;

/// A folder's device, inode and ctime, and whether the walk goes on to the folders in it.
type Stamp = (u64, u64, i64, i64, bool);

/// What one launch leaves for the next.
#[derive(Default, Serialize, Deserialize)]
pub struct FolderCache {
    /// A digest of the names that were looked for.
    names: u64,
    folders: HashSet<Stamp>,
}

pub struct PlainFolders {
    previous: HashSet<Stamp>,
    next: FolderCache,
    skipped: Unwatched,
    /// In seconds. A later ctime is not relied on, since a second change could fall within the same tick of the clock.
    settled_before: i64,
    newly_saved_entries: usize,
}

/// The folders that a launch has skipped, and that are still to be watched.
#[derive(Default)]
pub struct Unwatched(Vec<(PathBuf, Stamp)>);

impl Unwatched {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Watches some of the folders, and returns whether one of those has changed since the launch.
    pub(super) fn watch_some(&mut self, watcher: &Watcher) -> bool {
        let some = self.0.split_off(self.0.len().saturating_sub(WATCH_BATCH));
        some.iter().for_each(|(folder, _)| _ = watcher.add(folder));
        Self(some).has_changed()
    }

    pub(super) fn has_changed(self) -> bool {
        self.0.iter().any(|(folder, then)| stamp(folder, then.4) != Some(*then))
    }
}

impl PlainFolders {
    pub fn new(previous: FolderCache, guards: &Guards) -> Self {
        let mut hasher = DefaultHasher::new();
        let guarded = (&guards.names, &guards.folders, &guards.reported_names);
        (env!("CARGO_PKG_VERSION"), guarded, &guards.skip, &guards.secrets).hash(&mut hasher);
        let next = FolderCache { names: hasher.finish(), folders: HashSet::new() };
        let previous = if previous.names == next.names { previous.folders } else { HashSet::new() };
        let settled_before = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs().cast_signed() - 2);
        Self { previous, next, skipped: Unwatched::default(), settled_before, newly_saved_entries: 0 }
    }

    /// Returns whether `folder` is as it was when a launch found nothing in it, and so is skipped.
    pub(super) fn skip(&mut self, folder: &Path, descends: bool) -> bool {
        let stamp = (!self.previous.is_empty()).then(|| stamp(folder, descends)).flatten();
        let Some(stamp) = stamp.filter(|stamp| self.previous.contains(stamp)) else { return false };
        self.next.folders.insert(stamp);
        self.skipped.0.push((folder.to_owned(), stamp));
        true
    }

    /// Notes that nothing was found among the `entries` of `folder`.
    pub(super) fn add(&mut self, folder: &Path, descends: bool, entries: usize) {
        let stamp = (entries >= MIN_ENTRIES).then(|| stamp(folder, descends)).flatten();
        if let Some(stamp) = stamp.filter(|stamp| stamp.2 < self.settled_before && has_true_ctimes(folder)) {
            self.next.folders.insert(stamp);
            self.newly_saved_entries += entries;
        }
    }

    /// Returns the cache for the next launch, if it is worth writing, and the folders that were skipped.
    pub fn finish(self) -> (Option<FolderCache>, Unwatched) {
        ((self.newly_saved_entries >= MIN_SAVED_ENTRIES).then_some(self.next), self.skipped)
    }
}

fn stamp(folder: &Path, descends: bool) -> Option<Stamp> {
    folder.symlink_metadata().ok().map(|it| (it.dev(), it.ino(), it.ctime(), it.ctime_nsec(), descends))
}

/// FAT, FUSE and network file systems may report a time that a program can set, or an old one.
#[cfg(target_os = "linux")]
fn has_true_ctimes(folder: &Path) -> bool {
    let known = [libc::BTRFS_SUPER_MAGIC, libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC, libc::XFS_SUPER_MAGIC];
    rustix::fs::statfs(folder).is_ok_and(|it| known.contains(&it.f_type))
}

#[cfg(target_os = "macos")]
fn has_true_ctimes(folder: &Path) -> bool {
    rustix::fs::statfs(folder).is_ok_and(|it| it.f_fstypename.map(i8::cast_unsigned).starts_with(b"apfs\0"))
}
