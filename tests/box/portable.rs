//! The few tests that need no made-up machine, for systems that can't build one.

use std::process::{Command, ExitCode, Output};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};

pub fn main() -> ExitCode {
    let tests: [(&str, fn()); 6] = [
        ("doctor_finds_every_promise_held", doctor_finds_every_promise_held),
        ("the_exit_status_is_the_commands_own", the_exit_status_is_the_commands_own),
        ("the_seatbelt_profile_denies_by_default", the_seatbelt_profile_denies_by_default),
        ("every_switch_and_many_hidden_files_compile", every_switch_and_many_hidden_files_compile),
        ("a_failed_run_names_the_flag", a_failed_run_names_the_flag),
        ("a_server_needs_a_declared_port_or_the_switch", a_server_needs_a_declared_port_or_the_switch),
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
    run_with_files(&[], args, status)
}

#[track_caller]
fn run_with_files(names: &[String], args: &[&str], status: i32) -> Output {
    let home = tempfile::tempdir().unwrap();
    let project = home.path().join("project");
    fs::create_dir(&project).unwrap();
    names.iter().for_each(|name| fs::write(project.join(name), "text").unwrap());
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

fn every_switch_and_many_hidden_files_compile() {
    let switches = ["keychain", "trustd", "localhost", "shared-memory", "preferences", "parent-folders"];
    let flags: Vec<&str> = switches.iter().flat_map(|switch| ["--macos-allow", switch]).collect();
    let hidden: Vec<String> = (0..300).map(|number| format!("{number}.pem")).collect();
    run_with_files(&hidden, &[&flags[..], &["-c", "! cat 299.pem && touch new"]].concat(), 0);
}

fn a_failed_run_names_the_flag() {
    let stderr = run(&["-c", "touch /tmp/ralph-box-test"], 1).stderr;
    assert!(String::from_utf8_lossy(&stderr).contains("--rw /tmp"));
}

fn a_server_needs_a_declared_port_or_the_switch() {
    let script = "nc -l 127.0.0.1 47613 >/dev/null & sleep 1; nc -z 127.0.0.1 47613";
    run(&["-c", script], 1);
    run(&["--publish", "47613", "-c", script], 0);
    run(&["--macos-allow", "localhost", "-c", script], 0);
}
