//! Runs Apple's sandbox-exec, which applies a profile and runs nothing if it can't.

use std::ffi::OsString;
use std::path::Path;

use super::profile::Profile;
use crate::Error;

pub const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";
/// Its statuses for a profile that does not compile, and for one that it may not apply, as in another sandbox.
const OWN_FAILURES: [u8; 2] = [65, 71];

/// Builds the command line. A shell executes the command, without parsing it, so that a missing program gives status 127
/// and not one of sandbox-exec's own.
pub fn wrap(program: &Path, profile: &Profile, command: &[OsString]) -> Vec<OsString> {
    let mut arguments = vec![program.into(), "-p".into(), profile.text.clone().into()];
    for (name, value) in &profile.parameters {
        arguments.extend(["-D".into(), [name.as_ref(), "=".as_ref(), value.as_os_str()].into_iter().collect()]);
    }
    arguments.extend(["--", "/bin/sh", "-c", r#"exec -- "$@""#, "ralph-box"].map(OsString::from));
    arguments.extend_from_slice(command);
    arguments
}

/// Fails if `status` was sandbox-exec's own. A command can exit with the same, so this tries the profile with no command.
pub fn check_status(program: &Path, profile: &Profile, status: u8) -> Result<(), Error> {
    let trial =
        || std::process::Command::new(program).args(&wrap(program, profile, &[])[1..]).env_clear().output().ok();
    let failed =
        OWN_FAILURES.contains(&status).then(trial).flatten().filter(|it| it.status.code() == Some(status.into()));
    let cause =
        failed.map(|output| String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default().to_owned());
    cause.map_or(Ok(()), |cause| Err(Error::Rejected(cause)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile() -> Profile {
        Profile { text: "(version 1)".into(), parameters: vec![("P0".into(), "/a b=\"c".into())] }
    }

    #[test]
    fn paths_and_the_command_are_passed_as_arguments_of_their_own() {
        let arguments = wrap(SANDBOX_EXEC.as_ref(), &profile(), &["-x".into(), "$(y)".into()]);
        assert_eq!(arguments[..6], [SANDBOX_EXEC, "-p", "(version 1)", "-D", "P0=/a b=\"c", "--"]);
        assert_eq!(arguments[arguments.len() - 2..], ["-x", "$(y)"]);
    }

    #[test]
    fn a_rejected_profile_is_our_error_and_the_same_status_of_a_command_is_not() {
        let rejecting = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/seatbelt/profile/tests/rejecting.sh");
        let error = check_status(&rejecting, &profile(), 65).unwrap_err();
        assert!(error.status() == 125 && error.to_string().contains("unbound variable"), "{error}");
        assert!(check_status(&rejecting, &profile(), 1).is_ok());
        assert!(check_status("/usr/bin/true".as_ref(), &profile(), 65).is_ok());
    }
}
