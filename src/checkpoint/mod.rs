//! Saves the project in git's own format in the state folder, and brings it back.

use crate::config::Config;
use crate::resolve::Machine;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("checkpoints are not built yet")]
    NotBuilt,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Checkpoint {
    /// What `diff` and `undo` take.
    pub id: String,
}

/// When a checkpoint is taken.
#[derive(Clone, Copy)]
pub enum Moment {
    Start,
    AfterIteration(u32),
}

/// What happened between two checkpoints.
#[derive(Default)]
pub struct Changes {
    /// Whether the files, the index and the refs are all the same.
    pub is_none: bool,
    /// The commits that the checked-out branch has gained.
    pub commits: u64,
    /// From the project's root: added or modified, and deleted.
    pub changed: Vec<String>,
    pub deleted: Vec<String>,
    pub rewritten_branches: Vec<String>,
    pub deleted_branches: Vec<String>,
}

/// `run` is the id of the run's log.
pub fn take(_config: &Config, _machine: &Machine, _run: &str, _moment: Moment) -> Result<Checkpoint, Error> {
    Err(Error::NotBuilt)
}

pub fn compare(_config: &Config, _machine: &Machine, _from: &Checkpoint, _to: &Checkpoint) -> Result<Changes, Error> {
    Err(Error::NotBuilt)
}

/// The files that gained a line with token-shaped text.
pub fn files_with_tokens(
    _config: &Config,
    _machine: &Machine,
    _from: &Checkpoint,
    _to: &Checkpoint,
) -> Result<Vec<String>, Error> {
    Err(Error::NotBuilt)
}
