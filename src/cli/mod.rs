//! Parses the command line, runs the subcommand, and turns the result into an exit status.

mod after_crash;
mod allow;
mod clean;
mod completions;
mod connect;
mod copy;
mod diff;
mod doctor;
mod flags;
mod help;
mod init;
mod log;
mod looping;
mod output;
mod policy;
mod ps;
mod run;
mod services;
mod srt;
mod stop;
mod trust;
mod undo;
mod why;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use rustix::process::{Resource, Rlimit};
use sandbox::ExitStatus;

use self::output::say;
use crate::{config, launch, report, resolve, state};

/// These words always name a subcommand, and a program of the same name runs only after `--`. `help` and `copy` are
/// not among them, because they yield to such a program.
const SUBCOMMANDS: &str = "allow clean completions diff doctor init log loop policy ps srt stop trust undo why";
/// The exit status for a command that was not found, as in a shell.
const NOT_FOUND: u8 = 127;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}; see ralph-box --help")]
    Flags(String),
    #[error("no command was given; write it like: ralph-box -- claude -p 'fix the build'")]
    NoCommand,
    #[error(
        "`{0}` is a subcommand of ralph-box, so put it before any flag; to run the program of that name: ralph-box -- {0}"
    )]
    Reserved(String),
    #[error("{program}: command not found in the box; did you mean `{suggestion}`?")]
    Mistyped { program: String, suggestion: String },
    #[error("`{0}` does not work inside a box; run it in a terminal outside")]
    Inside(&'static str),
    #[error("{0}; `ralph-box ps` lists the running boxes")]
    NoRun(String),
    #[error("cannot {step}: {cause}; {fix}")]
    Io { step: String, cause: std::io::Error, fix: &'static str },
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Resolve(#[from] resolve::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Backend(#[from] sandbox::Error),
    #[error(transparent)]
    Guard(#[from] project::guard::Error),
    #[error(transparent)]
    Launch(#[from] launch::Error),
    #[error(transparent)]
    Checkpoint(#[from] crate::checkpoint::Error),
    #[error(transparent)]
    Copy(#[from] crate::copy::Error),
    #[error(transparent)]
    Loop(#[from] crate::agent_loop::Error),
    #[error(transparent)]
    Doctor(#[from] doctor::Error),
    #[error(transparent)]
    Init(#[from] init::Error),
}

impl Error {
    fn status(&self) -> u8 {
        match self {
            Self::Launch(error) => error.status(),
            Self::Loop(error) => error.status(),
            Self::Mistyped { .. } => NOT_FOUND,
            _ => 125,
        }
    }
}

pub fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    sys::use_built_in_name_services();
    sys::note_start();
    report::start_diagnostics();
    match dispatch(&std::env::args_os().collect::<Vec<_>>()) {
        Ok(ExitStatus::Exited(status)) => status.into(),
        Ok(ExitStatus::Signalled(signal)) => {
            // We now end by the command's signal. The command has dumped its own core, if any, so we must not dump a
            // second one.
            let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            #[cfg(target_os = "linux")]
            let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
            sys::take_default_action(signal);
            u8::try_from(128 + signal).unwrap_or(u8::MAX).into()
        }
        Err(error) => {
            report::print(&error);
            error.status().into()
        }
    }
}

fn dispatch(words: &[OsString]) -> Result<ExitStatus, Error> {
    let rest = words.get(1..).unwrap_or_default();
    if words.first().is_some_and(|name| config::is_called(name, "srt")) {
        return Ok(srt::run("srt", rest));
    }
    let status = match rest.first().and_then(|word| word.to_str()) {
        // ralph-box passes these flags to itself, to start its helper processes.
        Some("--connect") => connect::run(&rest[1..])?,
        Some("--services") => services::run(&rest[1..])?,
        Some(project::checkpoint::FLAG) => project::checkpoint::serve(&rest[1..]),
        Some(project::git::history::FLAG) => project::git::history::serve(),
        Some(crate::login::FLAG) => crate::login::serve(),
        Some(proxy::FLAG) => proxy::main(),
        Some(crate::supervisor::crash::FLAG) => after_crash::run(&rest[1..])?,
        Some(crate::copy::STATUS_FLAG) => copy::print_status(&rest[1..])?,
        Some("copy") if copy::has_verb(rest) || !help::is_on_path("copy") => copy::run(parse(rest)?)?,
        Some("diff") => diff::run(&parse(rest)?)?,
        Some("undo") => undo::run(&parse(rest)?)?,
        Some("allow") => allow::run(&parse(rest)?)?,
        Some("clean") => clean::run(&parse(rest)?)?,
        Some("completions") => completions::run(&parse(rest)?),
        Some("help") if !help::is_on_path("help") => {
            return dispatch(&parse::<help::Arguments>(rest)?.command_line()?);
        }
        Some("log") => log::run(&parse(rest)?)?,
        Some("loop") => looping::run(parse(rest)?, rest)?,
        Some("ps") => ps::run(&parse(rest)?)?,
        Some("stop") => stop::run(&parse(rest)?)?,
        Some("doctor") => doctor::run(&parse(rest)?)?,
        Some("init") => init::run(&parse(rest)?)?,
        Some("policy") => policy::run(parse(rest)?)?,
        Some("srt") => return Ok(srt::run("ralph-box srt", &rest[1..])),
        Some("trust") => trust::run(&parse(rest)?)?,
        Some("why") => why::run(&parse(rest)?)?,
        _ => {
            let arguments: run::Arguments = parse(words)?;
            let is_after_dashes = follows_dashes(&arguments.command, words);
            let first = arguments.command.first().filter(|_| !is_after_dashes);
            return match SUBCOMMANDS.split(' ').find(|name| first.is_some_and(|word| word == name)) {
                Some(name) => Err(Error::Reserved(name.into())),
                None => run::run(arguments, is_after_dashes),
            };
        }
    };
    output::check()?;
    Ok(ExitStatus::Exited(status))
}

/// Whether the user typed `--` directly before `command`, which is the tail of `words`.
fn follows_dashes(command: &[OsString], words: &[OsString]) -> bool {
    words.iter().rev().nth(command.len()).is_some_and(|word| word == "--")
}

/// Parses `words`, of which the first is the name of the program or the subcommand. For `--help` and `--version` it
/// prints the answer and exits.
fn parse<T: Parser>(words: &[OsString]) -> Result<T, Error> {
    parse_with(T::command(), words)
}

fn parse_with<T: Parser>(command: clap::Command, words: &[OsString]) -> Result<T, Error> {
    // By default, clap starts the usage line with the first word, which for a subcommand lacks "ralph-box".
    let name = command.get_name().to_owned();
    let matches = command.bin_name(name).args_override_self(true).try_get_matches_from(words);
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(|error| {
        if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
            error.exit();
        }
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").replace("\n  ", " ");
        let hint = error.get(ContextKind::SuggestedArg).map(|flag| format!(" (did you mean {flag}?)"));
        Error::Flags(format!("{cause}{}", hint.unwrap_or_default()))
    })
}

/// Reads the environment for a subcommand that works only outside a box. This check only gives a clear message: it is
/// the box's policy that keeps it out of the state folder.
fn outside(subcommand: &'static str) -> Result<resolve::HostEnv, Error> {
    let host_env = resolve::HostEnv::read()?;
    if host_env.variable("RALPH_BOX").is_some() { Err(Error::Inside(subcommand)) } else { Ok(host_env) }
}

/// Whether `name` selects the run with this id. It may be the start of the id, or its last part.
fn run_matches(run: &str, name: &str) -> bool {
    !name.is_empty() && (run.starts_with(name) || run.ends_with(&format!("-{name}")))
}
