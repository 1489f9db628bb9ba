//! Tries the user's everyday tools in a box, with a made-up home and no network.

use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::fixture::{Fixture, Location};

#[derive(Deserialize)]
struct Trials {
    tools: Vec<Trial>,
}

#[derive(Deserialize)]
struct Trial {
    program: String,
    #[serde(default)]
    is_agent: bool,
    tries: String,
    script: String,
}

#[derive(Serialize)]
pub struct Tool {
    pub name: String,
    /// `None` if it is not installed, or fails with no box too.
    pub works: Option<bool>,
    pub detail: String,
}

pub fn try_all(fixture: &Fixture, isolation: &str) -> Vec<Tool> {
    let trials = toml::from_str::<Trials>(include_str!("tools.toml")).map(|trials| trials.tools).unwrap_or_default();
    trials.into_iter().map(|trial| trial.run(fixture, isolation)).collect()
}

impl Trial {
    fn run(self, fixture: &Fixture, isolation: &str) -> Tool {
        let profile = self.is_agent.then_some(["--profile", &self.program]).into_iter().flatten();
        let flags: Vec<_> =
            ["--policy", "offline", "--timeout", "60s"].into_iter().chain(profile).map(AsRef::as_ref).collect();
        let attempt = |location| attempt(fixture.program(location, "/bin/sh".as_ref()).args(["-c", &self.script]));
        let (works, detail) = match which::which(&self.program).map(|_| attempt(Location::Box(isolation, &flags))) {
            Err(_) => (None, "not installed".into()),
            Ok(Ok(())) => (Some(true), self.tries),
            // An agent is never started outside a box.
            Ok(Err(problem)) if self.is_agent || attempt(Location::Host).is_ok() => (Some(false), problem),
            Ok(Err(_)) => (None, "fails in the made-up home with no box too".into()),
        };
        Tool { name: self.program, works, detail }
    }
}

/// The error is the last line that the command printed.
fn attempt(command: &mut Command) -> Result<(), String> {
    let output = command.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdout(Stdio::null()).output();
    let output = output.map_err(|cause| cause.to_string())?;
    let last = String::from_utf8_lossy(&output.stderr).lines().last().map(crate::report::printable);
    if output.status.success() { Ok(()) } else { Err(last.unwrap_or_else(|| output.status.to_string())) }
}
