//! The user's commits: those reachable at launch from HEAD, a branch or a tag, less those that appeared during any run.
//!
//! The launcher itself reads only refs. Objects are read by a child process, which starts at the first question.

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
use reader::{Query, Reader};
use refs::{Refs, present_head};
use serde::de::DeserializeOwned;

use super::{Repository, hash_blob};
use crate::records::{Appeared, CommitRecord, Records};

/// For a question that has no budget from the caller.
const QUESTION_TIME: Duration = Duration::from_secs(2);
/// For finding a run's commits. What is not reached by then is recorded as unread.
const RECORDING_TIME: Duration = Duration::from_secs(10);
const LONGEST_BUDGET: Duration = Duration::from_secs(3600);
const SHORT_ID: usize = 10;

#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub content: &'a [u8],
    pub is_link: bool,
    pub is_executable: bool,
}

#[derive(Debug)]
pub struct NewCommit {
    /// In short hex.
    pub id: String,
    /// The guarded paths that it changes.
    pub paths: Vec<PathBuf>,
}

pub struct History {
    repository: Repository,
    record: Option<CommitRecord>,
    /// `None` if the refs could not be read at launch.
    launch: Option<Refs>,
    /// Where the user's commits start from. Older than `launch` if another run was live or had crashed.
    settled: Refs,
    reader: ReaderState,
}

enum ReaderState {
    NotStarted,
    Running(Reader, Kind),
    Failed,
}

impl History {
    /// To be called before the box starts. On any trouble, the result knows nothing.
    pub fn begin(records: &Records, repository: &Repository) -> Self {
        let (record, launch, settled) =
            match records.open_commit_record(&repository.common_dir, || Refs::read(&repository.common_dir)) {
                Ok((record, start)) => (Some(record), start.launch, start.settled),
                Err(_) => (None, None, Refs::default()),
            };
        let reader = if launch.is_some() { ReaderState::NotStarted } else { ReaderState::Failed };
        Self { repository: repository.clone(), record, launch, settled, reader }
    }

    /// The repository has been renamed, and its record goes with it.
    pub fn follow(&mut self, records: &Records, repository: &Repository) {
        self.record =
            self.record.take().and_then(|record| record.move_to(records, &repository.common_dir, &self.settled).ok());
        self.repository = repository.clone();
        self.reader = if self.launch.is_some() { ReaderState::NotStarted } else { ReaderState::Failed };
    }

    /// Whether a commit of the user's gives `place`, relative to a worktree's root, exactly this content and kind.
    /// `None` if the budget ran out; asking again goes on from there.
    pub fn knows(&mut self, place: &Path, blob: Blob<'_>, budget: Duration) -> Option<bool> {
        let head = present_head(&self.repository);
        let id = self.start(head.as_deref()).and_then(|hash| hash_blob(hash, blob.content));
        let Some((place, id)) = tree_path(place).zip(id) else { return Some(false) };
        let Blob { is_link, is_executable, .. } = blob;
        let request = Query::Knows { place, blob: id.to_string(), is_link, is_executable, head };
        self.ask(&request, budget.min(LONGEST_BUDGET)).unwrap_or(Some(false))
    }

    /// Whether the present HEAD of `worktree` is a commit of the user's and lacks `place`. False when in doubt.
    pub fn head_lacks(&mut self, worktree: &Repository, place: &Path) -> bool {
        let Some((commit, place)) = present_head(worktree).zip(tree_path(place)) else { return false };
        worktree.common_dir == self.repository.common_dir
            && self.start(Some(&commit)).is_some()
            && self.ask(&Query::Lacks { commit, place }, QUESTION_TIME) == Some(true)
    }

    /// The paths that differ between the launch's HEAD and the present one, up to 10,000.
    pub fn changed_since_launch(&mut self) -> Vec<PathBuf> {
        let (before, now) = (self.launch_head(), present_head(&self.repository));
        if before == now {
            return Vec::new();
        }
        // A HEAD with no commit yet has no files.
        let mut heads = now.into_iter().chain(before);
        let Some(commit) = heads.next().filter(|commit| self.start(Some(commit)).is_some()) else { return Vec::new() };
        self.changes(commit, Some(heads.collect()), QUESTION_TIME)
    }

    /// To be called after the box is gone. Records the commits that appeared during this run, and returns those that
    /// change a guarded path, newest first. If they can't be recorded, the next run takes this one for a crash.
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
            let Some(budget) = QUESTION_TIME.checked_sub(started.elapsed()) else { break };
            let mut paths = self.changes(id.clone(), None, budget);
            paths.retain(|path| is_guarded(path));
            if !paths.is_empty() {
                guarded.push(NewCommit { id: id.chars().take(SHORT_ID).collect(), paths });
            }
        }
        guarded
    }

    /// Records all since `settled`, and returns the part since this launch.
    fn record_new_commits(&mut self) -> Option<Appeared> {
        let now = Refs::read(&self.repository.common_dir)?;
        if now == self.settled {
            return Some(Appeared::default());
        }
        // A fresh reader: an earlier one may have been ended along with the box, or stopped by it.
        self.reader = ReaderState::NotStarted;
        let settled = self.settled.clone();
        let new = self.new_between(&settled, &now)?;
        self.record.as_ref()?.settle(new.clone(), &now).ok()?;
        match self.launch.take() {
            Some(launch) if launch != settled => Some(self.new_between(&launch, &now).unwrap_or_default()),
            _ => Some(new),
        }
    }

    fn new_between(&mut self, before: &Refs, now: &Refs) -> Option<Appeared> {
        let mut tips = now.tips()?;
        tips.other.extend(now.logged_since(before, &self.repository.common_dir));
        self.start(tips.local.iter().chain(&tips.other).next().map(String::as_str))?;
        self.ask(&Query::NewBetween { before: before.tips().unwrap_or_default(), now: tips }, RECORDING_TIME)
    }

    fn launch_head(&self) -> Option<String> {
        self.launch.as_ref()?.head(&self.repository)
    }

    fn changes(&mut self, commit: String, bases: Option<Vec<String>>, budget: Duration) -> Vec<PathBuf> {
        let mut paths: Vec<Vec<u8>> = self.ask(&Query::Changes { commit, bases }, budget).unwrap_or_default();
        paths.sort_unstable();
        paths.into_iter().map(|path| OsString::from_vec(path).into()).collect()
    }

    /// Starts the reader if need be, and returns the repository's hash. `sample` tells it if there was no commit yet.
    fn start(&mut self, sample: Option<&str>) -> Option<Kind> {
        if matches!(self.reader, ReaderState::NotStarted) {
            self.reader = self.open(sample).unwrap_or(ReaderState::Failed);
        }
        if let ReaderState::Running(_, hash) = self.reader { Some(hash) } else { None }
    }

    fn open(&self, sample: Option<&str>) -> Option<ReaderState> {
        let mut tips = self.settled.tips().unwrap_or_default();
        let head = self.settled.head(&self.repository);
        tips.local.sort_by_key(|tip| Some(tip) != head.as_ref());
        let is_sha256 =
            tips.local.first().map(String::as_str).or(sample).map(str::len) == Some(Kind::Sha256.len_in_hex());
        let objects = self.repository.common_dir.join("objects").into_os_string().into_vec();
        let appeared = self.record.as_ref()?.appeared().ok()?;
        let mut reader = Reader::start().ok()?;
        reader.ask::<bool>(&Query::Open { objects, is_sha256, tips, appeared }, Duration::ZERO).ok()?;
        Some(ReaderState::Running(reader, if is_sha256 { Kind::Sha256 } else { Kind::Sha1 }))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Query, budget: Duration) -> Option<T> {
        let ReaderState::Running(reader, _) = &mut self.reader else { return None };
        reader.ask(request, budget).inspect_err(|_| self.reader = ReaderState::Failed).ok()
    }
}

/// `place` as git spells it. `None` unless it leads straight down from the root.
fn tree_path(place: &Path) -> Option<Vec<u8>> {
    let name = |part| if let Component::Normal(name) = part { Some(name.as_bytes()) } else { None };
    Some(place.components().map(name).collect::<Option<Vec<_>>>()?.join(&b'/')).filter(|path| !path.is_empty())
}
