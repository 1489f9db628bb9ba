//! Explains a policy, for `ralph-box why`, `ralph-box policy` and `--trace`.

mod listing;
pub mod system_log;
mod trace;
mod verdicts;

use std::ffi::OsString;
use std::path::PathBuf;

use policy::Policy;
use project::guard::Watcher;
use sandbox::{Kind, PlanSummary};

pub use self::listing::ListedRule;
use crate::config::Config;
use crate::login::StandInFile;
use crate::resolve::{self, HostEnv, RunRequest};

/// The policy that a run would get. Computing it changes no file.
pub struct Explained<'a> {
    config: &'a Config,
    host_env: &'a HostEnv,
    pub policy: Policy,
    pub backend: Kind,
    pub warnings: Vec<String>,
    stand_in_files: Vec<StandInFile>,
    /// The secrets that the backend can't hide.
    exposed: Vec<PathBuf>,
    /// The read-only paths that the backend can't protect, and only restores after a change.
    undone: Vec<PathBuf>,
}

impl<'a> Explained<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, command: Vec<OsString>) -> Result<Self, resolve::Error> {
        let request = RunRequest { command, lacks_mounts: config.is_for_macos(), ..RunRequest::default() };
        let resolved = resolve::resolve(config, &request, host_env, &host_env.state(), &Watcher::new())?;
        let resolve::Resolution { policy, warnings, stand_in_files, .. } = resolved;
        Ok(Self {
            config,
            host_env,
            policy,
            backend: Kind::Full,
            warnings,
            stand_in_files,
            exposed: Vec::new(),
            undone: Vec::new(),
        })
    }

    /// Records what this machine's backend can't enforce. The error is the one that a run would give.
    pub fn consider_backend(&mut self) -> Result<(), sandbox::Error> {
        self.backend = sandbox::choose(self.config.isolation().0);
        let plan = sandbox::plan(self.backend, &self.policy, &self.host_env.state().scratch())?;
        let PlanSummary { exposed, undone, warnings, .. } = plan.summary();
        (self.exposed, self.undone) = (exposed.clone(), undone.clone());
        self.warnings.extend(warnings.clone());
        Ok(())
    }
}
