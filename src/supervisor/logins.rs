//! Syncs the agents' logins over the course of a run. A login that can't be synced does not stop the run, because the
//! agent itself says when it needs one.

use std::time::Duration;

use policy::Policy;
use project::guard::Watcher;

use super::worker::BackgroundJob;
use crate::report;
use crate::state::{self, LoginSync, ProjectLock, State};

pub struct Logins(Vec<LoginSync>);

impl Logins {
    /// Copies each login into the box, and watches both files for changes.
    pub fn begin(policy: &Policy, state: &State, watcher: &Watcher) -> Self {
        let logins = Self(policy.logins.iter().map(|login| state.login(login)).collect());
        for login in &logins.0 {
            for folder in [login.host.parent(), login.copy.parent()].into_iter().flatten() {
                let _ = watcher.add(folder);
            }
            sync_or_reset(login).unwrap_or_else(report::print);
        }
        logins
    }

    /// Syncs each login one last time, and removes the box's copy unless another box is running.
    pub fn end(self, project_lock: &ProjectLock) {
        for login in &self.0 {
            let ended =
                sync_or_reset(login).and_then(|()| if project_lock.try_alone() { login.forget() } else { Ok(()) });
            ended.unwrap_or_else(report::print);
        }
    }
}

impl BackgroundJob for Logins {
    fn run(&mut self) -> Option<Duration> {
        // Failures are ignored here. One that persists is reported at the end of the run.
        self.0.iter().for_each(|login| drop(login.sync()));
        None
    }
}

/// Syncs a login. If the box has changed its copy in any way other than a token refresh, the copy is reset.
fn sync_or_reset(login: &LoginSync) -> Result<(), state::Error> {
    if !login.sync()? {
        report::print(format_args!(
            "kept {} as it was, since the box's change to that login was not a token refresh; log in or out outside the box",
            login.host.display()
        ));
        login.reset()?;
    }
    Ok(())
}
