//! Runs the commands that print secrets' values, once, before any box starts.

use std::io::{self, Read};
use std::process::Stdio;

use policy::Secret;
use project::guard::Watcher;

use super::Error;
use crate::config::Config;
use crate::report;
use crate::resolve::{self, HostEnv, RunRequest, Unfetched};

const MAX_OUTPUT: u64 = 64 << 10;

pub fn fetch(config: &mut Config, host_env: &HostEnv, request: &RunRequest) -> Result<(), Error> {
    if config.layers.iter().flat_map(|(_, layer)| layer.secrets.values()).all(|secret| secret.command.is_empty()) {
        return Ok(());
    }
    for secret in resolve::resolve(config, request, host_env, &host_env.state(), &Watcher::new())?.unfetched {
        let value = match run(&secret) {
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

/// The command inherits standard error, so that it can ask for a passphrase or report a problem.
fn run(secret: &Unfetched) -> io::Result<Secret> {
    let started = secret.command.command().stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = started.map_err(|cause| io::Error::other(format!("did not start ({cause})")))?;
    let mut printed = Vec::new();
    child.stdout.take().map(|output| output.take(MAX_OUTPUT).read_to_end(&mut printed)).transpose()?;
    let status = child.wait()?;
    if !status.success() {
        return Err(io::Error::other(format!("failed ({status}){}", secret.command.lacks())));
    }
    let value = Secret::new(&printed).filter(|_| (printed.len() as u64) < MAX_OUTPUT);
    value.ok_or_else(|| io::Error::other("did not print one line of ASCII text"))
}
