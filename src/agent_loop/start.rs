//! Checks a loop's input, opens its log and its state, and starts it.

use std::ffi::OsString;

use nix::sys::signal::Signal::SIGHUP;
use policy::{Origin, Policy};
use project::guard::Watcher;
use sandbox::Kind;
use serde_json::json;

use super::coordinator::{self, Prepared, Schedule};
use super::headless::HeadlessAgent;
use super::plan::Problem;
use super::settings::{self, LoopSettings};
use super::state::{LoopState, Words};
use super::{Error, LoopContext, detach, programs};
use crate::config::looping::Loop;
use crate::config::{Config, Layer};
use crate::report::{self, Level, pluralize};
use crate::resolve::{self, HostEnv, RunRequest};
use crate::state::LoopLock;
use crate::state::log::LogLocation;
use crate::supervisor::{Role, RunLog};
use crate::{checkpoint, launch};

/// What the command line asks of a loop.
pub struct LoopOptions {
    pub command: Vec<OsString>,
    /// The words before the command, which `--resume` reads again.
    pub words: Vec<OsString>,
    pub agent_config: Config,
    /// Like `agent_config`, for a box that runs the shell.
    pub shell_config: Config,
    /// The loop's own flags, such as `--max-time`.
    pub flags: Loop,
    pub resume: bool,
    pub level: Level,
    pub keep_running: bool,
    pub detach: bool,
}

/// Runs a loop, and returns its exit status. An error means that it did not start.
pub fn run(options: LoopOptions, host_env: &HostEnv) -> Result<u8, Error> {
    let (project, is_detached) = (host_env.project(), options.detach);
    if options.keep_running || is_detached {
        sys::ignore(SIGHUP)?;
    }
    let lock = project.lock_loop()?.ok_or(Error::AlreadyRunning)?;
    let mut state = if options.resume { load_unfinished(&lock, host_env)? } else { LoopState::default() };
    state.folder = Some(host_env.folder.to_string_lossy().into_owned());
    state.flags = options.flags.clone().over(std::mem::take(&mut state.flags));
    // A parallel loop stays one, even if the key that made it so has left the configuration.
    state.flags.branch = state.flags.branch.take().or(state.parallel.as_ref().map(|it| it.branch.name.clone()));
    (state.words, state.command) = (Words::of(&options.words), Words::of(&options.command));

    // 1. Refuse bad input before anything is spent.
    let (mut context, policy) = configure(options, &state.flags, host_env)?;
    check(&context, &policy, &state)?;
    // A detached loop stays in its login's cgroup. That keeps the user's systemd running, and so its workers' cgroups.
    if is_detached {
        programs::require_agent(&context)?;
    } else {
        sandbox::prepare_limits();
    }
    let earlier_log = LogLocation::all_in(&project.logs()).into_iter().find(|place| place.run == state.run);
    let log = earlier_log.unwrap_or_else(|| LogLocation::new(project.logs()));
    let is_parallel = context.settings.parallel.is_some();
    let schedule = is_parallel
        .then(|| Schedule::open(&mut context, state.parallel.get_or_insert_default(), &log.run))
        .transpose()?;

    // 2. Open the log and take the first checkpoint. A resumed loop keeps those that it has, and a parallel loop changes
    // no file that one would hold.
    let role = if is_parallel { Role::ParallelLoop(&log) } else { Role::RunWithLog(&log) };
    let run_log = RunLog::open(&policy, &host_env.state(), &project, role)?;
    if !context.is_resumed && !is_parallel {
        state.first_checkpoint = Some(checkpoint::take_start(&context.shell_config, host_env, &log.run, true)?);
        state.progress.latest_checkpoint.clone_from(&state.first_checkpoint);
        state.initial_checkboxes = context.plan.checkboxes().total;
    }
    (state.run, context.initial_checkboxes) = (log.run.clone(), state.initial_checkboxes);
    lock.save(&state)?;

    // 3. Announce the loop, and run it.
    let command: Vec<_> = context.request.command.iter().map(|word| word.to_string_lossy()).collect();
    let text = format!("loop {}: {}", state.run, context.settings);
    run_log.log.record("loop", json!({"text": text, "command": command, "resumed": context.is_resumed}));
    report::print(text);
    warn(&context, schedule.as_ref().zip(state.parallel.as_ref().map(|it| it.branch.name.as_str())))?;
    let prepared = Prepared { context, state, lock, run_log, network: policy.network, schedule };
    match is_detached {
        true => Err(detach::run(&log.run, || coordinator::run(prepared).unwrap_or(125)).into()),
        false => coordinator::run(prepared),
    }
}

/// Loads the state for `--resume`. The saved flags may hold relative paths, so the folder must be the same.
fn load_unfinished(lock: &LoopLock, host_env: &HostEnv) -> Result<LoopState, Error> {
    let state = Some(lock.load::<LoopState>()?).filter(LoopState::is_unfinished).ok_or(Error::NothingToResume)?;
    match &state.folder {
        Some(folder) if *folder != host_env.folder.to_string_lossy() => Err(Error::WrongFolder(folder.clone())),
        _ => Ok(state),
    }
}

/// Completes the two configurations, and reads the prompt and the plan. It also returns the policy of the agent's box.
fn configure<'a>(
    options: LoopOptions,
    flags: &Loop,
    host_env: &'a HostEnv,
) -> Result<(LoopContext<'a>, Policy), Error> {
    let LoopOptions { command, mut agent_config, mut shell_config, resume, level, .. } = options;
    agent_config.layers.push((Origin::FLAG, Layer { looping: flags.clone(), ..Layer::default() }));
    // The shell's boxes must get no agent's profile, not even one that `--profile` names. A built-in profile is dropped
    // whole, while a file of the user's loses only its `[agent]` table.
    shell_config.layers.retain_mut(|(origin, layer)| layer.agent.take().is_none() || origin.is_user());
    for config in [&mut agent_config, &mut shell_config] {
        let defaults = Layer { limits: settings::default_limits(), ..Layer::default() };
        config.layers.insert(0, (Origin::BuiltIn("loop"), defaults));
    }
    let agent = HeadlessAgent::new(&agent_config, command.clone());
    let yolo = agent.has_profile && agent_config.yolo_forbidden_by().is_none();
    let request = RunRequest { command, yolo, with_services: true, ..RunRequest::default() };
    launch::secrets::fetch(&mut agent_config, host_env, &request)?;
    shell_config.fetched.clone_from(&agent_config.fetched);

    let policy = resolve::resolve(&agent_config, &request, host_env, &host_env.state(), &Watcher::new())?.policy;
    let settings = LoopSettings::new(&agent_config, host_env, &policy)?;
    let secret_rules =
        policy.files.rules().filter(|(_, rule)| rule.origin == Origin::ProjectSecret && host_env.copy.is_none());
    let context = LoopContext {
        prompt: settings.prompt.read()?,
        plan: settings.plan.as_ref().map(|file| file.read_plan()).transpose()?.unwrap_or_default(),
        project_secrets: secret_rules.map(|(path, _)| path.to_owned()).collect(),
        fixed_plan: None,
        initial_checkboxes: 0,
        is_resumed: resume,
        host_env,
        agent_config,
        shell_config,
        agent,
        request,
        settings,
        level,
    };
    Ok((context, policy))
}

fn check(context: &LoopContext<'_>, policy: &Policy, state: &LoopState) -> Result<(), Error> {
    let LoopSettings { budget, price, parallel, check, checks_each, .. } = &context.settings;
    let needs_price = budget.cost.is_some() && !context.agent.reports_cost;
    if needs_price && price.is_none() {
        Err(Error::CostNotReported(context.request.command[0].display().to_string()))
    } else if (needs_price || budget.tokens.is_some()) && !policy.network.reaches_a_model() {
        Err(Error::NoModelHost)
    } else if *checks_each && check.is_none() {
        Err(Error::NeedsCheck)
    } else if parallel.is_some() && !policy.network.publish.is_empty() {
        Err(Error::PublishesInParallel)
    } else if parallel.is_some() && state.first_checkpoint.is_some() {
        Err(Error::NotParallel)
    } else {
        context.agent.check_prompt(&context.prompt)
    }
}

/// Says what may keep the loop from working as the user expects. `parallel` has the name of the branch.
fn warn(context: &LoopContext<'_>, parallel: Option<(&Schedule, &str)>) -> Result<(), Error> {
    if let Some(ceiling) = context.agent_config.yolo_forbidden_by().filter(|_| context.agent.has_profile) {
        report::print(format_args!("the agent keeps its permission prompts, because {ceiling} requires them"));
    }
    if let Some(file) = context.settings.plan.as_ref().filter(|_| context.plan.tasks.is_empty()) {
        report::print(format_args!(
            "{}; without one, only {} ends the loop",
            file.unusable(Problem::Empty),
            context.settings.marker()
        ));
    }
    if let Some((schedule, branch)) = parallel {
        let open = pluralize(schedule.unstarted().count() as u64, "open task");
        report::print(format_args!("{open}, at most {} at a time, to be merged onto {branch}", schedule.jobs));
        if schedule.jobs > 1 && sandbox::choose(context.agent_config.isolation().0) != Kind::Full {
            report::print(
                "without full isolation the workers have no private ports, so two that start a server or a service on one \
                 port will collide; if yours do, use --jobs 1",
            );
        }
    }
    programs::warn_of_missing_check(context)
}
