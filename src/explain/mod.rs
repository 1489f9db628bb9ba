//! Says what a policy comes to, and why.

mod listing;
mod trace;
mod verdicts;

use std::ffi::OsString;
use std::path::PathBuf;

use policy::Policy;
use project::guard::Watcher;
use sandbox::{Kind, PlanSummary};

pub use self::listing::Entry;
use crate::config::Config;
use crate::resolve::{self, HostEnv, RunRequest};

/// The policy that a run would get. Making it changes nothing.
pub struct Explained<'a> {
    config: &'a Config,
    host_env: &'a HostEnv,
    pub policy: Policy,
    pub backend: Kind,
    pub warnings: Vec<String>,
    /// The secrets that the backend can't hide, and the read-only paths that it can only put back.
    exposed: Vec<PathBuf>,
    undone: Vec<PathBuf>,
}

impl<'a> Explained<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, command: Vec<OsString>) -> Result<Self, resolve::Error> {
        let request = RunRequest { command, ..RunRequest::default() };
        let resolved = resolve::resolve(config, &request, host_env, &host_env.state(), &Watcher::new())?;
        let (policy, warnings) = (resolved.policy, resolved.warnings);
        Ok(Self { config, host_env, policy, backend: Kind::Full, warnings, exposed: Vec::new(), undone: Vec::new() })
    }

    /// Takes in what this machine's backend can't enforce. The error is the one that a run would give.
    pub fn consider_backend(&mut self) -> Result<(), sandbox::Error> {
        self.backend = sandbox::choose(self.config.isolation().0);
        let plan = sandbox::plan(self.backend, &self.policy, &self.host_env.state().scratch())?;
        let PlanSummary { exposed, undone, warnings, .. } = plan.summary();
        (self.exposed, self.undone) = (exposed.clone(), undone.clone());
        self.warnings.extend(warnings.clone());
        Ok(())
    }
}
