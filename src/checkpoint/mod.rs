//! Saves the project in git's own format in the state folder, and brings it back. This half keeps the list and starts
//! boxes; `inside` is what runs in them. docs/checkpoints.md describes the store.

mod errand;
mod inside;
mod store;

use std::io::{self, BufRead};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::errand::FLAG;
use self::errand::Task;
pub use self::inside::serve;
pub use self::store::{Record, Store};
use crate::config::Config;
use crate::resolve::Machine;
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
pub enum Moment {
    Start,
    AfterIteration(u32),
}

/// What happened between two checkpoints.
#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    /// Whether the files, the index and the refs are all the same.
    pub is_none: bool,
    /// The commits that the checked-out branch has gained.
    pub commits: u64,
    /// From the project's root: added, modified or no longer to be seen, and deleted.
    pub changed: Vec<String>,
    pub deleted: Vec<String>,
    pub rewritten_branches: Vec<String>,
    pub deleted_branches: Vec<String>,
}

/// What has happened since a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Difference {
    pub changes: Changes,
    /// What was checked out then, and what is now, if they differ.
    pub switch: Option<(String, String)>,
    pub is_index_changed: bool,
    /// New files and folders that only newer ignore rules cover.
    pub newly_ignored: Vec<String>,
    /// What the checkpoint holds, but is hidden or unreadable now.
    pub unseen: Vec<String>,
    /// The refs whose present history can't be read.
    pub unsaved: Vec<String>,
    pub strays: Vec<Stray>,
}

/// A ref or a stash that is not as the checkpoint has it, and that an undo leaves so.
#[derive(Serialize, Deserialize)]
pub struct Stray {
    pub name: String,
    /// What it named then.
    pub object: String,
    pub is_gone: bool,
    /// Whether the repository lacks that object.
    pub is_only_in_store: bool,
}

/// What an undo has done.
#[derive(Default, Serialize, Deserialize)]
pub struct Restored {
    pub written: u64,
    pub removed: u64,
    /// A folder that went whole stands for its files.
    pub removed_paths: Vec<String>,
    pub refs: Vec<String>,
    pub strays: Vec<Stray>,
    /// The refs that were to come back, but stay because one of their two states is not saved.
    pub unmoved: Vec<Stray>,
    /// The linked worktrees and new repositories in the project, which were left alone.
    pub nested: Vec<String>,
    /// What the checkpoint holds, but is hidden now.
    pub unseen: Vec<String>,
    /// From the project's root, what differs but is guarded or read-only, and what is hidden.
    pub fixed: Vec<String>,
    pub hidden: Vec<String>,
    /// What could not be restored, each with the cause.
    pub failures: Vec<String>,
}

/// `run` is the id of the run's log.
pub fn take(config: &Config, machine: &Machine, run: &str, moment: Moment) -> Result<Checkpoint, Error> {
    let store = if let Moment::Start = moment { Store::of(machine) } else { Store::find(machine) };
    let _turn = store.lock()?;
    let (id, last) = store.next()?;
    errand::ask::<()>(config, machine, &store, &Task::Take { id, last })?;
    store.add(id, machine, store::Occasion::Run { run: run.into(), moment })?;
    Ok(Checkpoint { id: id.to_string() })
}

pub fn compare(config: &Config, machine: &Machine, from: &Checkpoint, to: &Checkpoint) -> Result<Changes, Error> {
    let store = Store::find(machine);
    let task = Task::Compare { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    errand::ask(config, machine, &store, &task)
}

/// The files that gained a line with token-shaped text.
pub fn files_with_tokens(
    config: &Config,
    machine: &Machine,
    from: &Checkpoint,
    to: &Checkpoint,
) -> Result<Vec<String>, Error> {
    let store = Store::find(machine);
    let task = Task::Tokens { from: store.named(&from.id)?.id, to: store.named(&to.id)?.id };
    errand::ask(config, machine, &store, &task)
}

/// Hands `show` what has changed since `from`, and the files' patch.
pub fn diff(
    config: &Config,
    machine: &Machine,
    store: &Store,
    (from, as_stat): (&Record, bool),
    show: impl FnOnce(Difference, &mut dyn BufRead),
) -> Result<(), Error> {
    // Held only until the answer is there, since the patch may wait for a pager.
    let turn = store.lock()?;
    let task = Task::Diff { from: from.id, last: store.next()?.1, as_stat };
    errand::run(config, machine, store, &task, |difference, patch| {
        drop(turn);
        show(difference, patch);
    })
}

/// Saves the present, tells `saved` its id, and only then brings `target` back.
pub fn undo(
    config: &Config,
    machine: &Machine,
    store: &Store,
    target: &Record,
    saved: impl FnOnce(u32),
) -> Result<Restored, Error> {
    let store = &store.as_at(target);
    let _turn = store.lock()?;
    let projects = [store.project.name(), machine.project().name()];
    if let Some(live) = machine.state().live().into_iter().find(|live| projects.contains(&live.project)) {
        return Err(Error::Running(live.run));
    }
    let (id, last) = store.next()?;
    errand::ask::<()>(config, machine, store, &Task::Prepare { id, last, target: target.id })?;
    store.add(id, machine, store::Occasion::BeforeUndo { to: target.id })?;
    saved(id);
    errand::ask(config, machine, store, &Task::Restore { from: id, target: target.id })
}
