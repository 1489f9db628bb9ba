//! Checkpoints: saved states of a project, kept in a git repository in the state folder.
//!
//! This module runs outside any box. It keeps the list of checkpoints, and starts a helper in a box for all work that
//! needs git. The helper's code is in `project::checkpoint`, and docs/checkpoints.md describes the store.

mod expiry;
mod helper;
mod progress;
mod review;
mod store;

use std::io::{self, BufRead};
use std::path::PathBuf;

use policy::Span;
pub use project::checkpoint::{ChangeSummary, DiffResult, UndoResult, UnrestoredRef};
use project::checkpoint::{Taken, Task};
use serde::{Deserialize, Serialize};

pub use self::expiry::clean;
pub use self::helper::Helper;
pub use self::review::Review;
pub use self::store::{CheckpointInfo, Store};
use crate::config::Config;
use crate::resolve::HostEnv;
use crate::{launch, state};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this project has no checkpoints; a loop takes them, and so does a run with --checkpoint, but the work of a parallel loop is on a branch (ralph-box log --report). A project is known by its path, so if it was moved or renamed, move it back"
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

/// Takes the checkpoint at the start of the run with the id `run`. That of a loop never expires.
pub fn take_start(config: &Config, host_env: &HostEnv, run: &str, is_loop: bool) -> Result<Checkpoint, Error> {
    take(Helper::new(config, host_env, &Store::of(host_env)), run, RunTrigger::Start, !is_loop, None)
        .map(|(taken, _)| taken)
}

/// Takes a loop's checkpoint after an iteration, and compares it with `since`. It fails if the helper needs longer than
/// `timeout`.
pub fn take_after(
    config: &Config,
    host_env: &HostEnv,
    (run, iteration): (&str, u32),
    since: Option<&Checkpoint>,
    timeout: Option<Span>,
) -> Result<(Checkpoint, Option<ChangeSummary>), Error> {
    // During a run the box may create or remove a `.git`, so this must look for the first checkpoint's store.
    let store = &Store::find(host_env);
    let helper = Helper { timeout, ..Helper::new(config, host_env, store) };
    take(helper, run, RunTrigger::AfterIteration(iteration), true, since.and_then(|it| it.id.parse().ok()))
}

fn take(
    helper: Helper<'_>,
    run: &str,
    when: RunTrigger,
    expires: bool,
    since: Option<u32>,
) -> Result<(Checkpoint, Option<ChangeSummary>), Error> {
    let store = helper.store;
    let _lock = store.lock()?;
    let (id, last) = store.next_id()?;
    let Taken { has_grown, changes } = helper.run(&Task::Take { id, last, since })?;
    store.add(id, helper.host_env, store::Trigger::Run { run: run.into(), when }, expires)?;
    expiry::expire(store)?;
    if has_grown || id.is_multiple_of(expiry::CHECKPOINTS_PER_PACK) {
        // The checkpoint is whole without this.
        match expiry::pack(helper) {
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            outcome => outcome.unwrap_or_else(crate::report::print),
        }
    }
    Ok((Checkpoint { id: id.to_string() }, changes))
}

/// Lists the changes between two checkpoints, and the files that gained something that looks like an access token.
pub fn compare(
    config: &Config,
    host_env: &HostEnv,
    from: &Checkpoint,
    to: &Checkpoint,
) -> Result<(ChangeSummary, Vec<String>), Error> {
    let store = Store::find(host_env);
    let task = Task::Compare { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    Helper::new(config, host_env, &store).run(&task)
}

/// Compares the checkpoint `to`, or else the project, with the checkpoint `from`. It calls `show` with the result and a reader for the patch.
pub fn diff(
    config: &Config,
    host_env: &HostEnv,
    store: &Store,
    (from, to): (&CheckpointInfo, Option<&CheckpointInfo>),
    as_stat: bool,
    show: impl FnOnce(DiffResult, &mut dyn BufRead),
) -> Result<(), Error> {
    // The lock is released before the patch is shown, because a pager may stay open for a long time.
    let lock = store.lock()?;
    let task = match to {
        Some(to) => Task::DiffBetween { from: from.id, to: to.id, as_stat },
        None => Task::Diff { from: from.id, last: store.next_id()?.1, as_stat },
    };
    Helper::new(config, host_env, store).run_with_output(&task, |difference, patch| {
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
    refuse_while_running(host_env, store)?;
    let rules: Vec<_> = target.trusted().into_iter().map(|path| (path, policy::Tier::ReadWrite)).collect();
    let (helper, (id, last)) = (Helper { rules: &rules, ..Helper::new(config, host_env, store) }, store.next_id()?);
    let lost_configs: Vec<String> = helper.run(&Task::Prepare { id, last, target: target.id })?;
    store.add(id, host_env, store::Trigger::BeforeUndo { to: target.id }, true)?;
    on_saved(id);
    let mut restored: UndoResult = helper.run(&Task::Restore { from: id, target: target.id })?;
    restored.lost.extend(lost_configs);
    Ok(restored)
}

/// Refuses to change a project in which a box is at work. A copy has a lock of its own for that.
pub fn refuse_while_running(host_env: &HostEnv, store: &Store) -> Result<(), Error> {
    let projects = [store.project.name(), host_env.project().name()];
    let mut running = host_env.state().live().into_iter().filter(|live| !live.is_in_copy && !store.project.is_copy());
    running.find(|live| projects.contains(&live.project)).map_or(Ok(()), |live| Err(Error::Running(live.run)))
}
