//! The few tests that need no made-up machine, for systems that can't build one.

use std::process::{Command, ExitCode, Output};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};

pub fn main() -> ExitCode {
    let tests: [(&str, fn()); 3] = [
        ("doctor_finds_every_promise_held", doctor_finds_every_promise_held),
        ("the_exit_status_is_the_commands_own", the_exit_status_is_the_commands_own),
        ("the_seatbelt_profile_denies_by_default", the_seatbelt_profile_denies_by_default),
    ];
    let trials = tests.map(|(name, body)| {
        Trial::test(format!("portable::{name}"), move || {
            body();
            Ok(())
        })
    });
    eprintln!("Only the portable tests run here. The rest of the suite is for Linux.");
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

/// Runs ralph-box in an empty project in a made-up home, and asserts its exit status.
#[track_caller]
fn run(args: &[&str], status: i32) -> Output {
    let home = tempfile::tempdir().unwrap();
    let project = home.path().join("project");
    fs::create_dir(&project).unwrap();
    let binary = env::var_os("RALPH_BOX_BIN").unwrap_or(env!("CARGO_BIN_EXE_ralph-box").into());
    let mut command = Command::new(fs::canonicalize(binary).unwrap());
    command.args(args).current_dir(project).env_clear().env("HOME", home.path()).env("PATH", "/usr/bin:/bin");
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    output
}

fn doctor_finds_every_promise_held() {
    run(&["doctor"], 0);
}

fn the_exit_status_is_the_commands_own() {
    assert_eq!(run(&["-c", "echo ran; exit 42"], 42).stdout, b"ran\n");
}

fn the_seatbelt_profile_denies_by_default() {
    assert!(String::from_utf8_lossy(&run(&["policy", "--seatbelt"], 0).stdout).contains("(deny default"));
}
