//! What the coordinator and a worker say to each other.

use std::io;
use std::time::Duration;

use policy::HostPattern;
use proxy::usage::ApiError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sys::Channel;

use super::budget::Stop;
use super::plan::Checkboxes;
use super::rows::Row;
use super::state::{Progress, Spending};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    Copying,
    SetUp,
    /// The agent's turn.
    Turn,
    Check,
    Saving,
    /// Only one worker may merge at a time. It keeps that right until it reports its iteration.
    Merge,
}

impl Activity {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Copying => "making its copy",
            Self::SetUp => "running the set-up",
            Self::Turn => "working",
            Self::Check => "running the check",
            Self::Saving => "saving",
            Self::Merge => "merging",
        }
    }
}

/// From a worker.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Asks for a [`Permit`], to be given no sooner than after this time. All earlier reports are saved by then.
    Ask(Activity, Duration),
    /// What the running box has spent so far.
    Spending(Spending),
    /// A box has ended. `refused` has the messages of its latest network refusals.
    Ended {
        spent: Spending,
        refusals: u64,
        refused: Vec<String>,
    },
    /// The model's API has refused the turn, which therefore is no iteration.
    Refused(ApiError),
    /// A budget can't be measured, so no other task may go on either.
    Unmeasured(Stop),
    Progress(Progress),
    /// How the plan stands, with the title of its first open task.
    Plan(Checkboxes, Option<String>),
    Iteration {
        row: Row,
        progress: Progress,
        is_merged: bool,
    },
    /// The last report. `is_saved` says whether the latest checkpoint is up to date.
    Finished {
        stop: Stop,
        is_saved: bool,
    },
}

/// From the coordinator.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Go(Permit),
    /// Ends the agent's turn, but lets the worker save or merge what it has.
    EndTurn,
    /// Ends the running box, and answers this and every later [`Report::Ask`].
    Stop(Stop),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Permit {
    pub time_left: Duration,
    pub tokens_left: Option<u64>,
    /// The worker's share of the money that is left.
    pub dollars: Option<f64>,
    /// What a token has cost in this loop so far, in dollars.
    pub token_cost: Option<f64>,
    /// The hosts that `ralph-box allow` has added.
    pub allowed: Vec<HostPattern>,
    /// Whether a model has ever answered in this loop.
    pub has_reached_model: bool,
    /// The positions in the plan of the tasks that are finished.
    pub finished: Vec<usize>,
    pub is_branch_made: bool,
}

/// The messages go as JSON, since postcard can't read the flattened fields of the saved state.
pub fn send(channel: &Channel, message: &impl Serialize) -> io::Result<()> {
    channel.send_packed(&serde_json::to_string(message)?)
}

pub fn receive<T: DeserializeOwned>(channel: &Channel) -> io::Result<T> {
    Ok(serde_json::from_str(&channel.receive_packed::<String>()?)?)
}
