//! A project's store as the launcher sees it: a folder with a list of checkpoints.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use project::git::Repository;
use serde::{Deserialize, Serialize};
use sys::{Signals, disk};

use super::{Error, RunTrigger};
use crate::resolve::HostEnv;
use crate::state::log::LogPlace;
use crate::state::{self, Project};

/// In the project's state folder.
const FOLDER: &str = "checkpoints";
const LIST: &str = "list";

#[derive(Clone)]
pub struct Store {
    pub(super) project: Rc<Project>,
    pub folder: PathBuf,
    pub root: PathBuf,
    pub(super) repository: Option<Repository>,
}

/// Its stored version is also that of the commit that it stands for.
#[derive(Serialize, Deserialize)]
pub struct CheckpointInfo {
    pub id: u32,
    time: String,
    #[serde(flatten)]
    occasion: Trigger,
    /// Where the run started. Like the next, it is null unless it is UTF-8.
    #[serde(deserialize_with = "Option::deserialize")]
    folder: Option<String>,
    /// The worktree's git directory, and the repository's.
    #[serde(deserialize_with = "Option::deserialize")]
    git_dirs: Option<(String, String)>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Trigger {
    Run {
        run: String,
        moment: RunTrigger,
    },
    BeforeUndo {
        #[serde(rename = "before_undo_to")]
        to: u32,
    },
}

impl Store {
    /// That of the project which the current folder is in now.
    pub fn of(host_env: &HostEnv) -> Self {
        Self::at(host_env, host_env.project_root(), host_env.repository().ok().flatten())
    }

    /// The one that was last used from here. A box that makes or breaks a `.git` changes what counts as the project.
    pub fn find(host_env: &HostEnv) -> Self {
        let own = Self::of(host_env);
        let others = host_env.folder.ancestors().filter(|above| *above != own.root).filter_map(|above| {
            let store = Self::at(host_env, above.to_owned(), None);
            let last = store.last().filter(|last| last.folder.as_deref() == host_env.folder.to_str())?;
            Some((store.as_at(&last), last.time))
        });
        let since = own.last().map(|last| last.time).unwrap_or_default();
        let newer = others.filter(|(_, time)| *time > since).max_by(|one, other| one.1.cmp(&other.1));
        newer.map_or(own, |(store, _)| store)
    }

    fn at(host_env: &HostEnv, root: PathBuf, repository: Option<Repository>) -> Self {
        let project = Rc::new(host_env.state().project(&root));
        Self { folder: project.logs().with_file_name(FOLDER), project, root, repository }
    }

    /// With the repository where `record` had it, if it can't be recognised any more.
    pub(super) fn as_at(&self, record: &CheckpointInfo) -> Self {
        let recorded = record.git_dirs.as_ref().map(|(git_dir, common_dir)| Repository {
            root: self.root.clone(),
            git_dir: git_dir.into(),
            common_dir: common_dir.into(),
        });
        let is_reachable = |it: &Repository| it.common_dir.starts_with(&self.root) || disk::is_folder(&it.common_dir);
        Self { repository: self.repository.clone().or(recorded.filter(is_reachable)), ..self.clone() }
    }

    /// Makes the folder, and keeps other launchers from adding to it until the result is dropped.
    pub(super) fn lock(&self) -> Result<File, Error> {
        let made = disk::private_folders().create(self.list());
        let folder = made.and_then(|()| File::open(self.list())).map_err(failed(&self.folder))?;
        let before = Signals::interruptions();
        // A caught signal would not end a blocking wait.
        while Signals::interruptions() == before {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(cause)) => return Err(failed(&self.folder)(cause)),
            }
        }
        Err(Error::Interrupted)
    }

    /// The next id, and the last one.
    pub(super) fn next(&self) -> Result<(u32, Option<u32>), Error> {
        let last = self.ids().pop().map(|id| self.read(id)).transpose()?.map(|record| record.id);
        Ok((last.unwrap_or(0).saturating_add(1), last))
    }

    pub(super) fn add(&self, id: u32, host_env: &HostEnv, occasion: Trigger) -> Result<(), Error> {
        let text = |path: &Path| path.to_str().map(String::from);
        let record = CheckpointInfo {
            id,
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            occasion,
            folder: text(&host_env.folder),
            git_dirs: self.repository.as_ref().and_then(|it| text(&it.git_dir).zip(text(&it.common_dir))),
        };
        Ok(self.project.save(&name_of(id), &record)?)
    }

    /// Oldest first.
    pub fn records(&self) -> Result<Vec<CheckpointInfo>, Error> {
        self.ids().into_iter().map(|id| self.read(id)).collect()
    }

    pub fn named(&self, name: &str) -> Result<CheckpointInfo, Error> {
        let ids = self.ids();
        match name.parse() {
            _ if ids.is_empty() => Err(Error::None),
            Ok(id) if ids.contains(&id) => self.read(id),
            _ => Err(Error::Unchosen(format!("no checkpoint is called `{name}`"))),
        }
    }

    pub fn start_of_last_run(&self) -> Result<CheckpointInfo, Error> {
        let records = self.records()?;
        records.first().ok_or(Error::None)?;
        // A run's id starts with its time. One whose log is gone, or that was resumed, counts by its last checkpoint.
        let digits = |text: &str| text.chars().filter(char::is_ascii_digit).take(17).collect::<String>();
        let logged = LogPlace::all_in(&self.project.logs()).pop().map(|log| (digits(&log.run), log.run));
        let saved = records.iter().rev().find_map(|record| match &record.occasion {
            Trigger::Run { run, .. } => Some((digits(&record.time), run.clone())),
            Trigger::BeforeUndo { .. } => None,
        });
        let last = logged.max(saved).map(|(_, run)| run).unwrap_or_default();
        let is_start = |record: &CheckpointInfo| matches!(&record.occasion, Trigger::Run { run, moment: RunTrigger::Start } if *run == last);
        let start = records.into_iter().find(is_start);
        start.ok_or_else(|| Error::Unchosen(format!("the last run, {last}, took no checkpoint at its start")))
    }

    fn last(&self) -> Option<CheckpointInfo> {
        self.read(self.ids().pop()?).ok()
    }

    fn ids(&self) -> Vec<u32> {
        let names = disk::list(&self.list()).unwrap_or_default();
        let mut ids: Vec<u32> =
            names.iter().filter_map(|(name, _)| name.to_str()?.strip_suffix(".json")?.parse().ok()).collect();
        ids.sort_unstable();
        ids
    }

    fn read(&self, id: u32) -> Result<CheckpointInfo, Error> {
        Ok(self.project.load(&name_of(id))?)
    }

    fn list(&self) -> PathBuf {
        self.folder.join(LIST)
    }
}

fn name_of(id: u32) -> PathBuf {
    format!("{FOLDER}/{LIST}/{id}.json").into()
}

impl From<state::Error> for Error {
    fn from(error: state::Error) -> Self {
        match error {
            state::Error::Io { path, cause } => Self::Store { path, cause },
            state::Error::Damaged { path, cause } => Self::Store { path, cause: cause.into() },
            state::Error::Newer { .. } => Self::Newer(error),
        }
    }
}

impl fmt::Display for CheckpointInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}Z  ", self.time.split('.').next().unwrap_or_default())?;
        match &self.occasion {
            Trigger::Run { run, moment: RunTrigger::Start } => write!(out, "the start of run {run}"),
            Trigger::Run { run, moment: RunTrigger::AfterIteration(number) } => {
                write!(out, "after iteration {number} of run {run}")
            }
            Trigger::BeforeUndo { to } => write!(out, "before the undo to {to}"),
        }
    }
}

fn failed<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Store { path: path.to_owned(), cause: cause.into() }
}
