//! Isolation on macOS, where the command runs under a generated Seatbelt profile. `profile` writes it, `sandbox_exec`
//! applies it, and `members` finds the processes that run under it.

#[cfg(target_os = "macos")]
pub(crate) mod backend;
#[cfg(any(target_os = "macos", test))]
mod members;
mod profile;
#[cfg(any(target_os = "macos", test))]
mod sandbox_exec;

use std::path::Path;

#[cfg(any(test, feature = "fuzz"))]
pub use self::profile::{fuzz, model};

/// Returns the profile that a run would get, with example values for the run's folder, port and terminal.
pub fn example(policy: &policy::Policy, scratch: &Path) -> Result<String, crate::Error> {
    let (temp, generated, tty) = (&scratch.join("RUN/t"), &scratch.join("RUN/etc"), Some("/dev/ttys000".as_ref()));
    let inputs =
        profile::Inputs { policy, run: "ralph-box.RUN", temp, generated, proxy_port: 61080, tty, streams: &[] };
    Ok(profile::generate(&inputs)?.to_string())
}
