//! For each repository, which commits appeared while a box ran, and the refs from which that is worked out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Error, Records, failed, open_folder, stored};

const REFS: &str = "refs.json";
const COMMITS: &str = "commits.json";
const MARKER: &str = "run";
/// The most ids that each list of [`Appeared`] keeps.
const MAX_IDS: usize = 20_000;

/// The commits that are not the user's. Ids are in hex.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Appeared {
    /// Each with its committer date.
    pub commits: BTreeMap<String, i64>,
    /// Objects that could not be read. A box may supply them later, so nothing counts as reachable through them.
    pub unread: BTreeSet<String>,
    /// No commit dated up to this is the user's. It stands in for the entries that were dropped to save room.
    pub horizon: Option<i64>,
}

impl Appeared {
    pub fn add(&mut self, other: Self) {
        self.commits.extend(other.commits);
        self.unread.extend(other.unread);
        self.horizon = self.horizon.max(other.horizon);
    }

    /// A commit's id fixes its date, so the horizon covers every dropped commit: flooding the record clears nothing.
    fn shrink(&mut self) {
        if self.unread.len() > MAX_IDS {
            self.unread.clear();
            self.horizon = Some(i64::MAX);
        }
        let mut dates: Vec<i64> = self.commits.values().copied().collect();
        dates.sort_unstable();
        self.horizon = self.horizon.max(dates.into_iter().rev().nth(MAX_IDS));
        self.commits.retain(|_, date| Some(*date) > self.horizon);
    }
}

/// One run's hold on a repository's record. Dropped without [`Self::close`], it counts as a crash.
pub struct CommitRecord {
    folder: PathBuf,
    marker: PathBuf,
    _lock: File,
}

/// The refs at the start of a run.
pub struct Start<R> {
    /// `None` if they could not be read.
    pub launch: Option<R>,
    /// The last refs whose commits are all accounted for. Older than `launch` if another run is live or has crashed.
    pub settled: R,
}

impl Records {
    /// Marks a run as begun in the repository at `common_dir`.
    pub fn open_commit_record<R: Clone + Default + Serialize + DeserializeOwned>(
        &self,
        common_dir: &Path,
        read_refs: impl FnOnce() -> Option<R>,
    ) -> Result<(CommitRecord, Start<R>), Error> {
        let folder = self.commit_folder(common_dir);
        let _lock = lock(&folder)?;
        let names = disk::list(&folder).map_err(failed(&folder))?.into_iter().map(|(name, _)| name);
        let others: Vec<_> = names.filter(|name| name.as_encoded_bytes().starts_with(MARKER.as_bytes())).collect();
        let marker = folder.join(format!("{MARKER}{}", disk::unique_suffix()));
        let file = disk::open_file(&marker, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).map_err(failed(&marker))?;
        file.lock().map_err(failed(&marker))?;
        let record = CommitRecord { folder, marker, _lock: file };

        // Under the lock, or a run that ended just after this read would not be among `others`.
        let launch = read_refs();
        let settled = match &launch {
            Some(refs) if others.is_empty() => record.save_refs(refs).map(|()| refs.clone())?,
            _ => match stored::load(&record.folder.join(REFS)) {
                Err(Error::Damaged { .. }) => R::default(),
                loaded => loaded?,
            },
        };
        // This run will account for all since `settled`, so its marker replaces those of crashed runs.
        for other in others.iter().map(|name| record.folder.join(name)) {
            if File::open(&other).is_ok_and(|file| file.try_lock_shared().is_ok()) {
                let _ = std::fs::remove_file(other);
            }
        }
        Ok((record, Start { launch, settled }))
    }

    fn commit_folder(&self, common_dir: &Path) -> PathBuf {
        self.root.join("commits").join(super::name_of(common_dir))
    }
}

impl CommitRecord {
    pub fn appeared(&self) -> Result<Appeared, Error> {
        stored::load(&self.folder.join(COMMITS))
    }

    /// Adds `new`, which must be all that appeared up to `refs`.
    pub fn settle(&self, new: Appeared, refs: &impl Serialize) -> Result<(), Error> {
        let _lock = lock(&self.folder)?;
        if new != Appeared::default() {
            let mut appeared = self.appeared()?;
            appeared.add(new);
            appeared.shrink();
            stored::save(&self.folder.join(COMMITS), &appeared)?;
        }
        self.save_refs(refs)
    }

    /// The same record, for the repository's new path. It takes over what has appeared under the old one.
    pub fn move_to<R>(self, records: &Records, common_dir: &Path, settled: &R) -> Result<Self, Error>
    where
        R: Clone + Default + Serialize + DeserializeOwned,
    {
        if records.commit_folder(common_dir) == self.folder {
            return Ok(self);
        }
        let (moved, _) = records.open_commit_record(common_dir, || None::<R>)?;
        moved.settle(self.appeared()?, settled)?;
        self.close();
        Ok(moved)
    }

    /// Says that every commit of this run is recorded.
    pub fn close(self) {
        let _ = std::fs::remove_file(&self.marker);
    }

    /// Not synced, since a launch waits for it. A torn file reads as no refs, which makes no commit the user's.
    fn save_refs(&self, refs: &impl Serialize) -> Result<(), Error> {
        let path = self.folder.join(REFS);
        let bytes = stored::encode(refs).map_err(failed(&path))?;
        if std::fs::read(&path).is_ok_and(|kept| kept == bytes) {
            return Ok(());
        }
        let draft = path.with_extension("new");
        std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, &path)).map_err(failed(&path))
    }
}

fn lock(folder: &Path) -> Result<File, Error> {
    let file = open_folder(folder)?;
    file.lock().map_err(failed(folder))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_record_still_covers_the_commits_that_it_drops() {
        let commits = (0..MAX_IDS as i64 + 5).map(|date| (format!("{date:040x}"), date)).collect();
        let mut appeared = Appeared { commits, ..Appeared::default() };
        appeared.shrink();
        assert_eq!((appeared.commits.len(), appeared.horizon), (MAX_IDS, Some(4)));

        appeared.unread = (0..=MAX_IDS).map(|number| format!("{number:040x}")).collect();
        appeared.shrink();
        assert_eq!((appeared.commits.len(), appeared.unread.len(), appeared.horizon), (0, 0, Some(i64::MAX)));
    }
}
