//! `ralph-box srt`: accepts the command line and settings of srt. It also runs when the binary is invoked as `srt`.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use rustix::fs::OFlags;
use sandbox::ExitStatus;

use crate::config::import::srt;
use crate::launch::{self, Job};
use crate::report::{self, Level};
use crate::resolve::{HostEnv, RunRequest};
use crate::supervisor::HostUpdates;

/// The release of srt that this behaves as. Scripts compare it to find out which settings they can use.
const VERSION: &str = "0.0.84";
const DEFAULT_FILE: &str = ".srt-settings.json";
const SUBCOMMANDS: [&str; 3] = ["proxy", "windows-install", "windows-uninstall"];

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("no command was given; write it like: srt -c 'npm test'")]
    NoCommand,
    #[error("--control-fd {0} is not usable: {1}; open it for reading before you start srt")]
    ControlFd(i32, std::io::Error),
    #[error("`srt {0}` is not supported; to run the program of that name: srt -- {0}")]
    Subcommand(&'static str),
    #[error("{}", .0.to_string().replace("ralph-box --help", "srt --help"))]
    Common(super::Error),
}

/// Runs a command in a box, with the settings and the defaults of srt.
#[derive(Parser)]
#[command(name = "srt (ralph-box)")]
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
    /// Read new settings from this descriptor, one on each line, and apply their hosts
    #[arg(long, value_name = "FD", value_parser = clap::value_parser!(i32).range(3..))]
    control_fd: Option<i32>,
    /// Print the version of srt that this matches
    #[arg(short = 'V', long)]
    version: bool,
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
    if arguments.version {
        super::output::say(VERSION);
        return Ok(ExitStatus::Exited(0));
    }
    let control =
        arguments.control_fd.map(|fd| open_control(fd).map_err(|cause| Error::ControlFd(fd, cause))).transpose()?;
    if arguments.shell_text.is_none() && arguments.command.is_empty() {
        return Err(Error::NoCommand);
    }
    start(arguments, control).map_err(Error::Common)
}

fn open_control(number: i32) -> std::io::Result<OwnedFd> {
    let fd = sys::duplicate_inherited(number)?;
    let is_write_only = rustix::fs::fcntl_getfl(&fd)? & OFlags::RWMODE == OFlags::WRONLY;
    if is_write_only { Err(rustix::io::Errno::BADF.into()) } else { Ok(fd) }
}

/// Joins a command for bash as srt does. A plain word stays unquoted, so `A=1` sets a variable.
fn as_shell_text(command: &[OsString]) -> OsString {
    let quote = |word: &OsString| {
        let word = word.as_bytes();
        let is_plain = word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_./:=@+,-".contains(byte));
        if is_plain && word.first().is_some_and(|&first| first != b'=') {
            return word.to_vec();
        }
        [b"'", &word.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..])[..], b"'"].concat()
    };
    // With a space first, bash takes no command for an option of its own.
    OsString::from_vec(command.iter().flat_map(|word| [vec![b' '], quote(word)]).flatten().collect())
}

fn start(arguments: Arguments, control: Option<OwnedFd>) -> Result<ExitStatus, super::Error> {
    let host_env = HostEnv::read()?;
    let default = host_env.home.join(DEFAULT_FILE);
    // Skip the default file only if it surely does not exist. An inaccessible one may hold denials, so that is an
    // error.
    let is_missing = default.symlink_metadata().is_err_and(|cause| cause.kind() == std::io::ErrorKind::NotFound);
    let file = arguments.settings.or((!is_missing).then_some(default));
    let (config, warnings) = srt::load(file.as_deref(), &host_env)?;
    warnings.iter().for_each(report::print);
    let text = arguments.shell_text.unwrap_or_else(|| as_shell_text(&arguments.command));
    let (command, updates) =
        (vec!["bash".into(), "-c".into(), text], control.map(|fd| HostUpdates::new(fd, &host_env)));
    let level =
        if arguments.debug || host_env.variable("SRT_DEBUG").is_some() { Level::Detail } else { Level::Warning };
    let request = RunRequest { command, is_srt: true, ..RunRequest::default() };
    Ok(launch::run(&Job { level, updates: updates.as_ref(), ..Job::new(&config, &host_env, request) })?.ending)
}
