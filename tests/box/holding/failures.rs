//! If the launcher fails while it holds changes, the user loses nothing and the host does not get the box's change.

use super::*;
use crate::support::small_disk::{Room, SmallDisk};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_file_that_the_box_removed_is_back_after_the_launcher_is_killed,
        held_changes_outlast_a_killed_launcher_and_placeholders_do_not,
        a_commit_of_the_box_is_not_the_users_after_the_project_is_renamed_during_the_run,
        with_the_state_on_a_full_disk_the_host_keeps_its_files,
    }
    [Git, Strace] => {
        without_inotify_the_host_keeps_its_files,
    }
};

pub const ON_EACH_BACKEND: &[Group] = tests! {
    [Git] => {
        guards_follow_a_renamed_project_or_the_box_ends,
    }
    [Git, Python] => {
        a_long_chain_of_common_directories_does_not_stop_the_sweep,
    }
};

fn kill(inside: Session) {
    inside.running.signal(Signal::KILL);
    inside.running.finish();
    eventually("the box's end", || count_launchers() == 0);
}

fn a_file_that_the_box_removed_is_back_after_the_launcher_is_killed() {
    commit_mine(&[TASKS, MCP]);
    // Git has no copy of these.
    host(&format!("echo edited | tee {TASKS} >{MCP}"));
    let mut inside = ralph("").session();
    inside.sh(&format!("rm {TASKS} {MCP}; test ! -e {MCP}")).ok();
    kill(inside);
    boxed("true").ok();
    assert_eq!([TASKS, MCP].map(read), ["edited"; 2]);
}

fn held_changes_outlast_a_killed_launcher_and_placeholders_do_not() {
    commit_mine(&[TASKS]);
    let mut inside = ralph("").session();
    for path in [TASKS, ".envrc"] {
        inside.sh(&format!("echo boxed >{path}")).ok();
        wait_until_held(&inside, path);
    }
    kill(inside);
    assert_eq!([TASKS, ".envrc"].map(content), ["mine", ""]);
    boxed(&format!("cat {TASKS} .envrc")).prints("boxed\nboxed");
    assert!(!exists(".envrc"));
    assert_eq!(read(TASKS), "mine");
}

/// Tries every kind of change, and leaves `README` changed to show that it ran.
fn try_changes() -> String {
    format!(
        "set +e; for f in {TASKS} .envrc {HOOK}; do echo boxed >$f; done; rm {MCP}; echo boxed >{MCP}; rm {SKILL}
        git config alias.c '!true'; echo boxed >README"
    )
}

#[track_caller]
fn assert_host_is_intact() {
    assert_eq!([TASKS, MCP, SKILL, "README"].map(read), ["mine", "mine", "mine", "boxed"]);
    assert!(!exists(".envrc") && !exists(HOOK) && !host_config().contains("alias"));
}

fn with_the_state_on_a_full_disk_the_host_keeps_its_files() {
    commit_mine(&[TASKS, MCP, SKILL]);
    let disk = SmallDisk::mount();
    for room in [Room::Blocks(0), Room::Files(0), Room::Blocks(2)] {
        disk.wipe();
        write("README", "first\n");
        let mut inside = disk.holds(ralph("")).session();
        disk.leave(room);
        inside.sh(&try_changes()).ok();
        assert!(!inside.running.finish().notices().is_empty(), "nothing was said with {room:?}");
        assert_host_is_intact();
        disk.free();
        disk.holds(ralph("")).sh("true").ok();
        assert_host_is_intact();
    }
}

fn without_inotify_the_host_keeps_its_files() {
    commit_mine(&[TASKS, MCP, SKILL]);
    let mut inside = ralph("").with_fault("inotify_init1:error=EMFILE").session();
    inside.sh(&try_changes()).ok();
    write(".vscode/launch.json", "saved");
    assert_eq!([TASKS, HOOK].map(content), ["mine", ""]);
    inside.finish().mentions(&[".envrc"]);
    assert_host_is_intact();
    assert_eq!(read(".vscode/launch.json"), "saved");
}

fn guards_follow_a_renamed_project_or_the_box_ends() {
    commit_mine(&[TASKS, MCP]);
    let running = ralph("").start(&format!(
        "until [ -e go ]; do sleep 0.02; done
        set +e; for f in {TASKS} .envrc {HOOK}; do echo boxed >$f; done; rm {MCP}; echo boxed >{MCP}; true"
    ));
    // The test's working directory moves with the project, so relative paths still lead into it.
    host("mv ~/project ~/renamed; touch go");
    assert!(!running.finish().notices().is_empty(), "nothing was said");
    assert_eq!([TASKS, MCP, ".envrc", HOOK].map(content), ["mine", "mine", "", ""]);
}

fn a_commit_of_the_box_is_not_the_users_after_the_project_is_renamed_during_the_run() {
    commit_mine(&[TASKS]);
    let mut inside = ralph("").session();
    inside.sh(&format!("git switch -qc boxed; echo boxed >{TASKS}; git commit -qam boxed; git switch -q main")).ok();
    host("mv ~/project ~/renamed");
    inside.running.finish();
    ralph("").in_folder("~/renamed").sh("git switch -q boxed").ok().holds(TASKS);
    assert_eq!(content(TASKS), "mine");
}

fn a_long_chain_of_common_directories_does_not_stop_the_sweep() {
    commit_project();
    let chain = r#"
from pathlib import Path
def link(folder, to):
    Path(folder).mkdir(parents=True)
    Path(folder, "HEAD").write_text("ref: refs/heads/main\n")
    Path(folder, "commondir").write_text(to + "\n")
for n in range(6000):
    link(f"build/d{n}", f"../d{n + 1}")
link("top", "../build/d0")
Path(".envrc").write_text("boxed")"#;
    ralph("").python(chain, "").ok().mentions(&["ralph-box trust"]);
    assert!(exists("build/d5999/HEAD") && !exists("top/commondir") && !exists(".envrc"));
    boxed("true").ok();
}
