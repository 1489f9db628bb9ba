//! Finds a project's checkpoint store, and keeps the list of its checkpoints. The git objects in the store are read and
//! written only by the helper.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use project::checkpoint::copy::{self, STORE as FOLDER};
use project::git::Repository;
use serde::{Deserialize, Serialize};
use sys::{Signals, disk};

use super::{Error, RunTrigger};
use crate::resolve::HostEnv;
use crate::state::log::LogLocation;
use crate::state::{self, PrivateCopy, Project};

/// The folder in the store that has a JSON file for each checkpoint.
const LIST_FOLDER: &str = "list";

#[derive(Clone)]
pub struct Store {
    pub(super) project: Project,
    pub folder: PathBuf,
    /// The root of the project that the checkpoints belong to.
    pub root: PathBuf,
    pub(super) repository: Option<Repository>,
    /// For a copy's store, the secrets that `--auth` has lent to the copy. No snapshot may hold them.
    pub(super) lent: BTreeSet<PathBuf>,
}

/// One entry in the list of checkpoints. The `version` in its file also covers the layout of the checkpoint's commit.
#[derive(Serialize, Deserialize)]
pub struct CheckpointInfo {
    pub id: u32,
    pub(super) time: String,
    #[serde(flatten)]
    trigger: Trigger,
    /// The folder in which the run started, or null if its path is not UTF-8. `deserialize_with` makes a missing field
    /// an error, which it would not otherwise be for an `Option`.
    #[serde(deserialize_with = "Option::deserialize")]
    pub folder: Option<String>,
    /// The worktree's git directory and the common one, or null if there is no repository or a path is not UTF-8.
    #[serde(deserialize_with = "Option::deserialize")]
    git_dirs: Option<(String, String)>,
    /// This is false for a loop's start, and missing in a checkpoint of the first release.
    #[serde(default)]
    pub(super) expires: bool,
}

/// Why a checkpoint was taken.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Trigger {
    Run {
        run: String,
        #[serde(rename = "moment")]
        when: RunTrigger,
    },
    BeforeUndo {
        #[serde(rename = "before_undo_to")]
        to: u32,
    },
    BeforeApply {
        #[serde(rename = "before_apply_of")]
        copy: String,
        /// The guarded paths that `--trust` let the apply change. An undo may change them back.
        #[serde(default)]
        trusted: BTreeSet<PathBuf>,
    },
}

impl Store {
    /// The store of the project that the current folder belongs to now.
    pub fn of(host_env: &HostEnv) -> Self {
        match &host_env.copy {
            Some(copy) => Self::of_copy(copy),
            None => Self::at(host_env, host_env.project_root(), host_env.repository().ok().flatten()),
        }
    }

    pub fn of_copy(copy: &PrivateCopy) -> Self {
        let root = copy.files();
        // A copy whose record can't be read is refused wherever it is used.
        let lent = copy.record().map(|record| record.lent).unwrap_or_default();
        Self { repository: copy::repository(&root), root, lent, ..Self::alone(copy.state.clone()) }
    }

    /// The store in this state folder, for work that needs no project.
    pub fn alone(project: Project) -> Self {
        let folder = project.folder().join(FOLDER);
        Self { root: folder.clone(), folder, project, repository: None, lent: BTreeSet::new() }
    }

    /// The store of a copy that is about to be made from the current project.
    pub fn for_new_copy(host_env: &HostEnv, copy: &PrivateCopy) -> Self {
        Self { folder: copy.folder().join(FOLDER), ..Self::of(host_env) }
    }

    /// The store that was most recently used from the current folder. This can differ from [`Self::of`], because a box
    /// that creates or damages a `.git` changes which folder counts as the project's root.
    pub fn find(host_env: &HostEnv) -> Self {
        let own = Self::of(host_env);
        if host_env.copy.is_some() {
            return own;
        }
        let others = host_env.folder.ancestors().filter(|above| *above != own.root).filter_map(|above| {
            let store = Self::at(host_env, above.to_owned(), None);
            let last = store.last().filter(|last| last.folder.as_deref() == host_env.folder.to_str())?;
            Some((store.with_recorded_repository(&last), last.time))
        });
        let since = own.last().map(|last| last.time).unwrap_or_default();
        let newer = others.filter(|(_, time)| *time > since).max_by(|one, other| one.1.cmp(&other.1));
        newer.map_or(own, |(store, _)| store)
    }

    fn at(host_env: &HostEnv, root: PathBuf, repository: Option<Repository>) -> Self {
        Self { root: root.clone(), repository, ..Self::alone(host_env.state().project(&root)) }
    }

    /// If the project's repository is too damaged to be found now, falls back on the location that `record` has for it.
    pub(super) fn with_recorded_repository(&self, record: &CheckpointInfo) -> Self {
        let recorded = record.git_dirs.as_ref().map(|(git_dir, common_dir)| Repository {
            root: self.root.clone(),
            git_dir: git_dir.into(),
            common_dir: common_dir.into(),
        });
        let is_reachable = |it: &Repository| it.common_dir.starts_with(&self.root) || disk::is_folder(&it.common_dir);
        Self { repository: self.repository.clone().or(recorded.filter(is_reachable)), ..self.clone() }
    }

    /// Creates the store's folder if needed, and stops other launchers from adding checkpoints until the result is
    /// dropped.
    pub fn lock(&self) -> Result<File, Error> {
        let created = disk::private_folders().create(self.list_folder());
        let folder = created.and_then(|()| File::open(self.list_folder())).map_err(store_error(&self.folder))?;
        let before = Signals::interruptions();
        // Poll for the lock, because a blocking wait would not end when a caught SIGINT or SIGTERM arrives.
        while Signals::interruptions() == before {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(cause)) => return Err(store_error(&self.folder)(cause)),
            }
        }
        Err(Error::Interrupted)
    }

    /// Returns the id for a new checkpoint, and the id of the newest one if there is any.
    pub fn next_id(&self) -> Result<(u32, Option<u32>), Error> {
        let last = self.ids().pop().map(|id| self.read(id)).transpose()?.map(|record| record.id);
        Ok((last.unwrap_or(0).saturating_add(1), last))
    }

    /// Adds a checkpoint to the list, once the helper has saved it.
    pub(super) fn add(&self, id: u32, host_env: &HostEnv, trigger: Trigger, expires: bool) -> Result<(), Error> {
        let text = |path: &Path| path.to_str().map(String::from);
        let record = CheckpointInfo {
            id,
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            trigger,
            folder: text(&host_env.folder),
            git_dirs: self.repository.as_ref().and_then(|it| text(&it.git_dir).zip(text(&it.common_dir))),
            expires,
        };
        Ok(self.project.save(&record_path(id), &record)?)
    }

    /// Adds the checkpoint that an apply has taken.
    pub fn add_before_apply(
        &self,
        id: u32,
        host_env: &HostEnv,
        copy: &str,
        trusted: &BTreeSet<PathBuf>,
    ) -> Result<(), Error> {
        self.add(id, host_env, Trigger::BeforeApply { copy: copy.into(), trusted: trusted.clone() }, true)
    }

    pub(super) fn unlist(&self, id: u32) -> Result<(), Error> {
        disk::remove(&self.project.folder().join(record_path(id))).map_err(store_error(&self.folder))
    }

    /// Lists the checkpoints, oldest first.
    pub fn records(&self) -> Result<Vec<CheckpointInfo>, Error> {
        self.ids().into_iter().map(|id| self.read(id)).collect()
    }

    pub fn named(&self, name: &str) -> Result<CheckpointInfo, Error> {
        let ids = self.ids();
        match name.parse() {
            _ if ids.is_empty() => Err(Error::NoCheckpoints),
            Ok(id) if ids.contains(&id) => self.read(id),
            Ok(id) if id > 0 && Some(&id) < ids.last() => Err(Error::NotFound(format!("checkpoint {id} has expired"))),
            _ => Err(Error::NotFound(format!("no checkpoint is called `{name}`"))),
        }
    }

    /// The checkpoint from the start of the last run, or from before the last apply if that came later.
    pub fn start_of_last_run(&self) -> Result<CheckpointInfo, Error> {
        let records = self.records()?;
        records.first().ok_or(Error::NoCheckpoints)?;
        // The last run is that of the newest log or of the newest checkpoint, whichever is later: a run's log may have
        // been removed, and a resumed loop keeps its old id. A run's id starts with the same 17 digits as a timestamp.
        let digits = |text: &str| text.chars().filter(char::is_ascii_digit).take(17).collect::<String>();
        // The logs are the project's, so they say nothing of a copy's last run.
        let logs = if self.project.is_copy() { Vec::new() } else { LogLocation::all_in(&self.project.logs()) };
        let logged = logs.last().map(|log| (digits(&log.run), log.run.clone()));
        let saved = records.iter().rev().find_map(|record| match &record.trigger {
            Trigger::Run { run, .. } => Some((digits(&record.time), run.clone())),
            Trigger::BeforeUndo { .. } | Trigger::BeforeApply { .. } => None,
        });
        let apply = records.iter().rfind(|record| matches!(record.trigger, Trigger::BeforeApply { .. }));
        if let Some(apply) =
            apply.filter(|it| [&logged, &saved].into_iter().flatten().all(|(time, _)| *time <= digits(&it.time)))
        {
            return self.read(apply.id);
        }
        let last = logged.max(saved).map(|(_, run)| run).unwrap_or_default();
        let is_start = |record: &CheckpointInfo| matches!(&record.trigger, Trigger::Run { run, when: RunTrigger::Start } if *run == last);
        let earlier = records.iter().rfind(|it| matches!(it.trigger, Trigger::Run { when: RunTrigger::Start, .. }));
        let hint = earlier.map(|it| format!(" (the latest run that did starts at checkpoint {})", it.id));
        records.into_iter().find(is_start).ok_or_else(|| {
            Error::NotFound(format!(
                "the last run, {last}, took no checkpoint at its start{}",
                hint.unwrap_or_default()
            ))
        })
    }

    fn last(&self) -> Option<CheckpointInfo> {
        self.read(self.ids().pop()?).ok()
    }

    pub(super) fn ids(&self) -> Vec<u32> {
        self.list_ids().unwrap_or_default()
    }

    pub(super) fn list_ids(&self) -> Result<Vec<u32>, Error> {
        let names = disk::list(&self.list_folder()).map_err(store_error(&self.folder))?;
        let mut ids: Vec<u32> =
            names.iter().filter_map(|(name, _)| name.to_str()?.strip_suffix(".json")?.parse().ok()).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    pub(super) fn read(&self, id: u32) -> Result<CheckpointInfo, Error> {
        Ok(self.project.load(&record_path(id))?)
    }

    fn list_folder(&self) -> PathBuf {
        self.folder.join(LIST_FOLDER)
    }
}

fn record_path(id: u32) -> PathBuf {
    format!("{FOLDER}/{LIST_FOLDER}/{id}.json").into()
}

impl From<state::Error> for Error {
    fn from(error: state::Error) -> Self {
        match error {
            state::Error::Io { path, cause } => Self::Store { path, cause },
            state::Error::Damaged { path, cause } => Self::Store { path, cause: cause.into() },
            state::Error::Newer { .. } => Self::NewerFormat(error),
        }
    }
}

impl CheckpointInfo {
    /// The guarded paths that an undo to this checkpoint may change.
    pub(super) fn trusted(&self) -> Vec<PathBuf> {
        match &self.trigger {
            Trigger::BeforeApply { trusted, .. } => trusted.iter().cloned().collect(),
            Trigger::Run { .. } | Trigger::BeforeUndo { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for CheckpointInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}Z  ", self.time.split('.').next().unwrap_or_default())?;
        match &self.trigger {
            Trigger::Run { run, when: RunTrigger::Start } => write!(out, "the start of run {run}"),
            Trigger::Run { run, when: RunTrigger::AfterIteration(number) } => {
                write!(out, "after iteration {number} of run {run}")
            }
            Trigger::BeforeUndo { to } => write!(out, "before the undo to {to}"),
            Trigger::BeforeApply { copy, .. } => write!(out, "before the copy {copy} was applied"),
        }
    }
}

fn store_error<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Store { path: path.to_owned(), cause: cause.into() }
}
