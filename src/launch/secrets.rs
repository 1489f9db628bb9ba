//! Gets secrets' values from their commands before any box starts, and gets new values for the proxy during a run.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use policy::{Network, Secret};
use project::guard::Watcher;
use proxy::messages::{Renewal, RenewalError};
use rustix::process::{Pid, Signal, kill_process_group};

use super::Error;
use crate::config::Config;
use crate::login::{self, LoginToken};
use crate::report;
use crate::resolve::{self, HostCommand, HostEnv, RunRequest};

const RENEWAL_TIME: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 64 << 10;

pub fn fetch(config: &mut Config, host_env: &HostEnv, request: &RunRequest) -> Result<(), Error> {
    if config.layers.iter().flat_map(|(_, layer)| layer.secrets.values()).all(|secret| secret.command.is_empty()) {
        return Ok(());
    }
    for secret in resolve::resolve(config, request, host_env, &host_env.state(), &Watcher::new())?.unfetched {
        let value = match run(&secret.command) {
            Ok(value) => Some(value),
            Err(problem) if secret.is_optional => {
                report::print(format_args!(
                    "the box has no {0}, since its command {problem}; log in, or set {0}",
                    secret.name
                ));
                None
            }
            Err(problem) => return Err(Error::Fetch { name: secret.name, problem: problem.to_string() }),
        };
        config.fetched.insert(secret.name, value);
    }
    Ok(())
}

/// A secret that can get a new value.
pub struct Renewable {
    pub name: String,
    pub expires: Option<SystemTime>,
    pub source: Source,
}

pub enum Source {
    Command(HostCommand),
    Login(Box<LoginToken>),
}

impl Renewable {
    /// `roots` reads the certificate authorities, for a source that needs them.
    pub fn renew(
        &self,
        stale: String,
        network: &Network,
        roots: impl FnOnce() -> Vec<String>,
    ) -> Result<Renewal, RenewalError> {
        match &self.source {
            Source::Login(token) => login::renew(token, stale, network, roots()),
            // The agent has the screen by now.
            Source::Command(command) => match run_for_a_while(command) {
                Ok(value) => Ok(Renewal { value: value.reveal().into(), expires: None }),
                Err(problem) => {
                    Err(RenewalError::Refused(format!("cannot renew {}, since its command {problem}", self.name)))
                }
            },
        }
    }
}

/// The command inherits standard error, so that it can ask for a passphrase or report a problem.
fn run(command: &HostCommand) -> io::Result<Secret> {
    finish(start(&mut command.command())?, command)
}

/// Nobody may be there to unlock a password manager, so the command and its children are killed if they take too long.
fn run_for_a_while(command: &HostCommand) -> io::Result<Secret> {
    let child = start(command.command().process_group(0).stderr(Stdio::null()))?;
    let ((is_running, has_ended), group) = (mpsc::channel::<()>(), Pid::from_child(&child));
    std::thread::Builder::new().spawn(move || {
        if has_ended.recv_timeout(RENEWAL_TIME) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    })?;
    let _is_running = is_running;
    finish(child, command)
}

fn start(command: &mut Command) -> io::Result<Child> {
    let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    started.map_err(|cause| io::Error::other(format!("did not start ({cause})")))
}

fn finish(mut child: Child, command: &HostCommand) -> io::Result<Secret> {
    let mut printed = Vec::new();
    child.stdout.take().map(|output| output.take(MAX_OUTPUT).read_to_end(&mut printed)).transpose()?;
    let status = child.wait()?;
    if !status.success() {
        return Err(io::Error::other(format!("failed ({status}){}", command.lacks())));
    }
    let value = Secret::new(&printed).filter(|_| (printed.len() as u64) < MAX_OUTPUT);
    value.ok_or_else(|| io::Error::other("did not print one line of ASCII text"))
}
