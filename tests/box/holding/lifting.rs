//! `--guards git`, and `--rw` of a guarded path.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        guards_git_lets_other_files_through_and_names_them_in_one_line,
        guards_git_still_guards_hooks_and_config,
        rw_of_a_guarded_path_writes_straight_through,
        rw_of_a_guarded_folder_lifts_what_is_in_it_or_says_that_it_does_not,
    }
};

fn guards_git_lets_other_files_through_and_names_them_in_one_line() {
    commit_mine(&[TASKS, MCP, SKILL]);
    let change = format!("echo boxed | tee {TASKS} {MCP} >.envrc");
    ralph("--guards git").sh("true").ok().notes_nothing();
    ralph("--guards all").sh(&change).ok();
    assert_eq!([TASKS, MCP, ".envrc"].map(content), ["mine", "mine", ""]);
    trust("--discard");
    let mut inside = ralph("--guards git").session();
    inside.sh(&change).ok();
    assert_eq!([TASKS, MCP, ".envrc"].map(content), ["boxed"; 3]);
    inside.finish().notes(&[TASKS, MCP, ".envrc"]).lacks(SKILL);
    assert_eq!([TASKS, MCP, ".envrc"].map(content), ["boxed"; 3]);
}

fn guards_git_still_guards_hooks_and_config() {
    commit_mine(&[MCP]);
    let change = format!("echo boxed | tee {HOOK} >{MCP}; git config alias.c '!true'");
    ralph("--guards git").sh(&change).ok().mentions(&["pre-commit"]);
    assert!(!exists(HOOK) && !host_config().contains("alias"));
    assert_eq!(read(MCP), "boxed");
}

fn rw_of_a_guarded_path_writes_straight_through() {
    commit_mine(&[TASKS, MCP, SKILL]);
    let mut inside = ralph(&format!("--rw {TASKS} --rw {MCP} --rw .envrc --rw .git/hooks --rw .git/config")).session();
    inside.sh(&format!("echo boxed | tee {TASKS} {MCP} .envrc >{HOOK}; git config alias.c status")).ok();
    assert_eq!([TASKS, MCP, ".envrc", HOOK].map(read), ["boxed"; 4]);
    assert!(host_config().contains("alias.c"));
    inside.sh(&format!("echo boxed >{SKILL}")).ok();
    inside.finish().mentions(&[".claude/skills"]).lacks(MCP);
    assert_eq!([TASKS, MCP, ".envrc", HOOK, SKILL].map(read), ["boxed", "boxed", "boxed", "boxed", "mine"]);
}

fn rw_of_a_guarded_folder_lifts_what_is_in_it_or_says_that_it_does_not() {
    commit_mine(&[SKILL]);
    let run = ralph("--rw .claude").sh(&format!("echo boxed >{SKILL}")).ok();
    if read(SKILL) == "boxed" {
        run.notes_nothing();
    } else {
        run.mentions(&[".claude/skills", "--rw"]);
    }
}
