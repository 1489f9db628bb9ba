//! Records, for each repository, the commits that appeared while a box was running.
//!
//! A box may have made those commits, so their content does not count as known. They are found by comparing the refs at
//! the end of a run with the refs that were saved earlier.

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
/// The start of the name of the file that each run keeps locked. One that is left unlocked shows a crash.
const MARKER: &str = "run";
/// The limit on the ids in each list of [`Appeared`].
const MAX_IDS: usize = 20_000;

/// The commits that appeared during runs, and so are not the user's. Ids are in hex.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Appeared {
    /// The committer date of each commit, by id.
    pub commits: BTreeMap<String, i64>,
    /// The objects that could not be read. A box may supply them later, so no commit counts as reachable through them.
    pub unread: BTreeSet<String>,
    /// No commit with this date or an earlier one counts as the user's. This replaces the ids that were dropped to save
    /// room.
    pub horizon: Option<i64>,
}

impl Appeared {
    pub fn add(&mut self, other: Self) {
        self.commits.extend(other.commits);
        self.unread.extend(other.unread);
        self.horizon = self.horizon.max(other.horizon);
    }

    /// Drops the oldest ids beyond the limit, and moves the horizon up to cover them. A commit's date is part of what
    /// its id hashes, so a box can't get a commit counted as the user's by flooding the record.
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

/// One run's handle on a repository's record. If it is dropped without [`Self::close`], the run counts as crashed.
pub struct CommitRecord {
    folder: PathBuf,
    marker: PathBuf,
    _lock: File,
}

/// The refs at the start of a run.
pub struct Start<R> {
    /// The refs at launch, or `None` if they could not be read.
    pub launch: Option<R>,
    /// The latest refs whose commits have all been recorded. They are older than `launch` if another run is still going
    /// or has crashed.
    pub settled: R,
}

impl Records {
    /// Records that a run has begun in the repository at `common_dir`.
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

        // Read the refs while holding the lock. Otherwise a run that ended just after the read would be missing from
        // `others`, and its commits would be taken for the user's.
        let launch = read_refs();
        let settled = match &launch {
            Some(refs) if others.is_empty() => record.save_refs(refs).map(|()| refs.clone())?,
            _ => match stored::load(&record.folder.join(REFS)) {
                Err(Error::Damaged { .. }) => R::default(),
                loaded => loaded?,
            },
        };
        // This run will record every commit since `settled`, so the markers of crashed runs can be removed.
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

    /// Records the `new` commits, and saves `refs` as settled. `new` must include everything that appeared up to
    /// `refs`.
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

    /// Moves the record to the repository's new path, along with the commits recorded under the old one.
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

    /// Ends this run's use of the record. Call it only when all the run's commits have been recorded.
    pub fn close(self) {
        let _ = std::fs::remove_file(&self.marker);
    }

    /// Saves the settled refs without `fsync`, because a launch waits for this. That is safe: a damaged file is read as
    /// no refs, and then no commit counts as the user's.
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
