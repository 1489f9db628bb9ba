//! What a held change looks like, from the box and from the host.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_held_change_is_named_at_once_and_at_the_end,
        later_runs_see_held_changes_and_say_nothing,
        another_project_does_not_see_held_changes,
        a_change_of_mode_is_held,
        a_box_can_make_a_skill_and_it_is_held,
        a_new_guarded_file_has_a_placeholder_only_while_a_box_runs,
        after_a_pull_the_hosts_status_shows_what_is_held,
        a_new_commit_that_changes_a_guarded_file_is_named,
        a_change_that_the_box_takes_back_is_no_longer_held,
        private_settings_are_named_once_and_taken_only_by_path,
        a_planted_hook_runs_in_the_box_only,
        two_boxes_at_once_both_have_their_changes_held,
        the_files_of_other_agents_and_of_mise_are_held,
    }
};

fn a_held_change_is_named_at_once_and_at_the_end() {
    commit_mine(&[TASKS, MCP]);
    let mut inside = ralph("").session();
    for path in [TASKS, MCP] {
        inside.sh(&format!("echo boxed >{path}; cat {path}")).prints("boxed");
        wait_until_held(&inside, path);
        assert_eq!(read(path), "mine");
    }
    let before = inside.running.stderr().len();
    let mut run = inside.finish();
    run.stderr.drain(..before);
    run.holds(TASKS).holds(MCP);
    host("git status -s").prints("");
}

fn later_runs_see_held_changes_and_say_nothing() {
    commit_mine(&[TASKS, MCP]);
    let paths = format!("{TASKS} {MCP} .envrc .vscode/launch.json {HOOK}");
    boxed(&format!("echo boxed | tee {paths}; git config alias.s status")).ok().holds("");
    for _ in 0..2 {
        boxed(&format!("cat {paths} | uniq -c; git config alias.s")).prints("5 boxed\nstatus").notes_nothing();
    }
    assert_eq!([TASKS, MCP].map(read), ["mine"; 2]);
    assert!(![".envrc", ".vscode/launch.json", HOOK].into_iter().any(exists));
}

fn another_project_does_not_see_held_changes() {
    commit_mine(&[TASKS]);
    host("git clone -q . ~/other");
    boxed(&format!("echo boxed >{TASKS}")).ok().holds(TASKS);
    ralph("").in_folder("~/other").sh(&format!("cat {TASKS}")).prints("mine");
    ralph("trust --show").in_folder("~/other").run().ok().lacks("boxed");
    trust("--show").shows("+boxed");
}

fn a_change_of_mode_is_held() {
    commit_project();
    write(HOOK, "mine");
    boxed(&format!("chmod +x {HOOK}")).ok().holds(HOOK);
    host(&format!("test ! -x {HOOK}"));
    boxed(&format!("test -x {HOOK}")).ok();
    trust(HOOK);
    host(&format!("test -x {HOOK}"));
}

fn a_box_can_make_a_skill_and_it_is_held() {
    commit_project();
    boxed(&format!("mkdir -p .claude/skills/a; echo hi >{SKILL}; cat {SKILL}")).prints("hi").holds(".claude/skills");
    assert!(!exists(SKILL));
    boxed(&format!("cat {SKILL}")).prints("hi");
    trust(SKILL);
    assert_eq!(read(SKILL), "hi");
    boxed("mkdir -p .claude/skills/d; echo hi >.claude/skills/d/SKILL.md").ok().holds(".claude/skills");
    host("find .claude -type f").prints(SKILL);
}

fn a_new_guarded_file_has_a_placeholder_only_while_a_box_runs() {
    commit_project();
    let mut inside = ralph("").session();
    assert!(!exists(".envrc"));
    inside.sh("echo boxed >.envrc").ok();
    wait_until_held(&inside, ".envrc");
    assert_eq!([".envrc", ".envrc.quarantined"].map(content), ["", "boxed"]);
    inside.sh("cat .envrc; git status -s").prints("boxed\n?? .envrc");
    inside.finish();
    assert!(!exists(".envrc"));
    let mut inside = ralph("").session();
    inside.sh("cat .envrc").prints("boxed");
    assert_eq!(content(".envrc"), "");
    inside.finish();
    assert!(!exists(".envrc"));
    host("git status -s").prints("");
}

fn after_a_pull_the_hosts_status_shows_what_is_held() {
    commit_mine(&[TASKS, MCP, "main.txt"]);
    let launch = add_origin();
    teammate_pushes(&format!("echo theirs | tee {TASKS} {MCP} >main.txt"));
    launch.sh("git pull -q; git status -s").prints("").holds(TASKS).holds(MCP);
    host("git diff --name-only").prints(&format!("{MCP}\n{TASKS}"));
    assert_eq!([TASKS, MCP, "main.txt"].map(read), ["mine", "mine", "theirs"]);
    launch.sh("git status -s").prints("");
    trust(&format!("{TASKS} {MCP}"));
    host("git status -s").prints("");
}

fn a_new_commit_that_changes_a_guarded_file_is_named() {
    commit_mine(&[TASKS]);
    let commit = |name: &str, path: &str| {
        boxed(&format!("git switch -qc {name}; echo boxed >{path}; git commit -qam {name}; git switch -q main")).ok()
    };
    commit("plain", "README").notes_nothing();
    commit("guarded", TASKS).mentions(&["commit", TASKS]);
}

fn a_change_that_the_box_takes_back_is_no_longer_held() {
    commit_mine(&[TASKS, MCP]);
    boxed(&format!("echo boxed | tee {TASKS} >{MCP}")).ok().holds(TASKS);
    trust("--show").shows("+boxed");
    boxed("git checkout -q -- .").ok().lacks("held");
    trust("--show").lacks(TASKS).lacks(MCP);
}

fn private_settings_are_named_once_and_taken_only_by_path() {
    const PRIVATE: &str = ".claude/settings.local.json";
    commit_mine(&[".claude/settings.json"]);
    let save = |text: &str| boxed(&format!("echo {text} >{PRIVATE}.tmp; mv {PRIVATE}.tmp {PRIVATE}")).ok();
    save("first").holds(PRIVATE);
    save("second").notes_nothing();
    trust("--show");
    trust("");
    trust("");
    assert!(!exists(PRIVATE));
    boxed(&format!("cat {PRIVATE}")).prints("second");
    trust(PRIVATE).shows(&format!("Trusted {PRIVATE}"));
    assert_eq!(read(PRIVATE), "second");
}

fn a_planted_hook_runs_in_the_box_only() {
    commit_project();
    let commit = "git commit -qm work --allow-empty";
    let mut inside = ralph("").session();
    inside.sh(&format!("printf '#!/bin/sh\\ntouch ran\\n' >{HOOK}; chmod +x {HOOK}; {commit}; rm ran")).ok();
    host(&format!("{commit}; test ! -e ran"));
    inside.finish().holds(HOOK);
    host(&format!("{commit}; test ! -e ran"));
}

fn two_boxes_at_once_both_have_their_changes_held() {
    commit_mine(&[TASKS, MCP, SKILL]);
    let (mut first, mut second) = (ralph("").session(), ralph("").session());
    first.sh(&format!("echo first >{TASKS}; echo first >.envrc")).ok();
    second.sh(&format!("echo second >{SKILL}")).ok();
    wait_until_held(&second, SKILL);
    first.finish().holds(TASKS);
    second.sh(&format!("echo second >{MCP}; cat {SKILL}")).prints("second");
    wait_until_held(&second, MCP);
    assert_eq!([TASKS, MCP, SKILL, ".envrc"].map(content), ["mine", "mine", "mine", ""]);
    second.finish();
    assert!(!exists(".envrc"));
    boxed(&format!("cat {TASKS} .envrc {SKILL} {MCP}")).prints("first\nfirst\nsecond\nsecond");
    host("git status -s").prints("");
}

fn the_files_of_other_agents_and_of_mise_are_held() {
    let paths = [
        "mise.toml",
        "tui.json",
        "crush.json",
        ".crushrc",
        ".opencode/package.json",
        ".agents/plugins/a/hooks/hooks.json",
        ".agents/skills/a/SKILL.md",
        ".gemini/skills/a/SKILL.md",
        ".github/hooks/a.json",
        ".pi/settings.json",
        ".claude/scheduled_tasks.json",
    ];
    commit_mine(&paths);
    boxed(&format!("echo boxed | tee README {}", paths.join(" "))).ok().holds("");
    host("git diff --name-only").prints("README");
}
