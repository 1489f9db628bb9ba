//! `--checkpoint`, `diff` and `undo`.

mod files;
mod history;
mod safety;
mod store;

use self::files::*;
use self::history::*;
use self::safety::*;
use self::store::*;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        undo_brings_back_files_index_and_branch_and_can_be_undone,
        undo_works_after_the_git_directory_was_emptied,
        undo_moves_only_this_branch_and_deleted_ones,
        undo_ends_a_merge_that_the_box_left,
        undo_does_not_move_a_branch_under_another_worktree,
        undo_touches_nothing_that_the_checkpoints_rules_ignored,
        undo_saves_what_only_newer_rules_ignore,
        undo_reopens_what_the_box_closed_and_follows_no_link,
        bytes_come_back_exactly_whatever_the_attributes,
        nothing_that_a_box_wrote_runs_beside_the_store,
        a_box_cannot_see_the_store,
        a_link_in_the_git_directory_does_not_lead_undo_into_the_store,
        overwritten_objects_come_back_and_are_not_saved,
        checkpoints_survive_the_packing_of_the_store,
        secret_files_are_neither_saved_nor_touched,
        a_guarded_file_is_restored_only_once_its_guard_is_lifted,
        files_in_nested_repositories_come_back,
        checkpoints_work_in_a_plain_folder,
        checkpoints_work_before_the_first_commit,
        checkpoints_work_in_a_linked_worktree_whose_repository_is_emptied,
        checkpoints_work_in_a_subfolder_that_the_box_makes_a_repository,
        checkpoints_work_in_every_kind_of_repository,
        a_damaged_repository_does_not_stop_a_checkpoint,
        diff_shows_files_and_history_and_changes_nothing,
        the_default_is_the_start_of_the_last_run_or_a_refusal,
        undo_refuses_while_a_box_runs,
        a_killed_undo_loses_nothing,
        a_newer_format_is_refused,
        format_1_is_written_and_read_and_a_checkpoint_that_lacks_a_part_is_refused,
        undo_neither_moves_nor_deletes_a_branch_that_was_not_saved,
        undo_does_not_leave_a_commit_that_it_could_not_save,
        refs_and_stashes_that_stay_changed_are_named_with_a_way_back,
        stashes_that_went_with_the_repository_are_listed_again,
        a_saved_file_that_is_hidden_now_is_never_called_unchanged,
        names_that_git_refuses_are_saved_and_removed,
        undo_leaves_other_worktrees_and_new_repositories_alone,
        undo_names_what_it_removes,
        undo_widens_no_mode,
        a_binary_that_a_box_replaced_does_not_run_beside_the_store,
        a_named_pipe_stalls_neither_a_checkpoint_nor_an_undo,
        ignore_rules_have_a_bound,
        a_checkpoint_that_fails_on_a_full_disk_says_so,
        a_checkpoint_has_the_runs_memory_but_at_least_1g,
        a_signal_or_stop_ends_a_checkpoint_that_hangs,
        submodules_and_nested_repositories_come_back_with_their_history,
        what_no_checkpoint_can_hold_is_named_when_it_is_gone,
        a_file_that_the_user_saves_during_an_undo_is_kept,
        a_damaged_store_is_noticed_and_filled_again,
        a_checkpoint_that_fills_the_disk_gives_the_room_back,
        versions_of_a_large_file_take_the_room_of_about_one,
        old_checkpoints_expire_except_a_loops_start_and_those_of_the_first_release,
        clean_removes_the_state_of_a_project_that_is_gone_only_when_asked,
        output_that_cannot_be_written_is_an_error_but_a_closed_pipe_is_not,
    }
    [Git, Python] => {
        checkpoints_and_services_go_on_after_an_upgrade,
    }
};

const STORE: &str = "$(echo ~/.local/state/ralph-box/projects/project-*/checkpoints)";
/// Every file's kind, mode and content.
const FILES: &str = "find . -name .git -prune -o ! -type d -printf '%p %y %m %l\\n' | sort
    find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r cksum";
const HISTORY: &str =
    "git symbolic-ref -q HEAD; git log --format=%H; git ls-files --stage; git status -s; git fsck --no-dangling";

/// A subcommand on the test's backend.
fn on_backend(words: &str) -> Launch {
    ralph(words).flag("--isolation").flag(if on_landlock() { "landlock" } else { "full" })
}

#[track_caller]
fn run_saved(script: &str) -> Outcome {
    ralph("--checkpoint").sh(script).ok()
}

#[track_caller]
fn undo(words: &str) -> Outcome {
    on_backend(&format!("undo {words}")).run().ok()
}

#[track_caller]
fn state_of(folder: &str) -> String {
    host(&format!("cd {folder}; {FILES}; {HISTORY}")).stdout
}

/// A commit, with staged, unstaged and untracked work on top.
fn project_in_use() {
    commit_project();
    host(
        "mkdir src; echo one >src/a; echo two >src/b; ln -s src/a link; printf '#!/bin/sh\\n' >run; chmod +x run
        git add -A; git commit -qm second; echo staged >>src/a; git add src/a; echo unstaged >>src/a
        echo untracked >'new file'; echo odd >\"$(printf 'a\\377\\nb')\"",
    );
}

/// The commands that the lines of `text` give after `lead`.
fn commands_in(text: &str, lead: &str) -> String {
    text.lines().filter_map(|line| Some(line.split_once(lead)?.1)).collect::<Vec<_>>().join("\n")
}

fn undo_brings_back_files_index_and_branch_and_can_be_undone() {
    project_in_use();
    let before = state_of(".");
    run_saved(
        "rm -r src link 'new file'; echo file >src; mkdir -p link/deep; echo x >link/deep/x; chmod -x run
        git add -A; git commit -q --amend -m rewritten; git switch -qc topic; echo more >more",
    );
    let (after, main) = (state_of("."), host("git rev-parse main").stdout);
    assert_ne!(before, after);
    undo("").shows("to go back to it: ralph-box undo 2").notes_nothing();
    assert_eq!(state_of("."), before);
    undo("2");
    assert_eq!((state_of("."), host("git rev-parse main").stdout), (after, main));
}

fn checkpoints_survive_the_packing_of_the_store() {
    project_in_use();
    let before = state_of(".");
    run_saved("rm -rf ./* .git/* 2>/dev/null || :");
    // Stands for 48 more.
    host(&format!(
        r#"cd {STORE}; git update-ref refs/checkpoints/49 checkpoints/1; sed 's/"id": 1/"id": 49/' list/1.json >list/49.json"#
    ));
    let count = format!("git --git-dir={STORE} count-objects");
    host(&count).lacks("0 objects, 0 ");
    run_saved("true");
    host(&count).prints("0 objects, 0 kilobytes");
    undo("1");
    assert_eq!(state_of("."), before);
}

fn diff_shows_files_and_history_and_changes_nothing() {
    project_in_use();
    host("git branch gone");
    run_saved("git status");
    on_backend("diff").run().ok().shows("Nothing has changed");
    run_saved(r"git branch -D gone; git commit -q --amend -m other; rm src/b; printf '\033[2J\n' >made");
    let before = listing(".");
    let shown = on_backend("diff").run().ok().shows("New commits: 1").shows("Rewritten branches: main");
    shown.shows("Deleted branches: gone").shows("-two").shows("+\x1b[2J").lacks("src/a");
    on_backend("diff 1 --stat").run().ok().shows("delete mode 100644 src/b").lacks("-two");
    let on_terminal = on_backend("diff").under_shell(r#"script -qec "$*" /dev/null"#).run().ok();
    on_terminal.shows(r"+\u{1b}[2J").lacks("\x1b[2J");
    assert_eq!(listing("."), before);
    ralph("diff --list").run().ok().shows("   2  ").lacks("   3  ");
}

fn the_default_is_the_start_of_the_last_run_or_a_refusal() {
    commit_project();
    on_backend("undo").run().refused(&["no checkpoints", "--checkpoint", "renamed"]);
    run_saved("echo 1 >README");
    run_saved("echo 2 >README");
    undo("");
    undo("");
    assert_eq!(read("README"), "1");
    boxed("echo 3 >README").ok();
    for words in ["undo", "diff"] {
        on_backend(words)
            .run()
            .exits(125)
            .notes(&["took no checkpoint"])
            .shows("the start of run")
            .shows("before the undo to 2");
    }
    on_backend("undo 9").run().exits(125).notes(&["no checkpoint is called `9`"]);
    assert_eq!(read("README"), "3");
    undo("1");
    assert_eq!(read("README"), "first");
}

fn a_newer_format_is_refused() {
    commit_project();
    run_saved("true");
    host(&format!(r#"sed -i 's/"version": 1/"version": 2/' {STORE}/list/1.json"#));
    on_backend("undo").run().refused(&["format 2", "upgrade"]);
    ralph("--checkpoint").refuses(&["format 2"]);
}

fn format_1_is_written_and_read_and_a_checkpoint_that_lacks_a_part_is_refused() {
    commit_project();
    run_saved("echo new >README");
    let path = host(&format!("ls {STORE}/list/1.json")).stdout.trim().to_owned();
    let written: serde_json::Map<_, _> = serde_json::from_str(&read(&path)).unwrap();
    assert_eq!(
        Vec::from_iter(written.keys()),
        ["version", "id", "time", "run", "moment", "folder", "git_dirs", "expires"]
    );
    let start = r#"{"version": 1, "id": 1, "time": "2030-01-02T03:04:05.006Z", "run": "r", "moment": "start""#;
    write(&path, &format!(r#"{start}, "folder": null}}"#));
    on_backend("diff 1").run().refused(&["1.json", "git_dirs"]);
    write(&path, &format!(r#"{start}, "folder": null, "git_dirs": null}}"#));
    on_backend("diff 1").run().ok().shows("+new");
    host(&format!(
        "export GIT_DIR={STORE}; tree=$(git ls-tree checkpoints/1 | grep -v modes | git mktree)
        git update-ref refs/checkpoints/1 $(git commit-tree -m less $tree)"
    ));
    on_backend("undo 1").run().refused(&["checkpoint 1 is damaged"]);
    assert_eq!(read("README"), "new");
}
