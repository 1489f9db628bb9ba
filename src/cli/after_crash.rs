//! `ralph-box --after-crash`: checks the guarded files of a run whose launcher has crashed. The crashing launcher
//! executes this; see `supervisor::crash`.

use std::ffi::OsString;

use project::guard::{self, review};

use super::Error;
use crate::config::{self, Config, Layer};
use crate::report;
use crate::resolve::{self, HostEnv};
use crate::supervisor::crash::{Crashed, FLAG};

/// The record of which changes were acceptable was lost in the crash, so none is accepted. Each new guarded file is
/// quarantined, and each one that the box changed is restored.
pub fn run(words: &[OsString]) -> Result<u8, Error> {
    let crashed = Crashed::parse(words).ok_or_else(|| Error::Flags(format!("{FLAG} is for ralph-box's own use")))?;
    crashed.wait_for_the_box();
    report::print("ended the box, because ralph-box itself has crashed; please report that, with any lines above");
    let host_env = HostEnv::read()?;
    let records = host_env.state().records();
    guard::recover(&records);
    let Some(crash) = records.crashes()?.into_iter().find(|crash| crash.is_of(&crashed.run)) else { return Ok(125) };
    // The box may have left a project file that does not load, so fall back to the default policy.
    let built_in = || Config::from_layers(config::built_in("default")?.into_iter().collect(), Vec::new());
    let config = Config::load(&host_env.config_paths(), "".as_ref(), Layer::default()).or_else(|_| built_in())?;
    let mut failure = None;
    for path in resolve::leftovers(&config, &host_env, &crash)? {
        match review::set_aside(crash.originals().as_deref(), &path) {
            Ok(copy) => {
                let kept = copy.map(|copy| format!("; it is kept as {}", host_env.typed(&copy))).unwrap_or_default();
                report::print(format_args!(
                    "set aside the run's change to {}, a guarded file{kept}",
                    host_env.typed(&path)
                ));
            }
            // Go on after a failure, so that the other files are still made safe.
            Err(error) => failure = Some(error),
        }
    }
    // The record of the crash stays. The run's flags may have guarded more files, and the next run looks for those.
    failure.map_or(Ok(125), |error| Err(error.into()))
}
