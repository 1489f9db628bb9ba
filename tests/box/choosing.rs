//! `--isolation auto` on machines that forbid namespaces.

use crate::claude::assert_works_and_is_contained;
use crate::support::*;
use crate::systems::forbidden_by_apparmor;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_normal_launch_has_full_isolation_and_only_names_a_secret_once,
        a_quota_of_zero_falls_back,
        a_failed_run_in_the_fallback_names_the_flags_for_the_temp_folders,
        a_refused_fresh_proc_falls_back,
        the_fallback_names_exposed_secrets_unless_it_works_in_a_copy,
        a_rule_that_the_fallback_cannot_enforce_refuses_the_run,
    }
    [Strace] => {
        a_refused_clone_falls_back,
        a_late_refusal_falls_back_and_gives_the_apparmor_command,
        a_mount_that_fails_on_a_project_path_does_not_fall_back,
        with_neither_landlock_nor_namespaces_nothing_runs,
    }
    [Claude, Curl, Git, Hosts] => {
        real_claude_completes_a_turn_where_namespaces_are_forbidden,
    }
};

/// `forbid` makes namespaces unavailable. Asserts that `auto` then falls back to Landlock and still confines the
/// command, and that `full` refuses to run.
#[track_caller]
fn assert_falls_back(forbid: fn(Launch) -> Launch, cause: &str, fix: &str) {
    plant(&["/home/outside/file"]);
    for flags in ["", "-q", "--isolation auto"] {
        let run = forbid(ralph(flags)).sh("echo once >>runs; ! cat /home/outside/file 2>&1").ok().leaks_nothing();
        let run = run.notes(&["landlock backend", fix]).notes(&["can read the project's secrets", "--copy"]);
        assert_eq!(run.stderr.lines().count(), 2);
    }
    assert_eq!(read("runs"), "once\nonce\nonce");
    forbid(ralph("--isolation full")).refuses(&[cause, fix]);
}

fn a_normal_launch_has_full_isolation_and_only_names_a_secret_once() {
    assert_eq!(boxed("true").ok().stderr, "");
    plant(&[".env"]);
    assert_eq!(boxed("cat .env").ok().leaks_nothing().notes(&["hid .env"]).stderr.lines().count(), 1);
    assert_eq!(boxed("cat .env").ok().leaks_nothing().stderr, "");
}

fn a_quota_of_zero_falls_back() {
    assert_falls_back(Launch::with_no_namespace_quota, "cannot create namespaces", "user.max_user_namespaces");
    let no_network = ralph("").in_nested_namespace("echo 0 >/proc/sys/user/max_net_namespaces");
    no_network.sh("true").ok().notes(&["user.max_net_namespaces"]);
    ralph("--isolation landlock").with_no_namespace_quota().sh("true").ok().notes_nothing();
}

fn a_failed_run_in_the_fallback_names_the_flags_for_the_temp_folders() {
    let fallback = |flags: &str| ralph(flags).with_no_namespace_quota();
    for (flag, attempt) in [("--rw /tmp", "touch /tmp/a"), ("--rw /dev/shm", "mkdir /dev/shm/a")] {
        fallback("").sh(attempt).fails().notes(&[flag]);
        fallback("--trace").sh(attempt).fails().notes(&[flag]);
        assert_eq!(fallback(flag).sh(attempt).ok().notices().len(), 2);
    }
    assert_eq!(fallback("--rw /tmp --rw /dev/shm").sh("false").fails().notices().len(), 2);
}

fn a_refused_clone_falls_back() {
    // strace runs without -f, so that only the launcher's first clone fails.
    let forbid = |launch: Launch| launch.under(&["strace", "-o", "/dev/null", "-e", "inject=clone:error=EPERM:when=1"]);
    assert_falls_back(forbid, "cannot create namespaces", "outside the container");
}

fn a_late_refusal_falls_back_and_gives_the_apparmor_command() {
    assert_falls_back(forbidden_by_apparmor, "cannot mount", ": ralph-box doctor --fix");
    let notice = forbidden_by_apparmor(ralph("")).sh("true").ok().stderr;
    assert!(notice.lines().all(|line| line.len() <= 130), "{notice}");
}

fn a_refused_fresh_proc_falls_back() {
    // As in a container, the kernel refuses to mount a fresh /proc when part of the old one is hidden by a mount.
    let forbid = |launch: Launch| launch.in_nested_namespace("mount --bind /dev/null /proc/uptime");
    assert_falls_back(forbid, "cannot mount a fresh /proc", "outside the container");
}

fn a_mount_that_fails_on_a_project_path_does_not_fall_back() {
    ralph("").under(&["strace", "-f", "-o", "/home/outside/trace", "-e", "open_tree"]).exec(&["true"]).ok();
    let failing = |nth| ralph("").with_fault(&format!("open_tree:error=EPERM:when={nth}"));
    let calls = read("/home/outside/trace").matches("open_tree(").count();
    let is_projects = |&nth: &usize| failing(nth).exec(&["true"]).stderr.contains(PROJECT);
    failing((1..=calls).rfind(is_projects).unwrap()).refuses(&["cannot set up", PROJECT]);
    failing(1).sh("true").ok().notes(&["landlock backend"]);
}

fn with_neither_landlock_nor_namespaces_nothing_runs() {
    ralph("").with_fault("landlock_create_ruleset,clone:error=ENOSYS").refuses(&["namespace", "promise", "Landlock"]);
}

fn the_fallback_names_exposed_secrets_unless_it_works_in_a_copy() {
    plant(&[".env"]);
    let run = ralph("-q").with_no_namespace_quota().sh("true").ok().notes(&["can read .env,", "--copy"]);
    assert_eq!(run.notices().len(), 2);
    ralph("--copy").with_no_namespace_quota().sh("cat .env").fails().notes(&["forbidden"]).lacks("can read");
}

fn a_rule_that_the_fallback_cannot_enforce_refuses_the_run() {
    plant(&["private"]);
    for flags in ["--deny private", "--ro private"] {
        ralph(flags).with_no_namespace_quota().refuses(&["can't enforce", "private", "user.max_user_namespaces"]);
    }
}

fn real_claude_completes_a_turn_where_namespaces_are_forbidden() {
    assert_works_and_is_contained(ralph("").with_no_namespace_quota(), true).notes(&["forbidden", "landlock backend"]);
}
