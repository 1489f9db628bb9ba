//! What a loop saves for `--resume`. It is kept in the state folder, which no box can reach.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use project::checkpoint::copy::loop_branch::LoopBranch;
use project::records::stored::StoredPath;
use serde::{Deserialize, Serialize};

use super::rows::Row;
use crate::checkpoint::Checkpoint;
use crate::config::looping::Loop;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoopState {
    /// The id of the loop's log.
    pub run: String,
    /// The loop's own flags, which a resumed loop keeps unless they are given again.
    #[serde(rename = "options")]
    pub flags: Loop,
    /// The words before the agent's command, from which a resumed loop takes the flags for its boxes.
    pub words: Words,
    pub command: Words,
    /// The folder in which the loop was started.
    pub folder: Option<String>,
    /// How many checkboxes the plan had at the start.
    #[serde(rename = "boxes")]
    pub initial_checkboxes: usize,
    pub iterations: u32,
    pub seconds: f64,
    /// The part of `seconds` that was spent waiting for the model's API.
    pub seconds_waited: f64,
    #[serde(flatten)]
    pub spent: Spending,
    pub refusals: u64,
    #[serde(rename = "first")]
    pub first_checkpoint: Option<Checkpoint>,
    /// That of the only worker, if the loop is not parallel.
    #[serde(flatten)]
    pub progress: Progress,
    pub parallel: Option<ParallelState>,
    pub is_done: bool,
}

impl LoopState {
    pub fn is_unfinished(&self) -> bool {
        (self.first_checkpoint.is_some() || self.parallel.is_some()) && !self.is_done
    }
}

/// Words of a command line, which need not be UTF-8.
#[derive(Default, Serialize, Deserialize)]
pub struct Words(Vec<StoredPath>);

impl Words {
    pub fn of(words: &[OsString]) -> Self {
        Self(words.iter().map(|word| Path::new(word).into()).collect())
    }

    pub fn to_vec(&self) -> Vec<OsString> {
        self.0.iter().map(|word| PathBuf::from(word.clone()).into()).collect()
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spending {
    pub tokens: u64,
    /// In dollars. It is `None` if no cost is known.
    pub cost: Option<f64>,
}

impl Spending {
    pub fn plus(self, other: Self) -> Self {
        let cost = self.cost.into_iter().chain(other.cost).reduce(|sum, cost| sum + cost);
        Self { tokens: self.tokens.saturating_add(other.tokens), cost }
    }
}

/// How far one worker has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// How many iterations in a row have failed.
    pub failures: u32,
    /// How many iterations in a row have changed nothing.
    pub stalls: u32,
    #[serde(rename = "latest")]
    pub latest_checkpoint: Option<Checkpoint>,
    /// The text to append to the next prompt, such as the output of a failed check.
    pub feedback: String,
    /// How the latest check failed, if it did.
    pub check_failure: Option<String>,
    pub is_set_up: bool,
    pub merging: Merging,
}

/// How far a task has come on its way to the branch.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Merging {
    /// The tip of the branch when the copy last got its commits.
    pub base: Option<String>,
    /// Whether the agent has finished, so that the next step is the merge.
    pub is_due: bool,
    /// The commit to which the branch was about to be moved. If the branch has it, the task is merged.
    pub offered: Option<String>,
    /// Whether a merge has come back to the agent. It then need not say again that it has finished.
    pub has_come_back: bool,
    /// How often that has happened, other than for a conflict with new work.
    pub rejections: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ParallelState {
    pub branch: LoopBranch,
    /// By their keys.
    pub tasks: BTreeMap<String, TaskState>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskState {
    /// The name of its private copy.
    pub copy: String,
    pub is_merged: bool,
    pub progress: Progress,
    /// Its totals so far.
    pub row: Row,
}
