//! `ralph-box srt`: accepts the command line and settings of srt. It also runs when the binary is invoked as `srt`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use sandbox::ExitStatus;

use crate::config::import::srt;
use crate::launch::{self, Job};
use crate::report::{self, Level};
use crate::resolve::{HostEnv, RunRequest};

const DEFAULT_FILE: &str = ".srt-settings.json";
const SUBCOMMANDS: [&str; 3] = ["proxy", "windows-install", "windows-uninstall"];

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("no command was given; write it like: srt -c 'npm test'")]
    NoCommand,
    #[error("--control-fd is not supported, since a box's rules are fixed when it starts; use --settings")]
    ControlFd,
    #[error("`srt {0}` is not supported; to run the program of that name: srt -- {0}")]
    Subcommand(&'static str),
    #[error("{}", .0.to_string().replace("ralph-box --help", "srt --help"))]
    Common(super::Error),
}

/// Runs a command in a box, with the settings and the defaults of srt.
#[derive(Parser)]
#[command(name = "srt (ralph-box)", version)]
struct Arguments {
    /// The settings file [default: ~/.srt-settings.json]
    #[arg(short, long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Print the rules, each connection and each refusal; SRT_DEBUG does the same
    #[arg(short, long)]
    debug: bool,
    /// Run this text with bash
    #[arg(short = 'c', value_name = "SHELL TEXT", allow_hyphen_values = true)]
    shell_text: Option<OsString>,
    #[arg(long, hide = true)]
    control_fd: Option<OsString>,
    #[arg(trailing_var_arg = true, hide = true)]
    command: Vec<OsString>,
}

/// `called_as` is what the user typed before `words`, for the usage line.
pub fn run(called_as: &str, words: &[OsString]) -> ExitStatus {
    try_run(called_as, words).unwrap_or_else(|error| {
        report::print(&error);
        // Match srt, which exits with 1 for its own errors, and with the shell's 126 or 127 if the command can't run.
        ExitStatus::Exited(match error {
            Error::Common(super::Error::Launch(error)) if error.status() != 125 => error.status(),
            _ => 1,
        })
    })
}

fn try_run(called_as: &str, words: &[OsString]) -> Result<ExitStatus, Error> {
    if let Some(name) = SUBCOMMANDS.into_iter().find(|name| words.first().is_some_and(|word| word == name)) {
        return Err(Error::Subcommand(name));
    }
    let usage = format!("{called_as} [OPTIONS] [--] COMMAND [ARG...]\n       {called_as} [OPTIONS] -c 'SHELL TEXT'");
    let command = Arguments::command().override_usage(usage);
    let arguments: Arguments = super::parse_with(command, &[&["srt".into()], words].concat()).map_err(Error::Common)?;
    if arguments.control_fd.is_some() {
        return Err(Error::ControlFd);
    }
    if arguments.shell_text.is_none() && arguments.command.is_empty() {
        return Err(Error::NoCommand);
    }
    start(arguments).map_err(Error::Common)
}

fn start(arguments: Arguments) -> Result<ExitStatus, super::Error> {
    let host_env = HostEnv::read()?;
    let default = host_env.home.join(DEFAULT_FILE);
    // Skip the default file only if it surely does not exist. An inaccessible one may hold denials, so that is an
    // error.
    let is_missing = default.symlink_metadata().is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound);
    let file = arguments.settings.or((!is_missing).then_some(default));
    let (config, warnings) = srt::load(file.as_deref(), &host_env)?;
    warnings.iter().for_each(report::print);
    let command = arguments.shell_text.map_or(arguments.command, |text| vec!["bash".into(), "-c".into(), text]);
    let level =
        if arguments.debug || host_env.variable("SRT_DEBUG").is_some() { Level::Detail } else { Level::Warning };
    let request = RunRequest { command, has_read_only_guards: true, ..RunRequest::default() };
    Ok(launch::run(&Job { level, ..Job::new(&config, &host_env, request) })?.ending)
}
