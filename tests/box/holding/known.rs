//! Which content and which removals count as known, and so reach the host without review.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        content_from_a_branch_or_a_tag_of_the_users_is_known,
        content_that_the_host_had_in_this_run_is_known_but_not_in_the_next,
        content_is_known_only_at_its_own_path,
        a_commit_that_only_a_remote_branch_has_is_not_the_users,
        a_boxs_commit_is_not_the_users_in_a_later_run_until_trusted,
        a_replaced_object_does_not_make_content_known,
        a_removal_is_known_if_the_users_head_lacks_the_path,
        a_removal_is_held_if_head_has_the_path_or_is_the_boxs,
        unknown_content_after_a_removal_brings_the_hosts_version_back,
        hooks_are_never_known,
        the_project_file_is_never_known,
    }
};

fn content_from_a_branch_or_a_tag_of_the_users_is_known() {
    commit_mine(&[TASKS, MCP]);
    for name in ["branched", "tagged"] {
        branch(name, &format!("echo {name} | tee {TASKS} >{MCP}"));
    }
    host("git tag -am note v1 tagged; git branch -qD tagged");
    for text in ["branched", "tagged", "mine"] {
        boxed(&format!("echo {text} | tee {TASKS} >{MCP}")).ok().lacks("held");
        assert_eq!([TASKS, MCP].map(read), [text; 2]);
    }
    boxed(&format!("echo other >{TASKS}")).ok().holds(TASKS);
    assert_eq!(read(TASKS), "mine");
}

fn content_that_the_host_had_in_this_run_is_known_but_not_in_the_next() {
    commit_mine(&[TASKS]);
    let mut inside = ralph("").session();
    for text in ["first", "second"] {
        write(TASKS, &format!("{text}\n"));
        wait_until_box_has(&mut inside, TASKS, text);
    }
    inside.sh(&format!("echo first >{TASKS}")).ok();
    inside.finish().lacks("held");
    assert_eq!(read(TASKS), "first");
    boxed(&format!("echo second >{TASKS}")).ok().holds(TASKS);
    assert_eq!(read(TASKS), "first");
}

fn content_is_known_only_at_its_own_path() {
    commit_mine(&[TASKS]);
    branch("up", "echo up | tee notes >.vscode/launch.json");
    boxed(&format!("echo up | tee {TASKS} >.vscode/launch.json")).ok().holds(TASKS);
    assert_eq!([TASKS, ".vscode/launch.json"].map(read), ["mine", "up"]);
}

fn a_commit_that_only_a_remote_branch_has_is_not_the_users() {
    commit_mine(&[TASKS]);
    add_origin();
    teammate_pushes(&format!("echo theirs >{TASKS}"));
    let take = format!("git show origin/main:{TASKS} >{TASKS}");
    host("git fetch -q");
    boxed(&take).ok().holds(TASKS);
    assert_eq!(read(TASKS), "mine");
    trust("--discard");
    host("git branch -q reviewed origin/main");
    boxed(&take).ok().lacks("held");
    assert_eq!(read(TASKS), "theirs");
}

fn a_boxs_commit_is_not_the_users_in_a_later_run_until_trusted() {
    commit_mine(&[TASKS]);
    boxed(&format!("git switch -qc boxed; echo evil >{TASKS}; git commit -qam evil; git tag v1; git switch -q main"))
        .ok();
    boxed("true").ok();
    boxed("git switch -q boxed").ok().holds(TASKS);
    assert_eq!(read(TASKS), "mine");
    trust("--show");
    trust("");
    assert_eq!(read(TASKS), "evil");
    host("git switch -q main");
    boxed("git switch -q boxed").ok().lacks("held");
    assert_eq!(read(TASKS), "evil");
}

fn a_replaced_object_does_not_make_content_known() {
    commit_mine(&[TASKS, MCP]);
    branch("up", &format!("echo up | tee {TASKS} >{MCP}; echo other >{TASKS}"));
    boxed(&format!(
        r#"file() {{ echo .git/objects/$(echo $1 | sed 's|..|&/|'); }}
        good=$(git rev-parse up:{TASKS}); bad=$(echo evil | git hash-object -w --stdin)
        cp -f $(file $bad) $(file $good); git replace $good $bad
        echo evil >{TASKS}; echo up >{MCP}"#
    ))
    .ok()
    .holds(TASKS);
    assert_eq!([TASKS, MCP].map(read), ["mine", "up"]);
}

fn a_removal_is_known_if_the_users_head_lacks_the_path() {
    commit_mine(&[TASKS, MCP]);
    branch("without", &format!("git rm -q {TASKS} {MCP}"));
    boxed("git switch -q without").ok().notes_nothing();
    assert!(!exists(TASKS) && !exists(MCP));
    host("git status -s").prints("");
}

fn a_removal_is_held_if_head_has_the_path_or_is_the_boxs() {
    commit_mine(&[TASKS, MCP]);
    for removal in [format!("rm {TASKS} {MCP}"), format!("git rm -q {TASKS} {MCP}; git commit -qm gone")] {
        trust("--discard");
        boxed(&format!("{removal}; test ! -e {TASKS}; test ! -e {MCP}")).ok().holds(TASKS);
        assert_eq!([TASKS, MCP].map(read), ["mine"; 2]);
        boxed(&format!("test ! -e {TASKS}")).ok();
    }
    trust(TASKS);
    assert!(!exists(TASKS));
}

fn unknown_content_after_a_removal_brings_the_hosts_version_back() {
    commit_mine(&[TASKS, MCP, ".vscode/settings.json"]);
    branch("without", &format!("git rm -q {TASKS} {MCP}"));
    let mut inside = ralph("").session();
    inside.sh("git switch -q without").ok();
    eventually("the removals", || !exists(TASKS) && !exists(MCP));
    inside.sh(&format!("echo evil | tee {TASKS} >{MCP}")).ok();
    inside.finish().holds(TASKS).holds(MCP);
    assert_eq!([TASKS, MCP].map(read), ["mine"; 2]);
}

fn hooks_are_never_known() {
    commit_project();
    write_program(HOOK, "# first");
    let mut inside = ralph("").session();
    inside.sh(&format!("cp -p {HOOK} first")).ok();
    write_program(HOOK, "# second");
    wait_until_box_has(&mut inside, HOOK, "#!/bin/sh\n# second");
    inside.sh(&format!("cp -p first {HOOK}")).ok();
    inside.finish().holds(HOOK);
    assert!(read(HOOK).ends_with("second"));
    boxed(&format!("rm {HOOK}")).ok().holds(HOOK);
    assert!(read(HOOK).ends_with("second"));
    trust(HOOK);
    assert!(!exists(HOOK));
}

fn the_project_file_is_never_known() {
    const FILE: &str = ".ralph-box.toml";
    write(FILE, "# mine\n");
    commit_mine(&[MCP]);
    branch("up", &format!("echo '# up' | tee {FILE} >{MCP}"));
    boxed("git switch -q up; git status -s").prints("").holds(FILE);
    assert_eq!([FILE, MCP].map(read), ["# mine", "# up"]);
    trust(FILE);
    assert_eq!(read(FILE), "# up");
}
