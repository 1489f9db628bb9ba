//! `ralph-box loop`.

use std::ffi::OsString;

use clap::Args;

use super::flags::{PolicyFlags, RunFlags};
use super::{Error, follows_dashes, parse};
use crate::agent_loop::{self, LoopOptions, LoopState};
use crate::config::agent::end_of_options;
use crate::config::looping::Loop;
use crate::resolve::HostEnv;
use crate::{copy, launch, report};

/// Gives an agent the same prompt again and again, each time in a fresh box, until it is done or a budget is spent.
#[derive(clap::Parser)]
#[command(
    name = "ralph-box loop",
    override_usage = "ralph-box loop [OPTIONS] [--] AGENT [ARG...]\n       ralph-box loop --resume [OPTIONS]",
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
    /// Continue this project's last loop, with its command, its options and its counters
    #[arg(long)]
    resume: bool,
    /// Print the loop's id once it has started, and leave it running in the background
    #[arg(long)]
    detach: bool,
    #[arg(trailing_var_arg = true, hide = true)]
    command: Vec<OsString>,
}

pub fn run(mut arguments: Arguments, words: &[OsString]) -> Result<u8, Error> {
    report::LEVEL.get_or_init(|| arguments.run.level());
    let has_dashes = follows_dashes(&arguments.command, words);
    if let Some(flag) = swallowed_flag(&arguments.command).filter(|_| !has_dashes) {
        report::print(format_args!(
            "--{flag} comes after the agent's name, so the agent gets it and the loop does not; put it before the name, \
             or, if it is the agent's, put -- before the name"
        ));
    }
    let mut host_env = HostEnv::read()?;
    let mut words = words[..words.len() - arguments.command.len() - usize::from(has_dashes)].to_vec();
    let mut is_parallel = arguments.loop_flags.is_parallel();
    if arguments.resume {
        let (copy, saved) = find_unfinished(&arguments, &host_env)?;
        words = arguments.restore(copy, &saved, words)?;
        is_parallel |= saved.parallel.is_some();
    }
    let Arguments { policy, run, loop_flags, resume, detach, command, .. } = arguments;
    if command.is_empty() {
        return Err(Error::Flags("no agent was given; write it like: ralph-box loop -- claude".into()));
    }

    let mut agent_config = policy.load_for_run(&run, &host_env, &command)?;
    is_parallel |= agent_config.is_parallel_loop();
    if is_parallel && (run.no_copy || run.copy_name() != copy::DEFAULT_NAME) {
        return Err(Error::Flags(
            "a parallel loop makes a copy for each task, so leave out --copy and --no-copy".into(),
        ));
    }
    let enters_copy = agent_config.uses_copy() && !is_parallel;
    let _copy_lock = enters_copy.then(|| copy::enter(&agent_config, &mut host_env, run.copy_name())).transpose()?;
    launch::registries::add(&mut agent_config, &host_env)?;
    let options = LoopOptions {
        agent_config,
        shell_config: policy.config(&host_env, &["/bin/sh".into()])?,
        command,
        words,
        flags: loop_flags,
        resume,
        level: run.level(),
        keep_running: run.keep_running,
        detach,
    };
    Ok(agent_loop::run(options, &host_env)?)
}

/// Finds the loop to resume, and the name of its copy. That is the latest unfinished one, unless the command line says
/// where it is. A command line with an agent prefers the place in which it would start a new loop.
fn find_unfinished(arguments: &Arguments, host_env: &HostEnv) -> Result<(Option<String>, LoopState), Error> {
    let Arguments { policy, run, command, .. } = arguments;
    let (project, mut found) = (host_env.project(), Vec::new());
    for (name, place) in project.copies().into_iter().map(|copy| (Some(copy.name), copy.state)).chain([(None, project)])
    {
        let Some((state, time)) = place.peek_loop::<LoopState>()?.filter(|(state, _)| state.is_unfinished()) else {
            continue;
        };
        let is_asked_for =
            if state.parallel.is_some() { run.copy_name() == copy::DEFAULT_NAME } else { name == run.copy };
        if is_asked_for || (run.copy.is_none() && !run.no_copy) {
            found.push((name, state, time));
        }
    }
    let usual = policy.load_for_run(run, host_env, command)?.uses_copy().then(|| run.copy_name().to_owned());
    let best = found.into_iter().max_by_key(|(name, _, time)| (!command.is_empty() && *name == usual, *time));
    Ok(best.map(|(name, state, _)| (name, state)).ok_or(agent_loop::Error::NothingToResume)?)
}

impl Arguments {
    /// Fills in what a resumed loop is not given again. It takes and returns the words before the command.
    fn restore(
        &mut self,
        copy: Option<String>,
        saved: &LoopState,
        words: Vec<OsString>,
    ) -> Result<Vec<OsString>, Error> {
        // Both a command and flags for the boxes make a whole command line, so that a flag can be left out.
        let is_whole = !self.command.is_empty() && self.policy != PolicyFlags::default();
        let (saved_words, saved_command) = (saved.words.to_vec(), saved.command.to_vec());
        if self.command.is_empty() || saved_command.get(..1) == Some(&self.command) {
            self.command = saved_command;
        }
        if is_whole && !saved_words.is_empty() && parse::<Self>(&saved_words)?.policy != self.policy {
            report::print(
                "the boxes get only the flags that you give now; to keep the earlier ones, leave out the command",
            );
        }
        let words = if is_whole || saved_words.is_empty() { words } else { [&saved_words, &words[1..]].concat() };
        let all: Self = parse(&words)?;
        self.run.no_copy = copy.is_none() && saved.parallel.is_none() && all.run.no_copy;
        (self.policy, self.run.copy) = (all.policy, copy);
        Ok(words)
    }
}

/// Finds the first of the agent's arguments that is also one of the loop's flags. The user probably meant it for the
/// loop, and would otherwise not notice that a budget is missing.
fn swallowed_flag(command: &[OsString]) -> Option<&str> {
    let own = Loop::augment_args(clap::Command::new("loop"));
    let is_own = |name: &&str| {
        ["resume", "copy", "detach"].contains(name) || own.get_arguments().any(|flag| flag.get_long() == Some(name))
    };
    let arguments = command.iter().take(end_of_options(command)).skip(1);
    arguments.filter_map(|word| word.to_str()?.strip_prefix("--")?.split('=').next()).find(is_own)
}
