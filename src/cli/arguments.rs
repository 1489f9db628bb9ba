//! The flags.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser, ValueEnum};

use crate::config::Layer;
use crate::policy::{HostPattern, Service};
use crate::report::Level;

/// Kept for subcommands, so that adding one never changes what an existing script runs.
const RESERVED: [&str; 15] = [
    "allow",
    "clean",
    "completions",
    "diff",
    "doctor",
    "init",
    "log",
    "loop",
    "policy",
    "ps",
    "srt",
    "stop",
    "trust",
    "undo",
    "why",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}; see ralph-box --help")]
    Flags(String),
    #[error("no command was given; write it like: ralph-box -- claude -p 'fix the build'")]
    NoCommand,
    #[error("`{0}` is kept for a subcommand of ralph-box; to run the program of that name: ralph-box -- {0}")]
    Reserved(String),
}

pub enum Invocation {
    Run(Box<RunArguments>),
    Trust,
    Doctor(DoctorArguments),
    Policy(Box<PolicyArguments>),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Isolation {
    /// The best that the machine gives
    #[default]
    Auto,
    /// Namespaces, Landlock and seccomp
    Full,
    /// No namespaces
    Landlock,
}

/// Says what this machine gives, and tries each core promise in a real box.
#[derive(Parser)]
#[command(name = "ralph-box doctor")]
pub struct DoctorArguments {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// The isolation to test
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    pub isolation: Isolation,
    /// Only print the AppArmor profile that lets this binary use namespaces
    #[arg(long, conflicts_with_all = ["json", "isolation"])]
    pub apparmor: bool,
    /// What the self-test runs, in a box and outside
    #[arg(long, hide = true, num_args = 2)]
    pub probe: Vec<OsString>,
}

/// Prints the policy that a command would get.
#[derive(Parser)]
#[command(name = "ralph-box policy")]
pub struct PolicyArguments {
    #[command(flatten)]
    pub policy: PolicyFlags,
    /// As the Seatbelt profile of macOS
    #[arg(long, required = true)]
    seatbelt: bool,
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// Runs a command in a box: it can work on the project, reach the listed hosts, and nothing else.
#[derive(Parser)]
#[command(
    name = "ralph-box",
    version,
    args_override_self = true,
    override_usage = "ralph-box [OPTIONS] [--] COMMAND [ARG...]\n       ralph-box [OPTIONS] -c 'SHELL TEXT'\n       \
        ralph-box doctor [--json | --apparmor]\n       ralph-box policy [OPTIONS] --seatbelt [-- COMMAND]\n       ralph-box trust",
    after_help = "Lists repeat. A path may start with ~ or be a glob. The deepest rule wins; on one path, the stricter.\n\
        `trust` accepts the guarded files that a crashed run left in this project.\n\
        Exit status: the command's own; 125 for ralph-box's errors, 126 not executable, 127 not found."
)]
pub struct RunArguments {
    #[command(flatten)]
    pub policy: PolicyFlags,
    /// How the box is made
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    pub isolation: Isolation,
    /// Add the agent's own no-questions flags
    #[arg(long)]
    pub yolo: bool,
    /// Go on when the parent process ends
    #[arg(long)]
    pub keep_running: bool,
    /// Don't report refusals
    #[arg(short, long, overrides_with = "verbose")]
    quiet: bool,
    /// Also print the rules and each connection
    #[arg(short, long)]
    verbose: bool,
    /// Run this text with /bin/sh
    #[arg(short = 'c', value_name = "SHELL TEXT", conflicts_with = "command", allow_hyphen_values = true)]
    shell_text: Option<OsString>,
    #[arg(trailing_var_arg = true, hide = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct PolicyFlags {
    /// Hide a path
    #[arg(long, value_name = "PATH")]
    deny: Vec<PathBuf>,
    /// Let the box read and run a path
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let the box change a path; a guarded file's exact path lifts its guard
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Let the box read a secret
    #[arg(long, value_name = "PATH")]
    auth: Vec<PathBuf>,
    /// Let the box reach a host: example.com (ports 443 and 80), '*.example.com', example.com:22 or '*'
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<HostPattern>,
    /// Refuse a host, whatever is allowed
    #[arg(long, value_name = "HOST[:PORT]")]
    block: Vec<HostPattern>,
    /// Pass a variable in, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(String, Option<OsString>)>,
    /// Use an agent's profile for another command, such as a script that calls the agent
    #[arg(long, value_name = "NAME")]
    pub profile: Vec<String>,
    /// Open a service of macOS; it does nothing on Linux
    #[arg(long, value_enum, value_name = "SERVICE")]
    pub macos_allow: Vec<Service>,
}

impl RunArguments {
    pub fn command(&self) -> Vec<OsString> {
        self.shell_text.clone().map_or_else(|| self.command.clone(), |text| vec!["/bin/sh".into(), "-c".into(), text])
    }

    pub fn level(&self) -> Level {
        match (self.quiet, self.verbose) {
            (true, _) => Level::Warning,
            (_, true) => Level::Detail,
            _ => Level::Notice,
        }
    }
}

impl PolicyFlags {
    pub fn layer(&self) -> Layer {
        let mut layer = Layer::default();
        layer.filesystem.deny.clone_from(&self.deny);
        layer.filesystem.read_only.clone_from(&self.ro);
        layer.filesystem.read_write.clone_from(&self.rw);
        layer.filesystem.auth.clone_from(&self.auth);
        layer.network.allow.clone_from(&self.allow);
        layer.network.block.clone_from(&self.block);
        for (name, value) in self.env.iter().cloned() {
            match value {
                Some(value) => drop(layer.env.set.insert(name, value)),
                None => layer.env.pass.push(name.into()),
            }
        }
        layer
    }
}

pub fn parse(words: Vec<OsString>) -> Result<Invocation, Error> {
    let rest = words.iter().skip(1);
    match words.get(1).and_then(|word| word.to_str()) {
        Some("doctor") => return DoctorArguments::try_parse_from(rest).map(Invocation::Doctor).map_err(one_line),
        Some("policy") => {
            return Ok(Invocation::Policy(Box::new(PolicyArguments::try_parse_from(rest).map_err(one_line)?)));
        }
        _ => {}
    }
    let arguments = RunArguments::try_parse_from(&words).map_err(one_line)?;
    let first = arguments.command.first().and_then(|word| word.to_str());
    let after_dashes = words.iter().rev().nth(arguments.command.len()).is_some_and(|word| word == "--");
    match first.filter(|word| !after_dashes && RESERVED.contains(word)) {
        Some("trust") if words.len() == 2 => Ok(Invocation::Trust),
        Some("trust") => Err(Error::Flags("`trust` takes no flags or arguments".into())),
        Some(word @ ("doctor" | "policy")) => Err(Error::Flags(format!("write `{word}` before its flags"))),
        Some(word) => Err(Error::Reserved(word.into())),
        None if arguments.command().is_empty() => Err(Error::NoCommand),
        None => Ok(Invocation::Run(Box::new(arguments))),
    }
}

/// Exits for `--help` and `--version`.
fn one_line(error: clap::Error) -> Error {
    if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        error.exit();
    }
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").replace("\n  ", " ");
    let hint = error.get(ContextKind::SuggestedArg).map(|flag| format!(" (did you mean {flag}?)"));
    Error::Flags(format!("{cause}{}", hint.unwrap_or_default()))
}

fn variable(text: OsString) -> Result<(String, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).filter(|name| !name.is_empty());
    let value = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
    Ok((name.ok_or("write it like NAME or NAME=VALUE")?.to_owned(), value))
}
