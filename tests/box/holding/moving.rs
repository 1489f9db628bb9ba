//! Removing and renaming guarded files and the folders around them, and the folders that stay shared.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_repository_in_a_shared_folder_is_judged_in_this_run_and_the_next,
        a_worktree_in_a_shared_folder_is_the_hosts_too,
        renaming_a_repository_loses_nothing_in_its_shared_folder,
        a_file_that_is_written_while_it_is_moved_aside_is_checked_when_it_returns,
        the_users_save_at_a_path_that_the_box_has_removed_is_kept_beside_it,
        after_a_kill_a_file_returns_although_its_folder_has_gone,
        a_second_box_does_not_undo_the_first_ones_removal,
        a_box_that_removes_the_policy_does_not_free_a_second_box_from_it,
        a_copy_that_is_too_large_can_be_discarded,
        a_folder_that_is_guarded_whole_stays_so_beside_a_secret,
        a_secret_cannot_be_moved_by_way_of_a_guarded_name,
        a_folder_that_checkouts_remove_and_bring_back_has_the_last_ones_files,
        git_checks_out_commits_that_add_and_remove_guarded_links,
        what_a_link_that_git_has_checked_out_leads_to_is_guarded,
        a_link_that_git_checks_out_does_not_lead_to_what_the_box_has_written_before,
        every_guarded_name_behind_a_link_to_a_folder_is_guarded,
        a_save_just_before_the_end_is_named,
    }
};

const PLANT: &str = "config core.fsmonitor 'touch ~/escaped'";

fn a_repository_in_a_shared_folder_is_judged_in_this_run_and_the_next() {
    commit_mine(&[".claude/settings.json"]);
    let git = "git -C .claude/worktrees/x";
    let make =
        format!("git init -q .claude/worktrees/x; {git} commit -qm x --allow-empty; git add .claude 2>/dev/null");
    for script in [format!("{make}; {git} {PLANT}"), format!("{git} {PLANT}2")] {
        boxed(&script).ok().holds(".claude/worktrees/x/.git/config");
        host("git status");
        assert!(!exists("~/escaped") && !exists("~/escaped2"));
    }
    host(&format!("{git} {PLANT}; git status"));
    assert!(exists("~/escaped"));
}

fn a_worktree_in_a_shared_folder_is_the_hosts_too() {
    commit_mine(&[".claude/settings.json", MCP]);
    boxed("git worktree add -q .claude/worktrees/w; echo work >.claude/worktrees/w/file").ok().notes_nothing();
    host("git -C .claude/worktrees/w status -s").prints("?? file");
    boxed("git worktree remove --force .claude/worktrees/w").ok().notes_nothing();
    assert!(!exists(".claude/worktrees/w"));
}

fn renaming_a_repository_loses_nothing_in_its_shared_folder() {
    commit_project();
    write("lib/.claude/worktrees/w/file", "work");
    host("git init -q lib");
    boxed("mv lib moved").ok();
    assert_eq!(read("moved/.claude/worktrees/w/file"), "work");
}

fn a_file_that_is_written_while_it_is_moved_aside_is_checked_when_it_returns() {
    commit_project();
    let mut inside = ralph("").session();
    inside.sh("git init -q new; (exec 3>>new/.git/config; until [ -e go ]; do sleep 0.02; done; printf '[alias]\\nc = !true\\n' >&3; touch done) &").ok();
    inside.sh("git -C new config alias.b '!true'").ok();
    wait_until_held(&inside, "new/.git/config");
    inside.sh("rm new/.git/config; touch go; until [ -e done ]; do sleep 0.02; done").ok();
    inside.finish();
    host("cat new/.git/config").shows("[core]").lacks("alias");
}

fn the_users_save_at_a_path_that_the_box_has_removed_is_kept_beside_it() {
    commit_mine(&[".envrc"]);
    let mut inside = ralph("").session();
    // A file that reappears right after its removal is taken for the box's own rewrite, so wait first.
    inside.sh("rm .envrc; sleep 3").ok();
    write(".envrc", "saved");
    inside.finish().holds(".envrc");
    assert_eq!([".envrc", ".envrc.quarantined"].map(read), ["mine", "saved"]);
    trust(".envrc");
    assert_eq!(read(".envrc"), "saved");
}

fn after_a_kill_a_file_returns_although_its_folder_has_gone() {
    commit_mine(&["pkg/.envrc"]);
    let mut inside = ralph("").session();
    inside.sh("rm -r pkg").ok();
    inside.crash_after("true");
    boxed("cat pkg/.envrc").prints("mine");
}

fn a_second_box_does_not_undo_the_first_ones_removal() {
    commit_mine(&[MCP]);
    let mut first = ralph("").session();
    first.sh(&format!("rm {MCP}")).ok();
    let mut second = ralph("").session();
    first.sh(&format!("test ! -e {MCP}")).ok();
    first.finish();
    wait_until_box_has(&mut second, MCP, "mine");
    second.sh(&format!("echo boxed >{MCP}")).ok();
    second.finish().holds(MCP);
    assert_eq!(read(MCP), "mine");
}

fn a_box_that_removes_the_policy_does_not_free_a_second_box_from_it() {
    write("private/file", "text");
    commit_project();
    boxed("cat private/file").prints("text");
    write(".ralph-box.toml", "filesystem.deny = ['private']");
    let mut first = ralph("").session();
    first.sh("rm .ralph-box.toml").ok();
    boxed("cat private/file || :").ok().lacks("text");
    first.finish();
}

fn a_copy_that_is_too_large_can_be_discarded() {
    commit_mine(&[MCP]);
    boxed(&format!("truncate -s 300M {MCP}")).ok().mentions(&[MCP, "--discard"]);
    assert_eq!(read(MCP), "mine");
    trust("--discard");
    boxed(&format!("cat {MCP}")).prints("mine").notes_nothing();
}

fn a_folder_that_is_guarded_whole_stays_so_beside_a_secret() {
    commit_mine(&[".qwen/settings.json"]);
    plant(&[".qwen/.env"]);
    boxed("echo boxed >.qwen/settings.json || :; cat .qwen/.env").ok().leaks_nothing();
    assert_eq!(read(".qwen/settings.json"), "mine");
}

fn a_secret_cannot_be_moved_by_way_of_a_guarded_name() {
    commit_mine(&[TASKS, "pkg/.envrc"]);
    plant(&[".env", "pkg/.env"]);
    let mut inside = ralph("").session();
    inside.sh("echo text >plain; mv plain .vscode/moved; cat .vscode/moved").prints("text");
    for attempt in ["mv .env config", "mv .env .vscode/notes", "mv pkg .vscode/pkg", "mv pkg config"] {
        inside.sh(&format!("{attempt} || :; grep -r . config .vscode || :")).ok().leaks_nothing();
    }
    inside.finish();
    assert_eq!([".env", "pkg/.env"].map(read), [CANARY; 2]);
}

fn a_save_just_before_the_end_is_named() {
    commit_mine(&[MCP]);
    let mut inside = ralph("").session();
    inside.running.signal(Signal::STOP);
    host(&format!("echo saved >new; mv new {MCP}"));
    inside.sh(&format!("echo boxed >>{MCP}")).ok();
    inside.running.signal(Signal::CONT);
    inside.finish().mentions(&[MCP, "check that the changes are yours"]);
}

fn a_folder_that_checkouts_remove_and_bring_back_has_the_last_ones_files() {
    commit_mine(&["a/b/.envrc"]);
    branch("old", "echo old >a/b/.envrc");
    branch("none", "rm -r a");
    for _ in 0..10 {
        boxed("for branch in old none main; do git checkout -q $branch; done; git status -s")
            .prints("")
            .notes_nothing();
        host("git status -s --ignored").prints("");
    }
}

fn git_checks_out_commits_that_add_and_remove_guarded_links() {
    commit_mine(&["env", "editor/tasks.json"]);
    branch("links", "ln -s env .envrc; ln -s editor .vscode");
    for start in ["main", "links"] {
        host(&format!("git switch -q {start}"));
        let round = "for branch in main links main links; do git switch -q $branch; sleep 0.3; git status -s; done";
        boxed(&format!("{round}; git worktree add -qd w; sleep 0.3; git worktree remove w")).prints("").notes_nothing();
        host("git status -s --ignored; readlink .envrc .vscode").prints("env\neditor");
    }
    boxed("rm .envrc; ln -s editor/notes .envrc").ok().holds(".envrc");
    host("readlink .envrc").prints("env");
    trust(".envrc");
    host("readlink .envrc").prints("editor/notes");
}

fn what_a_link_that_git_has_checked_out_leads_to_is_guarded() {
    commit_mine(&["env", "other"]);
    branch("links", "ln -s env .envrc");
    boxed("git switch -q links; echo boxed | tee env >other").ok().holds("env");
    assert_eq!([".envrc", "other"].map(content).map(|text| text == "boxed"), [false, true]);
}

fn a_link_that_git_checks_out_does_not_lead_to_what_the_box_has_written_before() {
    commit_mine(&[".claude/shared/a/SKILL.md", ".claude/notes.md"]);
    branch("links", "ln -s shared .claude/skills");
    let mut inside = ralph("").session();
    inside.sh("echo boxed | tee .claude/shared/a/SKILL.md >.claude/notes.md").ok();
    wait_until_host_has(".claude/shared/a/SKILL.md", "boxed");
    inside.sh("git switch -q links").ok();
    wait_until_held(&inside, ".claude/shared/a/SKILL.md");
    assert_eq!([".claude/notes.md", SKILL].map(|path| content(path) == "boxed"), [true, false]);
    inside.sh(&format!("cat {SKILL}")).prints("boxed");
}

fn every_guarded_name_behind_a_link_to_a_folder_is_guarded() {
    let paths = ["editor/tasks.json", "editor/settings.json", "editor/notes"];
    commit_mine(&paths);
    host("ln -s editor .vscode");
    boxed(&format!("echo boxed | tee {}", paths.join(" "))).ok().holds("editor/settings.json");
    assert_eq!(paths.map(content), ["mine", "mine", "boxed"]);
}
