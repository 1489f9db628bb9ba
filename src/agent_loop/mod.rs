//! `ralph-box loop`: gives the same prompt to a fresh agent in a fresh box, until the work is done or a budget is
//! spent.
//!
//! The agent, the set-up, the check and git each run in a box. This code runs outside them, so that an agent can't
//! change the budget or the counters.
//!
//! `start` checks the input. The `coordinator` then keeps the budget and the state, and forks each `worker`, which runs
//! the boxes. A parallel loop has a worker for each task under way, and any other loop has one.

mod branch;
mod budget;
mod coordinator;
mod detach;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod headless;
mod lines;
mod marker;
mod messages;
mod output;
mod plan;
mod programs;
pub mod rows;
mod settings;
mod start;
mod state;
mod summary;
mod wait;
mod worker;

use std::path::{Path, PathBuf};

use self::headless::HeadlessAgent;
use self::plan::{Plan, Task};
use self::settings::LoopSettings;
pub use self::start::{LoopOptions, run};
pub use self::state::LoopState;
use crate::config::Config;
use crate::report::Level;
use crate::resolve::{self, HostEnv, RunRequest};
use crate::{checkpoint, copy, launch};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name}: {problem}; write it, or name another with {flag}")]
    InputFile { flag: &'static str, name: String, problem: String },
    #[error("{name}: {problem}")]
    Plan { name: String, problem: plan::Problem },
    #[error("--jobs, --branch and --shard need a plan, whose tasks the workers share; give one with --plan")]
    NeedsPlan,
    #[error("--check-each needs a check; give one with --check")]
    NeedsCheck,
    #[error("the workers of a parallel loop can't all publish one port; leave out --publish and `publish`, or --jobs")]
    PublishesInParallel,
    #[error("the unfinished loop merges onto {0}; leave out --branch")]
    OtherBranch(String),
    #[error("the unfinished loop is not parallel; leave out --jobs, --branch and --shard, or start a new loop")]
    NotParallel,
    #[error("{0}: command not found in the box; check its name, or grant its folder with --ro")]
    NoAgent(String),
    #[error("this agent takes its prompt as an argument, so at most 100 KiB with no zero byte; shorten it")]
    PromptUnfitForArgument,
    #[error("--max-cost can't be measured, since {0} does not report a cost; give a --price, or use --max-tokens")]
    CostNotReported(String),
    #[error(
        "tokens can't be counted, since the box reaches no host that is known to serve a model; list yours under `models` in [network]"
    )]
    NoModelHost,
    #[error(
        "a loop is running in this project already; end it with `ralph-box stop`, or give this one a --copy of its own"
    )]
    AlreadyRunning,
    #[error("this project has no unfinished loop; leave out --resume")]
    NothingToResume,
    #[error("the unfinished loop ran in {0}; resume it there")]
    WrongFolder(String),
    #[error("cannot run the loop's boxes: {0}; check the limits on processes and open files")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] crate::state::Error),
    #[error(transparent)]
    Launch(#[from] launch::Error),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    Copy(#[from] copy::Error),
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::Launch(error) => error.status(),
            Self::NoAgent(_) => 127,
            _ if self.is_interruption() => 130,
            _ => 125,
        }
    }

    fn is_interruption(&self) -> bool {
        use checkpoint::Error::Interrupted;
        matches!(self, Self::Checkpoint(Interrupted) | Self::Copy(copy::Error::Checkpoint(Interrupted)))
    }
}

/// What the coordinator and every worker know about the loop. The configuration is read only once, so an agent that
/// edits a configuration file can't affect later iterations.
struct LoopContext<'a> {
    host_env: &'a HostEnv,
    /// The configuration for the agent's boxes.
    agent_config: Config,
    /// The configuration for the set-up, the check and git, which get neither the agent's login nor its hosts.
    shell_config: Config,
    agent: HeadlessAgent,
    /// The template for each step's request. A step sets its own command and timeout.
    request: RunRequest,
    settings: LoopSettings,
    level: Level,
    /// The prompt as it was last read. It is used again if the file becomes unreadable.
    prompt: Vec<u8>,
    /// The plan as it was when this process started.
    plan: Plan,
    /// If this is set, a parallel loop commits it as the plan, and ticks nothing.
    fixed_plan: Option<Vec<u8>>,
    initial_checkboxes: usize,
    /// No checkpoint holds these files, so the summary warns if any of them was deleted.
    project_secrets: Vec<PathBuf>,
    is_resumed: bool,
}

impl LoopContext<'_> {
    /// The plan's path from the project's root, if it is in the project.
    fn plan_in_project(&self) -> Option<PathBuf> {
        self.settings.plan.as_ref()?.path.strip_prefix(self.host_env.project_root()).ok().map(Path::to_owned)
    }

    /// The text that follows the prompt for a worker that has `task`.
    fn task_prompt(&self, task: &Task) -> String {
        let (plan, marker) = (self.settings.plan.as_ref().map_or("", |plan| &plan.name), self.settings.marker());
        format!(
            "\n\n# Your task\n\nWork only on the task below, which is from {plan}. Other agents have the other tasks, and \
             your work will be merged with theirs, so stay on the current branch. When your task is finished, tick it in \
             the plan, or end your answer with {marker} on a line of its own.\n\n{}\n",
            task.text.trim()
        )
    }
}
