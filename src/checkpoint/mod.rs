//! Saves the project in git's own format in the state folder, and brings it back. This half keeps the list and starts
//! boxes; `project::checkpoint` is what runs in them. docs/checkpoints.md describes the store.

mod helper;
mod store;

use std::io::{self, BufRead};
use std::path::PathBuf;

use project::checkpoint::Task;
pub use project::checkpoint::{Changes, Difference, Restored, UnrestoredRef};
use serde::{Deserialize, Serialize};

pub use self::store::{CheckpointInfo, Store};
use crate::config::Config;
use crate::resolve::HostEnv;
use crate::{launch, state};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this project has no checkpoints; a loop takes them, and so does a run with --checkpoint. A project is known by its path, so if it was moved or renamed, move it back"
    )]
    None,
    #[error("the work on a checkpoint was interrupted; to finish it, run the command again")]
    Interrupted,
    #[error("{0}; name one of the checkpoints above")]
    Unchosen(String),
    #[error("a box of this project is running ({0}); wait for it, or end it with: ralph-box stop")]
    Running(String),
    #[error("cannot use {}: {cause}; repair it, or remove the checkpoints with: ralph-box clean --all", path.display())]
    Store { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Newer(state::Error),
    #[error("cannot {step}: {cause}; mend that, and run the command again")]
    Failed { step: &'static str, cause: String },
    #[error(transparent)]
    Launch(#[from] launch::Error),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// What `diff` and `undo` take.
    pub id: String,
}

/// When a checkpoint is taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunTrigger {
    Start,
    AfterIteration(u32),
}

/// `run` is the id of the run's log.
pub fn take(config: &Config, host_env: &HostEnv, run: &str, moment: RunTrigger) -> Result<Checkpoint, Error> {
    let store = if let RunTrigger::Start = moment { Store::of(host_env) } else { Store::find(host_env) };
    let _turn = store.lock()?;
    let (id, last) = store.next()?;
    helper::ask::<()>(config, host_env, &store, &Task::Take { id, last })?;
    store.add(id, host_env, store::Trigger::Run { run: run.into(), moment })?;
    Ok(Checkpoint { id: id.to_string() })
}

pub fn compare(config: &Config, host_env: &HostEnv, from: &Checkpoint, to: &Checkpoint) -> Result<Changes, Error> {
    let store = Store::find(host_env);
    let task = Task::Compare { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    helper::ask(config, host_env, &store, &task)
}

/// The files that gained a line with token-shaped text.
pub fn files_with_tokens(
    config: &Config,
    host_env: &HostEnv,
    from: &Checkpoint,
    to: &Checkpoint,
) -> Result<Vec<String>, Error> {
    let store = Store::find(host_env);
    let task = Task::Tokens { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    helper::ask(config, host_env, &store, &task)
}

/// Hands `show` what has changed since `from`, and the files' patch.
pub fn diff(
    config: &Config,
    host_env: &HostEnv,
    store: &Store,
    (from, as_stat): (&CheckpointInfo, bool),
    show: impl FnOnce(Difference, &mut dyn BufRead),
) -> Result<(), Error> {
    // Held only until the answer is there, since the patch may wait for a pager.
    let turn = store.lock()?;
    let task = Task::Diff { from: from.id, last: store.next()?.1, as_stat };
    helper::run(config, host_env, store, &task, |difference, patch| {
        drop(turn);
        show(difference, patch);
    })
}

/// Saves the present, tells `saved` its id, and only then brings `target` back.
pub fn undo(
    config: &Config,
    host_env: &HostEnv,
    store: &Store,
    target: &CheckpointInfo,
    saved: impl FnOnce(u32),
) -> Result<Restored, Error> {
    let store = &store.as_at(target);
    let _turn = store.lock()?;
    let projects = [store.project.name(), host_env.project().name()];
    if let Some(live) = host_env.state().live().into_iter().find(|live| projects.contains(&live.project)) {
        return Err(Error::Running(live.run));
    }
    let (id, last) = store.next()?;
    helper::ask::<()>(config, host_env, store, &Task::Prepare { id, last, target: target.id })?;
    store.add(id, host_env, store::Trigger::BeforeUndo { to: target.id })?;
    saved(id);
    helper::ask(config, host_env, store, &Task::Restore { from: id, target: target.id })
}
