//! `ralph-box COMMAND`: runs one command in a box.

use std::ffi::OsString;
use std::time::Instant;

use clap::Parser;
use policy::{Meter, Origin};
use project::guard::Watcher;
use sandbox::ExitStatus;

use super::flags::{PolicyFlags, RunFlags};
use super::{Error, NOT_FOUND, help};
use crate::config::amounts::TokenCount;
use crate::config::{Config, Layer};
use crate::explain::Explained;
use crate::explain::system_log::{self, Denial};
use crate::launch::{self, HeadStart, Job, Summary};
use crate::report::Level;
use crate::resolve::{self, HostEnv, RunRequest, shell};
use crate::state::log::LogLocation;
use crate::supervisor::Role;
use crate::{agent_loop, checkpoint, copy, report};

/// Runs a command in a box: it can work on the project, reach the listed hosts, and nothing else.
#[derive(Parser)]
#[command(
    name = "ralph-box",
    version,
    override_usage = "ralph-box [OPTIONS] [--] COMMAND [ARG...]\n       ralph-box [OPTIONS] -c 'SHELL TEXT'\n       \
        ralph-box SUBCOMMAND [--help]",
    after_help = include_str!("help.txt")
)]
pub struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Add the agent's own flags for skipping its permission prompts
    #[arg(long)]
    yolo: bool,
    /// Save the project first, for `diff` and `undo`
    #[arg(long)]
    checkpoint: bool,
    /// At the end, list the hidden paths and dropped variables that the command may have wanted
    #[arg(long)]
    trace: bool,
    /// End the box once the proxy has counted this many tokens of a model, such as 200k or 50m
    #[arg(long, value_name = "N")]
    max_tokens: Option<TokenCount>,
    #[command(flatten)]
    run: RunFlags,
    /// Run this text with /bin/sh
    #[arg(short = 'c', value_name = "SHELL TEXT", conflicts_with = "command", allow_hyphen_values = true)]
    shell_text: Option<OsString>,
    #[arg(trailing_var_arg = true, hide = true)]
    pub command: Vec<OsString>,
}

/// `is_after_dashes` says that the user typed `--` before the command, which therefore is no mistyped subcommand.
pub fn run(arguments: Arguments, is_after_dashes: bool) -> Result<ExitStatus, Error> {
    let command = arguments.shell_text.map_or(arguments.command, shell);
    if command.is_empty() {
        return Err(Error::NoCommand);
    }
    report::LEVEL.get_or_init(|| arguments.run.level());
    let request = RunRequest {
        command,
        yolo: arguments.yolo,
        trace: arguments.trace,
        with_services: true,
        ..RunRequest::default()
    };
    let starts_at_once = !arguments.checkpoint && !arguments.policy.asks_for_landlock();
    let head_start = starts_at_once.then(|| HeadStart::begin(&request)).into();
    let mut host_env = HostEnv::read()?;
    let mut config = arguments.policy.load_for_run(&arguments.run, &host_env, &request.command)?;
    let copy_lock =
        config.uses_copy().then(|| copy::enter(&config, &mut host_env, arguments.run.copy_name())).transpose()?;
    launch::registries::add(&mut config, &host_env)?;
    launch::secrets::fetch(&mut config, &host_env, &request)?;
    if let Some(TokenCount(most)) = arguments.max_tokens {
        add_meter(&mut config, &host_env, &request, most)?;
    }
    let (level, keep_running) = (arguments.run.level(), arguments.run.keep_running);
    let log = LogLocation::new(host_env.project().logs());
    if arguments.checkpoint {
        checkpoint::take_start(&config, &host_env, &log.run, false)?;
    }
    let job =
        Job { level, keep_running, role: Role::RunWithLog(&log), head_start, ..Job::new(&config, &host_env, request) };
    let command = &job.request.command;
    let suggest = || if is_after_dashes { None } else { help::suggest(command) };
    let started = Instant::now();
    let summary = launch::run(&job).map_err(|error| match (error.status() == NOT_FOUND).then(suggest).flatten() {
        Some(suggestion) => Error::Mistyped { program: command[0].to_string_lossy().into_owned(), suggestion },
        None => error.into(),
    })?;
    // With services, `ralph-box --services` starts the command inside the box, and has reported its absence there.
    if matches!(summary.ending, ExitStatus::Exited(NOT_FOUND))
        && config.layers.iter().any(|(_, layer)| !layer.services.is_empty())
        && let Some(suggestion) = suggest()
    {
        report::print(format_args!("did you mean `{suggestion}`?"));
    }
    explain_refusals(&job, &summary, started);
    if let Some((private_copy, lock)) = host_env.copy.as_ref().zip(copy_lock) {
        copy::report_after_run(&config, &host_env.project_root(), private_copy, &lock);
    }
    // The process exits next, which frees the memory much faster than dropping each string would.
    std::mem::forget(config);
    let tokens = summary.traffic.usage.tokens.total;
    match arguments.max_tokens {
        Some(TokenCount(most)) if tokens >= most => {
            report::print(format_args!(
                "the budget of {most} tokens is spent ({tokens} were counted); to give it more: --max-tokens"
            ));
            return Ok(ExitStatus::Exited(124));
        }
        Some(TokenCount(most)) => report::notice(format_args!("used {tokens} of {most} tokens")),
        None => {}
    }
    Ok(summary.ending)
}

/// Prints the report of `--trace`. On macOS, a run that has failed also gets the denials from the system log.
fn explain_refusals(job: &Job<'_>, summary: &Summary, started: Instant) {
    let has_failed = matches!(summary.ending, ExitStatus::Exited(1..)) && job.level >= Level::Notice;
    let tag = summary.log_tag.as_ref().filter(|_| has_failed || job.request.trace);
    let denials = tag.map(|tag| system_log::denials(tag, started.elapsed())).unwrap_or_default();
    if denials.is_empty() && !job.request.trace {
        return;
    }
    let looks: Vec<_> = denials.iter().filter_map(Denial::path_access).chain(summary.looks.clone()).collect();
    let paths = |it: Explained<'_>| if job.request.trace { it.trace(&looks) } else { it.path_denials(&denials) };
    // The box may have left the project in a state for which no policy can be made. That error is only printed, so that
    // we still exit with the command's status.
    let explained = Explained::new(job.config, job.host_env, job.request.command.clone());
    let lines = explained.map_or_else(|error| vec![error.to_string()], paths);
    system_log::advice(&denials).iter().chain(&lines).for_each(report::print);
}

/// Gives the box a budget of tokens, and refuses one that could not be enforced.
fn add_meter(config: &mut Config, host_env: &HostEnv, request: &RunRequest, most: u64) -> Result<(), Error> {
    let mut layer = Layer::default();
    layer.network.meter = Some(Meter { most: Some(most) });
    config.layers.push((Origin::FLAG, layer));
    let policy = resolve::resolve(config, request, host_env, &host_env.state(), &Watcher::new())?.policy;
    if policy.network.reaches_a_model() { Ok(()) } else { Err(agent_loop::Error::NoModelHost.into()) }
}
