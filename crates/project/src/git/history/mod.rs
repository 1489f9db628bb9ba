//! Tells the user's commits from those that a box may have made, so that the guards can accept content that the user
//! has committed. A commit is the user's if HEAD, a branch or a tag reached it at launch, and it did not first appear
//! while a box was running.
//!
//! The launcher itself reads only refs. A child process, which starts at the first query, reads the objects.

mod objects;
mod reader;
mod refs;
#[cfg(test)]
mod tests;
mod walk;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use gix_hash::Kind;
pub use reader::{FLAG, serve};
use reader::{Query, ReaderProcess};
use refs::{Refs, current_head};
use serde::de::DeserializeOwned;

use super::{Repository, hash_blob};
use crate::records::{Appeared, CommitRecord, Records};

/// The time allowed for a query when the caller gives no budget.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The time allowed for finding a run's commits. Any that are not reached by then are recorded as unread.
const RECORDING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BUDGET: Duration = Duration::from_secs(3600);
const SHORT_ID_LENGTH: usize = 10;

/// A file or a link, as git would store it.
#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub content: &'a [u8],
    pub is_link: bool,
    pub is_executable: bool,
}

/// A commit that appeared during this run.
#[derive(Debug)]
pub struct NewCommit {
    /// The abbreviated id, in hex.
    pub id: String,
    /// The guarded paths that it changes.
    pub paths: Vec<PathBuf>,
}

pub struct History {
    repository: Repository,
    record: Option<CommitRecord>,
    /// `None` if the refs could not be read at launch.
    launch_refs: Option<Refs>,
    /// The refs from which the user's commits are reached. They are older than `launch_refs` if, at launch, another
    /// run was still going or had crashed.
    baseline: Refs,
    reader: ReaderState,
}

enum ReaderState {
    NotStarted,
    Running(ReaderProcess, Kind),
    Failed,
}

impl History {
    /// Call this before the box starts. After any error, no commit counts as the user's.
    pub fn begin(records: &Records, repository: &Repository) -> Self {
        let (record, launch_refs, baseline) =
            match records.open_commit_record(&repository.common_dir, || Refs::read(&repository.common_dir)) {
                Ok((record, start)) => (Some(record), start.launch, start.settled),
                Err(_) => (None, None, Refs::default()),
            };
        let reader = if launch_refs.is_some() { ReaderState::NotStarted } else { ReaderState::Failed };
        Self { repository: repository.clone(), record, launch_refs, baseline, reader }
    }

    /// Moves the record of commits after the repository has been renamed.
    pub fn follow(&mut self, records: &Records, repository: &Repository) {
        self.record =
            self.record.take().and_then(|record| record.move_to(records, &repository.common_dir, &self.baseline).ok());
        self.repository = repository.clone();
        self.reader = if self.launch_refs.is_some() { ReaderState::NotStarted } else { ReaderState::Failed };
    }

    /// Whether one of the user's commits has exactly this content and mode at `path`, which is relative to a worktree's
    /// root. Returns `None` if the budget runs out. The next call then resumes the search.
    pub fn knows(&mut self, path: &Path, blob: Blob<'_>, budget: Duration) -> Option<bool> {
        let head = current_head(&self.repository);
        let id = self.start(head.as_deref()).and_then(|hash| hash_blob(hash, blob.content));
        let Some((path, id)) = tree_path(path).zip(id) else { return Some(false) };
        let Blob { is_link, is_executable, .. } = blob;
        let query = Query::HasBlob { path, blob: id.to_string(), is_link, is_executable, head };
        self.ask(&query, budget.min(MAX_BUDGET)).unwrap_or(Some(false))
    }

    /// Whether the current HEAD of `worktree` is one of the user's commits and lacks `path`. False when in doubt.
    pub fn head_lacks(&mut self, worktree: &Repository, path: &Path) -> bool {
        let Some((commit, path)) = current_head(worktree).zip(tree_path(path)) else { return false };
        worktree.common_dir == self.repository.common_dir
            && self.start(Some(&commit)).is_some()
            && self.ask(&Query::LacksPath { commit, path }, QUERY_TIMEOUT) == Some(true)
    }

    /// Up to 10,000 paths that differ between the HEAD at launch and the current HEAD.
    pub fn changed_since_launch(&mut self) -> Vec<PathBuf> {
        let (before, now) = (self.launch_head(), current_head(&self.repository));
        if before == now {
            return Vec::new();
        }
        // A HEAD with no commit yet has no files.
        let mut heads = now.into_iter().chain(before);
        let Some(commit) = heads.next().filter(|commit| self.start(Some(commit)).is_some()) else { return Vec::new() };
        self.changes(commit, Some(heads.collect()), QUERY_TIMEOUT)
    }

    /// Call this after the box has ended. It records the commits that appeared during this run, and returns those that
    /// change a guarded path, newest first. If they can't be recorded, the next run treats this one as crashed.
    pub fn finish(mut self, is_guarded: &dyn Fn(&Path) -> bool) -> Vec<NewCommit> {
        let Some(new) = self.record_new_commits() else { return Vec::new() };
        if let Some(record) = self.record.take() {
            record.close();
        }
        let mut commits: Vec<_> = new.commits.into_iter().collect();
        commits.sort_by_key(|&(_, date)| std::cmp::Reverse(date));
        let started = Instant::now();
        let mut guarded = Vec::new();
        for (id, _) in commits {
            let Some(budget) = QUERY_TIMEOUT.checked_sub(started.elapsed()) else { break };
            let mut paths = self.changes(id.clone(), None, budget);
            paths.retain(|path| is_guarded(path));
            if !paths.is_empty() {
                guarded.push(NewCommit { id: id.chars().take(SHORT_ID_LENGTH).collect(), paths });
            }
        }
        guarded
    }

    /// Records every commit that has appeared since `baseline`, and returns those that appeared since this launch.
    fn record_new_commits(&mut self) -> Option<Appeared> {
        let now = Refs::read(&self.repository.common_dir)?;
        if now == self.baseline {
            return Some(Appeared::default());
        }
        // Start a new reader, because the box may have stopped the old one, or it may have been killed with the box.
        self.reader = ReaderState::NotStarted;
        let baseline = self.baseline.clone();
        let new = self.new_between(&baseline, &now)?;
        self.record.as_ref()?.settle(new.clone(), &now).ok()?;
        match self.launch_refs.take() {
            Some(launch_refs) if launch_refs != baseline => {
                Some(self.new_between(&launch_refs, &now).unwrap_or_default())
            }
            _ => Some(new),
        }
    }

    fn new_between(&mut self, before: &Refs, now: &Refs) -> Option<Appeared> {
        let mut tips = now.tips()?;
        tips.other.extend(now.logged_since(before, &self.repository.common_dir));
        self.start(tips.local.iter().chain(&tips.other).next().map(String::as_str))?;
        self.ask(&Query::NewBetween { before: before.tips().unwrap_or_default(), now: tips }, RECORDING_TIMEOUT)
    }

    fn launch_head(&self) -> Option<String> {
        self.launch_refs.as_ref()?.head(&self.repository)
    }

    fn changes(&mut self, commit: String, bases: Option<Vec<String>>, budget: Duration) -> Vec<PathBuf> {
        let mut paths: Vec<Vec<u8>> = self.ask(&Query::Changes { commit, bases }, budget).unwrap_or_default();
        paths.sort_unstable();
        paths.into_iter().map(|path| OsString::from_vec(path).into()).collect()
    }

    /// Starts the reader if it is not running, and returns the repository's hash algorithm. If there was no commit at
    /// launch, the length of `sample_id` shows the algorithm.
    fn start(&mut self, sample_id: Option<&str>) -> Option<Kind> {
        if matches!(self.reader, ReaderState::NotStarted) {
            self.reader = self.spawn_reader(sample_id).unwrap_or(ReaderState::Failed);
        }
        if let ReaderState::Running(_, hash) = self.reader { Some(hash) } else { None }
    }

    fn spawn_reader(&self, sample_id: Option<&str>) -> Option<ReaderState> {
        let mut tips = self.baseline.tips().unwrap_or_default();
        let head = self.baseline.head(&self.repository);
        tips.local.sort_by_key(|tip| Some(tip) != head.as_ref());
        let is_sha256 =
            tips.local.first().map(String::as_str).or(sample_id).map(str::len) == Some(Kind::Sha256.len_in_hex());
        let objects = self.repository.common_dir.join("objects").into_os_string().into_vec();
        let appeared = self.record.as_ref()?.appeared().ok()?;
        let mut reader = ReaderProcess::start().ok()?;
        reader.ask::<bool>(&Query::Open { objects, is_sha256, tips, appeared }, Duration::ZERO).ok()?;
        Some(ReaderState::Running(reader, if is_sha256 { Kind::Sha256 } else { Kind::Sha1 }))
    }

    fn ask<T: DeserializeOwned>(&mut self, query: &Query, budget: Duration) -> Option<T> {
        let ReaderState::Running(reader, _) = &mut self.reader else { return None };
        reader.ask(query, budget).inspect_err(|_| self.reader = ReaderState::Failed).ok()
    }
}

/// Converts `path` to the form that git's trees use. Returns `None` unless it leads straight down from the root.
fn tree_path(path: &Path) -> Option<Vec<u8>> {
    let name = |part| if let Component::Normal(name) = part { Some(name.as_bytes()) } else { None };
    Some(path.components().map(name).collect::<Option<Vec<_>>>()?.join(&b'/')).filter(|path| !path.is_empty())
}
