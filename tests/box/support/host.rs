//! Helpers that change and inspect the test's machine from outside any box.

use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use super::{CANARY, HOME, Outcome, Running};

/// Shell text for the two ways in which editors replace the file `$f` with the content of `$f.new`.
pub const SAVES: [&str; 2] = ["mv $f.new $f", "rm $f; cat $f.new >$f; rm $f.new"];

pub fn expand(path: &str) -> PathBuf {
    match path.strip_prefix('~') {
        Some(rest) => format!("{HOME}{rest}").into(),
        None => path.into(),
    }
}

/// Replaces `~` in shell text with the path of the real home. Under Landlock, `~` would mean the private home.
pub fn in_real_home(script: &str) -> String {
    script.replace('~', HOME)
}

/// Where the project's private home is kept, once a box has run.
#[track_caller]
pub fn stored_home() -> String {
    host("echo ~/.local/state/ralph-box/projects/*/home").stdout.trim().into()
}

/// Writes a file, and makes its folders.
#[track_caller]
pub fn write(path: &str, content: &str) {
    let path = expand(path);
    fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).unwrap();
    fs::write(path, content).unwrap();
}

#[track_caller]
pub fn write_program(path: &str, script: &str) {
    write(path, &format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(expand(path), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Puts the canary in each file.
#[track_caller]
pub fn plant(paths: &[&str]) {
    for path in paths {
        write(path, CANARY);
    }
}

#[track_caller]
pub fn read(path: &str) -> String {
    fs::read_to_string(expand(path)).unwrap().trim().into()
}

/// Unlike `Path::exists`, this is true for a dangling link.
pub fn exists(path: &str) -> bool {
    expand(path).symlink_metadata().is_ok()
}

/// Runs `sh -e` on a script outside any box. It must succeed.
#[track_caller]
pub fn host(script: &str) -> Outcome {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).stdin(Stdio::null());
    Running::spawn(&mut shell).finish().ok()
}

/// Commits everything in the project, after making it a repository if it is not one yet.
#[track_caller]
pub fn commit_project() {
    write("README", "first\n");
    host("git init -q; git add -A; git commit -qm first");
}

/// Lists the path, type, mode and size of everything in `folders`.
#[track_caller]
pub fn listing(folders: &str) -> String {
    host(&format!("find {folders} -printf '%p %y %m %s\\n' | sort")).stdout
}

/// The number of live processes that have exactly these arguments.
pub fn count_processes(command_line: &str) -> usize {
    let wanted = command_line.replace(' ', "\0") + "\0";
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let lines = entries.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines.filter(|line| line == wanted.as_bytes()).count()
}

pub const SLOWDOWN: &str = "RALPH_BOX_TEST_SLOWDOWN";
pub const SEEDS: &str = "RALPH_BOX_TEST_SEEDS";
pub const SWEEP: &str = "RALPH_BOX_TEST_SWEEP";

/// The seeds that the environment asks for, or else `default`.
pub fn seeds(default: Range<u64>) -> Range<u64> {
    env::var(SEEDS).map_or(default, |text| {
        let (first, end) = text.split_once("..").expect("the seeds are FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

/// Returns `seconds`, multiplied by `SLOWDOWN` if that is set.
pub fn time_limit(seconds: u64) -> Duration {
    let factor = env::var(SLOWDOWN).map_or(1, |factor| factor.parse().expect("the slowdown is a whole number"));
    Duration::from_secs(seconds * factor)
}

#[track_caller]
pub fn within(seconds: u64, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + time_limit(seconds);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what:?}");
        sleep(Duration::from_millis(5));
    }
}

/// Waits until `condition` holds, with a limit that is generous enough for a busy machine.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(20, what, condition);
}

/// The number of live processes that run the launcher's binary. A box's init is one of them.
pub fn count_launchers() -> usize {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let states = entries.filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok());
    states.filter(|stat| stat.contains("(ralph-box") && !stat.contains(") Z ")).count()
}

/// Removes everything in a folder. A missing folder is not an error.
#[track_caller]
pub fn empty(folder: &str) {
    for path in fs::read_dir(expand(folder)).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }
}
