//! `ralph-box loop`: gives the same prompt to a fresh agent in a fresh box, until the work is done or a budget is
//! spent.
//!
//! The agent, the set-up, the check and git each run in a box. This code runs outside them, so that an agent can't
//! change the budget or the counters.
//!
//! [`run`] checks the input and builds a [`LoopRunner`]. `driver` then takes the loop from its set-up to its summary,
//! calling `iteration` for each round, and `steps` runs the individual boxes.

mod budget;
mod checkboxes;
mod driver;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod headless;
mod iteration;
mod lines;
mod marker;
mod output;
mod runner;
mod settings;
mod steps;
mod summary;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use policy::Origin;
use project::guard::Watcher;
use serde_json::json;

use self::budget::LoopState;
use self::headless::HeadlessAgent;
use self::runner::LoopRunner;
use self::settings::LoopSettings;
use self::steps::StepRunner;
use crate::config::looping::Loop;
use crate::config::{Config, Layer};
use crate::report::{self, Level};
use crate::resolve::{self, HostEnv, RunRequest};
use crate::state::LoopLock;
use crate::state::log::LogLocation;
use crate::supervisor::{Role, RunLog};
use crate::{checkpoint, launch, state};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name}: {problem}; write it, or name another with {flag}")]
    InputFile { flag: &'static str, name: String, problem: String },
    #[error("this agent takes its prompt as an argument, so at most 100 KiB with no zero byte; shorten it")]
    PromptUnfitForArgument,
    #[error("--max-cost can't be measured, since {0} does not report a cost; use --max-tokens or --max-iterations")]
    CostNotReported(String),
    #[error(
        "--max-tokens can't be measured, since the box reaches no host that is known to serve a model; list yours under `models` in [network]"
    )]
    NoModelHost,
    #[error("a loop is running in this project already; end it with `ralph-box stop`, or use another worktree")]
    AlreadyRunning,
    #[error("this project has no unfinished loop; leave out --resume, or give the --copy that it ran in")]
    NothingToResume,
    #[error("the unfinished loop ran in {0}; resume it there")]
    WrongFolder(String),
    #[error("cannot run the loop's boxes: {0}; check the limits on processes and open files")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Launch(#[from] launch::Error),
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
}

impl Error {
    pub fn status(&self) -> u8 {
        if let Self::Launch(error) = self { error.status() } else { 125 }
    }
}

/// What the command line asks of a loop. The configuration is read only once, so an agent that edits a configuration
/// file can't affect later iterations.
pub struct LoopOptions {
    pub command: Vec<OsString>,
    /// The configuration for the agent's boxes.
    pub agent_config: Config,
    /// The configuration for the set-up, the check and checkpoints, which get neither the agent's login nor its hosts.
    pub shell_config: Config,
    /// The loop's own flags, such as `--max-time`.
    pub flags: Loop,
    pub resume: bool,
    pub level: Level,
    pub keep_running: bool,
}

/// Runs a loop, and returns its exit status. An error means that it did not start.
pub fn run(options: LoopOptions, host_env: &HostEnv) -> Result<u8, Error> {
    let LoopOptions { command, mut agent_config, mut shell_config, flags, resume, level, keep_running } = options;
    let project = host_env.project();
    let lock = project.lock_loop()?.ok_or(Error::AlreadyRunning)?;
    let mut state = if resume { load_unfinished(&lock, host_env)? } else { LoopState::default() };
    state.folder = Some(host_env.folder.to_string_lossy().into_owned());
    state.flags = flags.over(std::mem::take(&mut state.flags));

    // 1. Complete the two configurations.
    agent_config.layers.push((Origin::FLAG, Layer { looping: state.flags.clone(), ..Layer::default() }));
    // The shell's boxes must get no agent's profile, not even one that `--profile` names. A built-in profile is dropped
    // whole, while a file of the user's loses only its `[agent]` table.
    shell_config.layers.retain_mut(|(origin, layer)| layer.agent.take().is_none() || origin.is_user());
    for config in [&mut agent_config, &mut shell_config] {
        let defaults = Layer { limits: settings::default_limits(), ..Layer::default() };
        config.layers.insert(0, (Origin::BuiltIn("loop"), defaults));
    }
    let (state_folder, agent) = (host_env.state(), HeadlessAgent::new(&agent_config, command.clone()));
    let yolo_forbidden_by = agent_config.yolo_forbidden_by().filter(|_| agent.has_profile);
    let yolo = agent.has_profile && yolo_forbidden_by.is_none();
    let request = RunRequest { command, yolo, with_services: true, ..RunRequest::default() };
    launch::secrets::fetch(&mut agent_config, host_env, &request)?;
    shell_config.fetched.clone_from(&agent_config.fetched);

    // 2. Refuse bad input before any box runs.
    let policy = resolve::resolve(&agent_config, &request, host_env, &state_folder, &Watcher::new())?.policy;
    let settings = LoopSettings::new(&agent_config, host_env, &policy)?;
    let prompt = settings.prompt.read()?;
    agent.check_prompt(&prompt)?;
    if settings.budget.cost.is_some() && !agent.reports_cost {
        return Err(Error::CostNotReported(request.command[0].display().to_string()));
    }
    if settings.budget.tokens.is_some() && !policy.network.reaches_a_model() {
        return Err(Error::NoModelHost);
    }

    // 3. Open the log and take the first checkpoint. A resumed loop keeps those that it has.
    let earlier_log = LogLocation::all_in(&project.logs()).into_iter().find(|place| place.run == state.run);
    let log = earlier_log.unwrap_or_else(|| LogLocation::new(project.logs()));
    let run_log = RunLog::open(&policy, &state_folder, &project, Role::RunWithLog(&log))?;
    sandbox::prepare_limits();
    if !resume {
        state.first_checkpoint = Some(checkpoint::take_start(&shell_config, host_env, &log.run, true)?);
        state.latest_checkpoint.clone_from(&state.first_checkpoint);
        state.initial_checkboxes = settings.read_checkboxes().map_or(0, |checkboxes| checkboxes.total);
    }
    state.run = log.run;
    lock.save(&state)?;

    // 4. Announce the loop, and run it.
    let command: Vec<_> = request.command.iter().map(|word| word.to_string_lossy()).collect();
    let text = format!("loop {}: {settings}", state.run);
    run_log.log.record("loop", json!({"text": text, "command": command, "resumed": resume}));
    report::print(text);
    if let Some(ceiling) = yolo_forbidden_by {
        report::print(format_args!("the agent keeps its permission prompts, because {ceiling} requires them"));
    }
    let secret_rules =
        policy.files.rules().filter(|(_, rule)| rule.origin == Origin::ProjectSecret && host_env.copy.is_none());
    let project_secrets = secret_rules.map(|(path, _)| path.to_owned()).collect();
    let mut steps = StepRunner::new(host_env, run_log, policy.network, level, keep_running)?;
    steps.traffic.refusals = state.refusals;
    Ok(driver::run(LoopRunner {
        host_env,
        agent_config,
        shell_config,
        agent,
        request,
        settings,
        prompt,
        project_secrets,
        steps,
        lock,
        started: Instant::now(),
        time_before_resume: Duration::try_from_secs_f64(state.seconds).unwrap_or_default(),
        state,
        is_checkpointed: !resume,
    }))
}

/// Loads the state for `--resume`. The saved flags may hold relative paths, so the folder must be the same.
fn load_unfinished(lock: &LoopLock, host_env: &HostEnv) -> Result<LoopState, Error> {
    let state: LoopState = lock.load()?;
    if state.first_checkpoint.is_none() || state.is_done {
        return Err(Error::NothingToResume);
    }
    match &state.folder {
        Some(folder) if *folder != host_env.folder.to_string_lossy() => Err(Error::WrongFolder(folder.clone())),
        _ => Ok(state),
    }
}
