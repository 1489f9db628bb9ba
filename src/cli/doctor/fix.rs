//! `doctor --fix`: installs the AppArmor profile that lets this binary use namespaces. It changes no setting that applies
//! to other programs.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use sandbox::UsernsError;

use super::Error;
use super::apparmor::{apparmor_profile, profile_name};
use super::fixture::Fixture;
use crate::cli::say;
use crate::report;
use crate::resolve::{self, HostEnv, system_program};

/// Returns the exit status, which is 0 if the machine then has its strongest backend.
pub fn run(fixture: &Fixture, binary: &Path, host_env: &HostEnv) -> Result<u8, crate::cli::Error> {
    // AppArmor lets root use namespaces, so root would find nothing to fix.
    if rustix::process::geteuid().is_root() && host_env.variable("SUDO_USER").is_some() {
        return Err(Error::UnderSudo.into());
    }
    let try_start = || fixture.try_start(if cfg!(target_os = "macos") { "auto" } else { "full" });
    let Err(problem) = try_start() else {
        say("There is nothing to fix: boxes have this system's strongest isolation.");
        return Ok(0);
    };
    if !problem.ends_with(&UsernsError::AppArmor.to_string()) {
        say(format_args!("Nothing was changed, since the cause is not AppArmor: {problem}"));
        return Ok(1);
    }
    if resolve::can_box_write(binary, host_env)? {
        return Err(Error::WritableBinary(host_env.typed(binary)).into());
    }
    install_profile(binary)?;
    let outcome = try_start();
    match &outcome {
        Ok(()) => say("Boxes now have full isolation."),
        Err(problem) => {
            let cause = problem.split("; ").next().unwrap_or_default();
            say(format_args!(
                "The profile is loaded, but {cause}. To see what AppArmor denied: sudo journalctl -k -g apparmor"
            ));
        }
    }
    Ok(u8::from(outcome.is_err()))
}

fn install_profile(binary: &Path) -> Result<(), Error> {
    let name = profile_name(binary);
    let (profile, file) = (apparmor_profile(&name, binary).ok_or(Error::OddPath)?, format!("/etc/apparmor.d/{name}"));
    let find = |name| system_program(name).ok_or(Error::Lacks(name));
    let sudo = (!rustix::process::geteuid().is_root()).then(|| find("sudo")).transpose()?;
    // Loading comes first, so that a profile which this AppArmor refuses is not left to fail at the next boot.
    let steps = [(find("apparmor_parser")?, &["--replace", "--skip-cache"][..]), (find("tee")?, &[file.as_str()])];
    say(format_args!("This profile will be loaded and written to {file}, through sudo. Nothing else changes."));
    say("");
    profile.lines().for_each(|line| say(format!("    {line}").trim_end()));
    say("");
    for (program, arguments) in steps {
        let mut command = Command::new(sudo.as_ref().unwrap_or(&program));
        command.args(sudo.as_ref().map(|_| &program)).args(arguments).current_dir("/");
        let ended = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().and_then(|mut child| {
            // If the write fails, the program has ended early, and its status says more.
            let _ = child.stdin.take().map(|mut input| input.write_all(profile.as_bytes()));
            child.wait()
        });
        if !ended.as_ref().is_ok_and(|status| status.success()) {
            let how = ended.map_or_else(|cause| cause.to_string(), |status| status.to_string());
            return Err(Error::Step { program: report::typed(&program, "-".as_ref()), how });
        }
    }
    Ok(())
}
