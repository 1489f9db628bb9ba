//! The loop: the same prompt to a fresh agent in a fresh box, until the work is done or a budget is spent. Only this
//! keeper of the budget is outside a box.

mod agent;
mod budget;
mod closing;
mod done;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod iteration;
mod keeper;
mod lines;
mod output;
mod settings;
mod steps;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use policy::Origin;
use project::guard::Watcher;
use serde_json::json;

use self::agent::Agent;
use self::budget::Counters;
use self::keeper::LoopRunner;
use self::settings::Settings;
use self::steps::Steps;
use crate::checkpoint::{self, RunTrigger};
use crate::config::looping::Loop;
use crate::config::{Config, Layer};
use crate::report::{self, Level};
use crate::resolve::{self, HostEnv, RunRequest};
use crate::state::log::LogPlace;
use crate::supervisor::{Role, RunLog};
use crate::{launch, state};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name}: {problem}; write it, or name another with {flag}")]
    Text { flag: &'static str, name: String, problem: String },
    #[error("this agent takes its prompt as an argument, so at most 100 KiB with no zero byte; shorten it")]
    NoArgument,
    #[error("--max-cost can't be measured, since {0} does not report a cost; use --max-tokens or --max-iterations")]
    NoCost(String),
    #[error(
        "--max-tokens can't be measured, since the box reaches no host that is known to serve a model; list yours under `models` in [network]"
    )]
    NoTokens,
    #[error("a loop is running in this project already; end it with `ralph-box stop`, or use another worktree")]
    Running,
    #[error("this project has no unfinished loop; leave out --resume")]
    NothingToResume,
    #[error("the unfinished loop ran in {0}; resume it there")]
    Elsewhere(String),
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

/// The layers are read once, so no later change to a file reaches the loop.
pub struct LoopOptions {
    pub command: Vec<OsString>,
    pub config: Config,
    /// The same for a shell: for the set-up, the check and checkpoints.
    pub plain: Config,
    pub options: Loop,
    pub resume: bool,
    pub level: Level,
    pub keep_running: bool,
}

/// Returns the exit status.
pub fn run(order: LoopOptions, host_env: &HostEnv) -> Result<u8, Error> {
    let LoopOptions { command, mut config, mut plain, options, resume, level, keep_running } = order;
    let project = host_env.project();
    let claim = project.claim_loop()?.ok_or(Error::Running)?;
    let mut used: Counters = if resume { claim.load()? } else { Counters::default() };
    if resume && (used.first.is_none() || used.is_done) {
        return Err(Error::NothingToResume);
    }
    if let Some(folder) = used.folder.as_ref().filter(|folder| **folder != host_env.folder.to_string_lossy()) {
        return Err(Error::Elsewhere(folder.clone()));
    }
    used.folder = Some(host_env.folder.to_string_lossy().into_owned());
    used.options = options.over(std::mem::take(&mut used.options));
    config.layers.push((Origin::FLAG, Layer { looping: used.options.clone(), ..Layer::default() }));
    // Also one that `--profile` names. A file of the user's keeps its other keys.
    plain.layers.retain_mut(|(origin, layer)| layer.agent.take().is_none() || origin.is_user());
    for config in [&mut config, &mut plain] {
        config
            .layers
            .insert(0, (Origin::BuiltIn("loop"), Layer { limits: settings::default_limits(), ..Layer::default() }));
    }
    let (state, agent) = (host_env.state(), Agent::new(&config, command.clone()));
    let asks = config.yolo_forbidden_by().filter(|_| agent.has_profile);
    let request =
        RunRequest { command, yolo: agent.has_profile && asks.is_none(), with_services: true, ..RunRequest::default() };
    launch::secrets::fetch(&mut config, host_env, &request)?;
    plain.fetched.clone_from(&config.fetched);
    let policy = resolve::resolve(&config, &request, host_env, &state, &Watcher::new())?.policy;
    let settings = Settings::new(&config, host_env, &policy)?;
    let prompt = settings.prompt.read()?;
    agent.accepts(&prompt)?;
    if settings.budget.cost.is_some() && !agent.reports_cost {
        return Err(Error::NoCost(request.command[0].display().to_string()));
    }
    if settings.budget.tokens.is_some() && !policy.network.reaches_a_model() {
        return Err(Error::NoTokens);
    }

    let earlier = LogPlace::all_in(&project.logs()).into_iter().find(|place| place.run == used.run);
    let log = earlier.unwrap_or_else(|| LogPlace::new(project.logs()));
    let record = RunLog::open(&policy, &state, &project, Role::Named(&log))?;
    sandbox::prepare_limits();
    if !resume {
        used.first = Some(checkpoint::take(&plain, host_env, &log.run, RunTrigger::Start)?);
        used.latest.clone_from(&used.first);
        used.boxes = settings.boxes().map_or(0, |(_, all)| all);
    }
    used.run = log.run;
    claim.save(&used)?;

    let command: Vec<_> = request.command.iter().map(|word| word.to_string_lossy()).collect();
    let text = format!("loop {}: {settings}", used.run);
    record.log.record("loop", json!({"text": text, "command": command, "resumed": resume}));
    report::print(text);
    asks.iter().for_each(|ceiling| report::print(format_args!("the agent keeps its questions, as {ceiling} demands")));
    let hidden = policy.files.rules().filter(|(_, rule)| rule.origin == Origin::ProjectSecret);
    let secrets = hidden.map(|(path, _)| path.to_owned()).collect();
    let mut steps = Steps::new(host_env, record, policy.network, level, keep_running)?;
    steps.traffic.refusals = used.refusals;
    let clock = (Instant::now(), Duration::try_from_secs_f64(used.seconds).unwrap_or_default());
    Ok(LoopRunner {
        host_env,
        config,
        plain,
        agent,
        request,
        settings,
        prompt,
        secrets,
        steps,
        claim,
        used,
        clock,
        is_saved: !resume,
    }
    .run())
}
