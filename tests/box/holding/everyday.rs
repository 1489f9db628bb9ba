//! Ordinary git commands that meet guarded files.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_merge_that_changes_a_guarded_file_finishes,
        a_rebase_over_a_guarded_file_keeps_the_branchs_own_work,
        a_commit_after_a_merge_keeps_the_merged_skill,
        an_old_tag_without_a_guarded_file_can_be_visited,
        bisect_finds_the_right_commit_across_a_guarded_file,
        a_modified_guarded_file_survives_stash_and_pop,
        push_u_records_the_upstream_on_both_sides,
        a_plain_push_of_a_new_branch_works,
        remote_add_and_branch_m_work,
        a_worktree_can_be_removed_in_the_same_run_or_the_next,
        a_nested_clone_can_be_removed_in_the_same_run_or_the_next,
        a_worktree_outside_the_grants_fails_or_is_explained,
        a_checkout_that_meets_a_read_only_root_is_explained,
    }
};

const LAUNCH: &str = ".vscode/launch.json";

fn with_branch_up() {
    commit_mine(&[LAUNCH, MCP, "main.txt"]);
    branch("up", &format!("echo up | tee {LAUNCH} {MCP} >main.txt"));
}

fn a_merge_that_changes_a_guarded_file_finishes() {
    with_branch_up();
    boxed("git merge -q --ff-only up; git status -s").prints("").notes_nothing();
    assert_eq!([LAUNCH, MCP, "main.txt"].map(read), ["up"; 3]);
    host("git status -s").prints("");
}

fn a_rebase_over_a_guarded_file_keeps_the_branchs_own_work() {
    with_branch_up();
    host("echo own >own; git add own; git commit -qm own");
    boxed("git rebase -q up; git status -s").prints("").lacks("held");
    assert_eq!([LAUNCH, MCP, "own"].map(read), ["up", "up", "own"]);
    host("git status -s; git log --format=%s").prints("own\nup\nfirst");
}

fn a_commit_after_a_merge_keeps_the_merged_skill() {
    commit_project();
    branch("up", &format!("mkdir -p .claude/skills/a; echo skill >{SKILL}"));
    boxed("git merge -q up; echo x >>README; git commit -qam fix").ok();
    host("git show --format= --name-status; git status -s").prints("M\tREADME");
    assert_eq!(read(SKILL), "skill");
}

fn an_old_tag_without_a_guarded_file_can_be_visited() {
    commit_project();
    host("git tag old");
    commit_mine(&[MCP, TASKS]);
    boxed(&format!(
        "git checkout -q old; test ! -e {MCP}; test ! -e {TASKS}; git status -s
        git checkout -q -; git status -s; git branch --show-current"
    ))
    .prints("main")
    .notes_nothing();
    assert_eq!([MCP, TASKS].map(read), ["mine"; 2]);
}

fn bisect_finds_the_right_commit_across_a_guarded_file() {
    commit_project();
    host(&format!(
        "git tag old
        for n in 1 2 3 4 5 6 7; do
            echo $n >number; test $n -lt 3 || echo $n >{MCP}; git add -A; git commit -qm $n
        done"
    ));
    boxed(&format!(
        "{{ git bisect start main old; git bisect run test ! -e {MCP}; }} >&2
        git log -1 --format=%s refs/bisect/bad; git bisect reset >&2; git status -s"
    ))
    .prints("3");
    assert_eq!(read(MCP), "7");
}

fn a_modified_guarded_file_survives_stash_and_pop() {
    commit_mine(&[LAUNCH, MCP]);
    host(&format!("echo edited | tee {LAUNCH} >{MCP}"));
    let mut inside = ralph("").session();
    inside.sh(&format!("git stash -q; cat {LAUNCH} {MCP}")).prints("mine\nmine");
    wait_until_host_has(LAUNCH, "mine");
    inside.sh("git stash pop -q").ok();
    inside.finish().lacks("held");
    assert_eq!([LAUNCH, MCP].map(read), ["edited"; 2]);
}

fn push_u_records_the_upstream_on_both_sides() {
    commit_project();
    add_origin().sh("git checkout -qb f; git push -qu origin HEAD; git pull -q").ok().notes_nothing();
    host("git rev-parse --abbrev-ref f@{upstream}").prints("origin/f");
}

fn a_plain_push_of_a_new_branch_works() {
    commit_project();
    add_origin().sh("git switch -qc f; git commit -qm new --allow-empty; git push -q").ok().notes_nothing();
    host(&format!("git -C {OUTSIDE}/origin.git log -1 --format=%s f")).prints("new");
}

fn remote_add_and_branch_m_work() {
    commit_project();
    let launch = add_origin();
    launch.sh("git branch -m trunk").ok().notes_nothing();
    host("git rev-parse --abbrev-ref trunk@{upstream}").prints("origin/main");
    launch.sh(&format!("git remote add fork {OUTSIDE}/origin.git; git fetch -q fork")).ok();
    launch.sh("git remote").prints("fork\norigin");
}

#[track_caller]
fn assert_removable(make: &str, remove: &str, folder: &str) {
    commit_mine(&[TASKS, MCP, SKILL]);
    boxed(&format!("{make}; test -s {folder}/{MCP}; {remove}; test ! -e {folder}")).ok();
    assert!(!exists(folder));
    boxed(make).ok();
    assert_eq!(read(&format!("{folder}/{TASKS}")), "mine");
    boxed(&format!("{remove}; test ! -e {folder}/README")).ok();
    host(&format!("test ! -e {folder} || find {folder} ! -type d; git status -s")).prints("");
}

fn a_worktree_can_be_removed_in_the_same_run_or_the_next() {
    assert_removable("git worktree add -q --detach .worktrees/w", "git worktree remove .worktrees/w", ".worktrees/w");
    assert_eq!(host("git worktree list").stdout.lines().count(), 1);
}

fn a_nested_clone_can_be_removed_in_the_same_run_or_the_next() {
    assert_removable("git clone -q . nested", "rm -rf nested", "nested");
}

fn a_worktree_outside_the_grants_fails_or_is_explained() {
    commit_project();
    let run = boxed("git worktree add -q ../x");
    if run.status.success() {
        run.mentions(&["worktree", "/x", "a folder of its own"]).lacks("--rw");
    } else {
        run.fails();
    }
    ralph("--rw").flag(OUTSIDE).sh(&format!("git worktree add -q {OUTSIDE}/y")).ok();
    host(&format!("git -C {OUTSIDE}/y branch --show-current")).prints("y");
}

fn a_checkout_that_meets_a_read_only_root_is_explained() {
    commit_mine(&["sub/file", "main.txt"]);
    branch("up", "echo up >main.txt");
    ralph("").in_folder("sub").sh("git status -s").prints("").notes_nothing();
    ralph("").in_folder("sub").sh("git checkout -q up").mentions(&["read-only", "--rw"]);
    assert_eq!(read("main.txt"), "mine");
    host("git checkout -qf main");
    ralph("--rw ..").in_folder("sub").sh("git checkout -q up").ok().notes_nothing();
    assert_eq!(read("main.txt"), "up");
}
