//! Isolation on macOS, where the command runs under a generated Seatbelt profile. Init stays outside the profile. When
//! the command or the launcher exits, init kills every process of the box that it can find.

mod profile;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Policy, Service};
use rustix::process::Signal;

#[cfg(any(test, feature = "fuzz"))]
pub use self::profile::fuzz;
use self::profile::{Inputs, Profile};
use super::init::{Command, Init, InitHooks};
use super::no_namespaces::RunSetup;
use super::{Error, Launch, Plan, PlanSummary, ProfileError, Starting, processes};

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

struct SeatbeltPlan {
    setup: RunSetup,
    summary: PlanSummary,
}

pub fn plan(policy: &Policy, scratch: &Path) -> Result<impl Plan + use<>, Error> {
    // Seatbelt profiles can't be nested, and sandbox-exec would report that only by its exit status.
    if std::env::var_os("RALPH_BOX").is_some() {
        return Err(Error::Confine {
            layer: "Seatbelt",
            cause: "this is a box already, and profiles do not nest".into(),
        });
    }
    if policy.trace {
        return Err(Error::Requires("--trace", "Linux"));
    }
    let setup = RunSetup::new(policy, scratch)?;
    Ok(SeatbeltPlan { summary: PlanSummary { mount_points: setup.mount_points(), ..PlanSummary::default() }, setup })
}

/// Returns the profile that a run would get, with example values for the run's folder, port and terminal.
pub fn example(policy: &Policy, scratch: &Path) -> Result<String, Error> {
    let (temp, generated) = (scratch.join("RUN/t"), scratch.join("RUN/etc"));
    Ok(generate(policy, &temp, &generated, 61080, Some("/dev/ttys000".as_ref()))?.to_string())
}

fn generate(
    policy: &Policy,
    temp: &Path,
    generated: &Path,
    proxy_port: u16,
    tty: Option<&Path>,
) -> Result<Profile, ProfileError> {
    let [keychain, trustd] = [Service::Keychain, Service::Trustd].map(|service| policy.services.contains(&service));
    profile::generate(&Inputs { policy, temp, generated, proxy_port, tty, keychain, trustd })
}

impl Plan for SeatbeltPlan {
    fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error> {
        let RunSetup { temp, generated, proxy_port, command, .. } = &self.setup;
        self.setup.launch(policy, &launch, |init: Init<'_>, _, tty: Option<PathBuf>| {
            let profile = generate(policy, temp, generated, *proxy_port, tty.as_deref())?;
            let wrapped = Command { arguments: wrap(&profile, &command.arguments), ..command.clone() };
            init.report_ready()?;
            // sandbox-exec applies the profile, and runs nothing if it can't.
            let child = init.start(|| Ok((wrapped, || Ok(()))))?;
            init.run_until_exit(child, &mut SeatbeltHooks)
        })
    }
}

/// Builds the sandbox-exec command line. A shell executes the command, without parsing it, so that a missing program
/// gives status 127 and not one of sandbox-exec's own.
fn wrap(profile: &Profile, command: &[OsString]) -> Vec<OsString> {
    let mut arguments = vec![SANDBOX_EXEC.into(), "-p".into(), profile.text.clone().into()];
    for (name, value) in &profile.parameters {
        arguments.extend(["-D".into(), [name.as_ref(), "=".as_ref(), value.as_os_str()].into_iter().collect()]);
    }
    arguments.extend(["--", "/bin/sh", "-c", r#"exec -- "$@""#, "ralph-box"].map(OsString::from));
    arguments.extend_from_slice(command);
    arguments
}

struct SeatbeltHooks;

impl InitHooks for SeatbeltHooks {
    fn after_fork(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn signal_all(&self, signal: Signal) {
        processes::signal_box(signal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_the_command_are_passed_as_arguments_of_their_own() {
        let profile = Profile { text: "(version 1)".into(), parameters: vec![("P0".into(), "/a b=\"c".into())] };
        let arguments = wrap(&profile, &["-x".into(), "$(y)".into()]);
        assert_eq!(arguments[..6], [SANDBOX_EXEC, "-p", "(version 1)", "-D", "P0=/a b=\"c", "--"]);
        assert_eq!(arguments[arguments.len() - 2..], ["-x", "$(y)"]);
    }
}
