//! Checkpoints: saved states of a project, kept in a git repository in the state folder.
//!
//! This module runs outside any box. It keeps the list of checkpoints, and starts a helper in a box for all work that
//! needs git. The helper's code is in `project::checkpoint`, and docs/checkpoints.md describes the store.

mod helper;
mod store;

use std::io::{self, BufRead};
use std::path::PathBuf;

use policy::Span;
use project::checkpoint::Task;
pub use project::checkpoint::{ChangeSummary, DiffResult, UndoResult, UnrestoredRef};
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
    NoCheckpoints,
    #[error("the work on a checkpoint was interrupted; to finish it, run the command again")]
    Interrupted,
    #[error("{0}; name one of the checkpoints above")]
    NotFound(String),
    #[error("a box of this project is running ({0}); wait for it, or end it with: ralph-box stop")]
    Running(String),
    #[error("cannot use {}: {cause}; repair it, or remove the checkpoints with: ralph-box clean --all", path.display())]
    Store { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    NewerFormat(state::Error),
    #[error("cannot {step}: {cause}; fix that, and run the command again")]
    Failed { step: &'static str, cause: String },
    #[error(transparent)]
    Launch(#[from] launch::Error),
}

/// A reference to a checkpoint, as the loop stores it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The number that the user passes to `diff` and `undo`.
    pub id: String,
}

/// The point in a run at which a checkpoint is taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunTrigger {
    Start,
    AfterIteration(u32),
}

/// Takes a checkpoint for the run with the id `run`.
pub fn take(config: &Config, host_env: &HostEnv, run: &str, trigger: RunTrigger) -> Result<Checkpoint, Error> {
    take_within(config, host_env, run, trigger, None)
}

/// Like [`take`], but fails if the helper needs longer than `timeout`.
pub fn take_within(
    config: &Config,
    host_env: &HostEnv,
    run: &str,
    trigger: RunTrigger,
    timeout: Option<Span>,
) -> Result<Checkpoint, Error> {
    // During a run the box may create or remove a `.git`, so a later checkpoint must look for the first one's store.
    let store = if let RunTrigger::Start = trigger { Store::of(host_env) } else { Store::find(host_env) };
    let _lock = store.lock()?;
    let (id, last) = store.next_id()?;
    helper::run::<()>(config, host_env, &store, &Task::Take { id, last }, timeout)?;
    store.add(id, host_env, store::Trigger::Run { run: run.into(), when: trigger })?;
    Ok(Checkpoint { id: id.to_string() })
}

/// Lists the changes between two checkpoints.
pub fn compare(
    config: &Config,
    host_env: &HostEnv,
    from: &Checkpoint,
    to: &Checkpoint,
    timeout: Option<Span>,
) -> Result<ChangeSummary, Error> {
    let store = Store::find(host_env);
    let task = Task::Compare { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    helper::run(config, host_env, &store, &task, timeout)
}

/// Lists the files that gained a line with something that looks like an access token.
pub fn files_with_tokens(
    config: &Config,
    host_env: &HostEnv,
    from: &Checkpoint,
    to: &Checkpoint,
) -> Result<Vec<String>, Error> {
    let store = Store::find(host_env);
    let task = Task::Tokens { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    helper::run(config, host_env, &store, &task, None)
}

/// Compares the project with the checkpoint `from`. It calls `show` with the result and a reader for the patch.
pub fn diff(
    config: &Config,
    host_env: &HostEnv,
    store: &Store,
    from: &CheckpointInfo,
    as_stat: bool,
    show: impl FnOnce(DiffResult, &mut dyn BufRead),
) -> Result<(), Error> {
    // The lock is released before the patch is shown, because a pager may stay open for a long time.
    let lock = store.lock()?;
    let task = Task::Diff { from: from.id, last: store.next_id()?.1, as_stat };
    helper::run_with_output(config, host_env, store, &task, None, |difference, patch| {
        drop(lock);
        show(difference, patch);
    })
}

/// Restores `target`. Before it changes any file, it takes a new checkpoint and calls `on_saved` with its id, so that
/// the user knows how to go back even if the undo is killed.
pub fn undo(
    config: &Config,
    host_env: &HostEnv,
    store: &Store,
    target: &CheckpointInfo,
    on_saved: impl FnOnce(u32),
) -> Result<UndoResult, Error> {
    let store = &store.with_recorded_repository(target);
    let _lock = store.lock()?;
    let projects = [store.project.name(), host_env.project().name()];
    if let Some(live) = host_env.state().live().into_iter().find(|live| projects.contains(&live.project)) {
        return Err(Error::Running(live.run));
    }
    let (id, last) = store.next_id()?;
    helper::run::<()>(config, host_env, store, &Task::Prepare { id, last, target: target.id }, None)?;
    store.add(id, host_env, store::Trigger::BeforeUndo { to: target.id })?;
    on_saved(id);
    helper::run(config, host_env, store, &Task::Restore { from: id, target: target.id }, None)
}
