//! `ralph-box loop`.

use std::ffi::OsString;

use clap::Args;

use super::flags::{PolicyFlags, RunFlags};
use super::{Error, follows_dashes};
use crate::agent_loop::{self, LoopOptions};
use crate::config::agent::end_of_options;
use crate::config::looping::Loop;
use crate::report;
use crate::resolve::HostEnv;

/// Gives an agent the same prompt again and again, each time in a fresh box, until it is done or a budget is spent.
#[derive(clap::Parser)]
#[command(
    name = "ralph-box loop",
    override_usage = "ralph-box loop [OPTIONS] [--] AGENT [ARG...]",
    after_help = "Exit status: 0 done, 1 failing or stalled, 2 a budget, 125 ralph-box's errors, 130 interrupted."
)]
pub struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    run: RunFlags,
    /// Accepted but ignored, because a loop always turns off the agent's permission prompts.
    #[arg(long, hide = true)]
    yolo: bool,
    #[command(flatten)]
    loop_flags: Loop,
    /// Continue this project's last loop, with its counters and loop options
    #[arg(long)]
    resume: bool,
    #[arg(trailing_var_arg = true, hide = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments, words: &[OsString]) -> Result<u8, Error> {
    let Arguments { policy, run, loop_flags, resume, command, .. } = arguments;
    if command.is_empty() {
        return Err(Error::Flags("no agent was given; write it like: ralph-box loop -- claude".into()));
    }
    report::LEVEL.get_or_init(|| run.level());
    if let Some(flag) = swallowed_flag(&command).filter(|_| !follows_dashes(&command, words)) {
        report::print(format_args!(
            "--{flag} comes after the agent's name, so the agent gets it and the loop does not; put it before the name, \
             or, if it is the agent's, put -- before the name"
        ));
    }
    let mut host_env = HostEnv::read()?;
    let (agent_config, _copy_lock) = policy.config_for_run(&run, &mut host_env, &command)?;
    let options = LoopOptions {
        agent_config,
        shell_config: policy.config(&host_env, &["/bin/sh".into()])?,
        command,
        flags: loop_flags,
        resume,
        level: run.level(),
        keep_running: run.keep_running,
    };
    Ok(agent_loop::run(options, &host_env)?)
}

/// Finds the first of the agent's arguments that is also one of the loop's flags. The user probably meant it for the
/// loop, and would otherwise not notice that a budget is missing.
fn swallowed_flag(command: &[OsString]) -> Option<&str> {
    let own = Loop::augment_args(clap::Command::new("loop"));
    let is_own = |name: &&str| {
        ["resume", "copy"].contains(name) || own.get_arguments().any(|flag| flag.get_long() == Some(name))
    };
    let arguments = command.iter().take(end_of_options(command)).skip(1);
    arguments.filter_map(|word| word.to_str()?.strip_prefix("--")?.split('=').next()).find(is_own)
}
