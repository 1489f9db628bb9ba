//! Says what a policy comes to, and why.

mod listing;
mod trace;
mod verdicts;

use std::ffi::OsString;
use std::path::PathBuf;

pub use self::listing::Entry;
use crate::backend::{self, Kind, Outline};
use crate::config::Config;
use crate::guard::Watcher;
use crate::policy::Policy;
use crate::resolve::{self, Machine, Request};

/// The policy that a run would get. Making it changes nothing.
pub struct Explained<'a> {
    config: &'a Config,
    machine: &'a Machine,
    pub policy: Policy,
    pub backend: Kind,
    pub warnings: Vec<String>,
    /// The secrets that the backend can't hide, and the read-only paths that it can only put back.
    exposed: Vec<PathBuf>,
    undone: Vec<PathBuf>,
}

impl<'a> Explained<'a> {
    pub fn new(config: &'a Config, machine: &'a Machine, command: Vec<OsString>) -> Result<Self, resolve::Error> {
        let request = Request { command, ..Request::default() };
        let resolved = resolve::resolve(config, &request, machine, &machine.state(), &Watcher::new())?;
        let (policy, warnings) = (resolved.policy, resolved.warnings);
        Ok(Self { config, machine, policy, backend: Kind::Full, warnings, exposed: Vec::new(), undone: Vec::new() })
    }

    /// Takes in what this machine's backend can't enforce. The error is the one that a run would give.
    pub fn consider_backend(&mut self) -> Result<(), backend::Error> {
        self.backend = backend::choose(self.config.isolation().0);
        let plan = backend::plan(self.backend, &self.policy, &self.machine.state().scratch())?;
        let Outline { exposed, undone, warnings, .. } = plan.outline();
        (self.exposed, self.undone) = (exposed.clone(), undone.clone());
        self.warnings.extend(warnings.clone());
        Ok(())
    }
}
