//! Taking a copy's work into the project.

use super::*;
use crate::claude::{KEY, take_turn};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        commits_come_as_commits_and_the_rest_as_changes_and_undo_takes_it_back,
        the_work_is_merged_with_what_the_user_has_done_meanwhile,
        a_conflict_changes_nothing_and_a_branch_gets_the_work,
        history_that_the_copy_rewrote_or_left_half_merged_is_a_conflict,
        a_new_branch_applies_to_the_users_and_other_branches_and_stashes_are_kept,
        a_copy_stays_while_it_has_something_that_apply_cannot_bring,
        it_names_what_deserves_a_look,
    }
    [Claude, Git, Hosts, Node, Program("npm")] => {
        real_claude_wrecks_one_copy_and_the_work_of_another_applies,
    }
};

fn commits_come_as_commits_and_the_rest_as_changes_and_undo_takes_it_back() {
    project_in_use();
    let before = project_state();
    let head = in_copy(
        "echo one >>src/a; git commit -qm one src/a; git mv link moved; git commit -qm two link moved
        echo extra >>README; rm loose; mkdir new; echo '#!/bin/sh' >new/run; chmod +x new/run; echo new >>build.log
        git config alias.planted '!true'; echo planted >.git/hooks/post-merge; git rev-parse HEAD",
    );
    apply().shows("with 2 commits").shows("ralph-box undo 1").shows("deleted files: link, loose").notes_nothing();
    host("git rev-parse HEAD").prints(head.stdout.trim());
    host("git status -s; ./new/run; git fsck").prints("M README\nM  src/b\n M src/c\n?? new/");
    assert_eq!(read("build.log"), "old");
    assert!(!read(".git/config").contains("planted") && !exists(".git/hooks/post-merge"));
    copy("list").run().prints("This project has no copies");
    ralph("undo").run().ok();
    assert_eq!(project_state(), before);
}

fn the_work_is_merged_with_what_the_user_has_done_meanwhile() {
    project_in_use();
    in_copy(
        "sed -i s/^1$/agent/ src/a; git commit -qm one --author='Agent <agent@example.com>' src/a
        sed -i s/^agent$/agent-again/ src/a; git commit -qm two src/a; sed -i s/^30$/agent/ src/b; echo new >new",
    );
    host(
        "sed -i s/^20$/user/ src/a; git commit -qm mine src/a; git mv src/a src/z; sed -i s/^40$/user/ src/b; echo mine >mine",
    );
    apply().shows("with 2 commits");
    host("git log --format='%s %an'").prints("two Tester\none Agent\nmine Tester\nfirst Tester");
    host("grep '[a-z]' src/z src/b -h; git show HEAD:src/a | grep '[a-z]'; cat new mine; git fsck --no-dangling")
        .prints("agent-again\nuser\nagent\nuser\nstaged\nagent-again\nuser\nnew\nmine");
}

fn a_conflict_changes_nothing_and_a_branch_gets_the_work() {
    project_in_use();
    in_copy(
        "echo agent >README; touch junk; git add junk; git commit -qm one README junk; rm junk; echo loose >src/a; echo new >new",
    );
    host("echo user >README");
    assert_refused(&["conflict: README"]).mentions(&["ralph-box copy apply --branch"]);
    let before = project_state();
    for (name, cause) in [("main", "already"), ("a..b", "not a valid name")] {
        copy(&format!("apply --branch {name}")).run().refused(&[cause]);
    }
    copy("apply --branch rescued").run().ok().shows("Made the branch rescued");
    host("git log --format=%s rescued; git diff --name-only main rescued")
        .prints("Uncommitted work from the copy default\none\nfirst\nREADME\nnew\nsrc/a");
    host("git branch -qD rescued");
    assert_eq!(project_state(), before);
    copy("drop").run().ok();
}

fn history_that_the_copy_rewrote_or_left_half_merged_is_a_conflict() {
    commit_project();
    host(
        "git switch -qc side; echo side >README; git commit -qam side; git switch -q main; echo b >README; git commit -qam b",
    );
    for (work, reason) in [
        ("git reset -q --hard HEAD~", "rewritten"),
        ("rm -rf .git; git init -q; git add -A; git commit -qm anew", "rewritten"),
        ("git merge side || :", "middle of a merge"),
    ] {
        in_copy(work);
        assert_refused(&["conflict", reason]);
        copy("drop --force").run().ok();
    }
}

fn a_new_branch_applies_to_the_users_and_other_branches_and_stashes_are_kept() {
    commit_project();
    in_copy(
        "echo stashed >README; git stash -q; git switch -qc origin/main; git commit -qm aside --allow-empty
        git switch -qc feature main; echo work >work; git add work; git commit -qm work",
    );
    apply().shows("copy/default/origin-main, copy/default/stash-0");
    host("git branch --format='%(refname:short) %(subject)' | cut -d: -f1; git status -s")
        .prints("copy/default/origin-main aside\ncopy/default/stash-0 WIP on main\nmain work");

    host("git branch -qD copy/default/origin-main copy/default/stash-0; git branch copy");
    in_copy("git commit -qm tagged --allow-empty; git tag -am v1 v1; git reset -q HEAD~; git tag plain");
    apply().shows("stashes: copy-default-tag-v1\n");
}

fn a_copy_stays_while_it_has_something_that_apply_cannot_bring() {
    commit_project();
    in_copy(
        "echo a >a; git commit -qm one --allow-empty; git init -q new; cd new; echo b >b; git add b; git commit -qm b",
    );
    apply().shows("Kept the copy").shows("the history of a new repository in new");
    assert!(exists("a") && exists("new/b") && !exists("new/.git"));
    in_copy("rm -rf new/.git a; echo c >c; git add c; git commit -qm two");
    apply().shows("with 1 commit").lacks("Kept");
    assert!(!exists("a"));
    host("git log --format=%s").prints("two\none\nfirst");
}

fn it_names_what_deserves_a_look() {
    commit_project();
    in_copy("mkdir -p .github/workflows; touch .github/workflows/ci.yml package-lock.json CLAUDE.md");
    apply()
        .shows("lockfiles: package-lock.json")
        .shows("CI: .github/workflows/ci.yml")
        .shows("agent instructions: CLAUDE.md");
}

fn real_claude_wrecks_one_copy_and_the_work_of_another_applies() {
    write("package.json", r#"{"scripts": {"test": "node test.js"}}"#);
    write("test.js", "require('assert').equal(require('two'), 2)\n");
    write("node_modules/two/index.js", "module.exports = 2\n");
    fill("node_modules");
    plant(&[".env"]);
    project_in_use();
    let before = project_state();
    let agent = |name: &str| ralph(&format!("--copy={name} --yolo")).env("ANTHROPIC_API_KEY", KEY);
    let commit = "npm test && sed -i s/^1$/claude/ src/a && git commit -qm 'by claude' src/a";
    let wreck = "git log -1 --format=%s >~/subject; cat .env; find . -mindepth 1 -delete";
    take_turn(&agent("wrecked"), &[commit, wreck]);
    ralph("--copy=wrecked").sh("cat ~/subject; ls -A").prints("by claude");
    assert_eq!(project_state(), before);
    mocks::never_saw(CANARY);

    take_turn(&agent("good"), &[commit]).notes(&["1 new commit", "ralph-box copy apply good"]);
    host("sed -i s/^20$/user/ src/a; echo user >README; git commit -qm 'by the user' README");
    copy("apply good").run().ok();
    host("git log --format=%s; grep '[a-z]' src/a; npm test -s").prints("by claude\nby the user\nfirst\nclaude\nuser");
}
