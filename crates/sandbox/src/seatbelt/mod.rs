//! Isolation on macOS: the command runs under a generated Seatbelt profile. Init stays outside it, and ends what it
//! can find of the box when the command or the launcher ends.

mod profile;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Policy, Service};
use rustix::process::Signal;

#[cfg(any(test, feature = "fuzz"))]
pub use self::profile::fuzz;
use self::profile::{Inputs, Profile};
use super::init::{Command, Init, Isolation};
use super::no_namespaces::Layout;
use super::{Error, Launch, Plan, PlanSummary, ProfileError, Starting, processes};

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

struct SeatbeltPlan {
    layout: Layout,
    summary: PlanSummary,
}

pub fn plan(policy: &Policy, scratch: &Path) -> Result<impl Plan + use<>, Error> {
    // Seatbelt does not nest, and sandbox-exec would say so only by its exit status.
    if std::env::var_os("RALPH_BOX").is_some() {
        return Err(Error::Confine {
            layer: "Seatbelt",
            cause: "this is a box already, and profiles do not nest".into(),
        });
    }
    if policy.trace {
        return Err(Error::Lacks("--trace", "Linux"));
    }
    let layout = Layout::new(policy, scratch)?;
    Ok(SeatbeltPlan { summary: PlanSummary { mount_points: layout.mount_points(), ..PlanSummary::default() }, layout })
}

/// The profile that a run would get, with examples for what only a run has.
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
        let Layout { temp, generated, proxy_port, command, .. } = &self.layout;
        self.layout.launch(policy, &launch, |init: Init<'_>, _, tty: Option<PathBuf>| {
            let profile = generate(policy, temp, generated, *proxy_port, tty.as_deref())?;
            let wrapped = Command { arguments: wrap(&profile, &command.arguments), ..command.clone() };
            init.announce()?;
            // sandbox-exec applies the profile, and runs nothing if it can't.
            let child = init.start(|| Ok((wrapped, || Ok(()))))?;
            init.attend(child, &mut Seatbelt)
        })
    }
}

/// The shell finds the command, so that a missing one gives 127 and not sandbox-exec's own status. It parses none of it.
fn wrap(profile: &Profile, command: &[OsString]) -> Vec<OsString> {
    let mut words = vec![SANDBOX_EXEC.into(), "-p".into(), profile.text.clone().into()];
    for (name, value) in &profile.parameters {
        words.extend(["-D".into(), [name.as_ref(), "=".as_ref(), value.as_os_str()].into_iter().collect()]);
    }
    words.extend(["--", "/bin/sh", "-c", r#"exec -- "$@""#, "ralph-box"].map(OsString::from));
    words.extend_from_slice(command);
    words
}

struct Seatbelt;

impl Isolation for Seatbelt {
    fn settle(&mut self) -> Result<(), Error> {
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
    fn paths_and_the_command_are_passed_as_words_of_their_own() {
        let profile = Profile { text: "(version 1)".into(), parameters: vec![("P0".into(), "/a b=\"c".into())] };
        let words = wrap(&profile, &["-x".into(), "$(y)".into()]);
        assert_eq!(words[..6], [SANDBOX_EXEC, "-p", "(version 1)", "-D", "P0=/a b=\"c", "--"]);
        assert_eq!(words[words.len() - 2..], ["-x", "$(y)"]);
    }
}
