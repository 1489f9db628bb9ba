//! Changes that the user makes on the host during a run are kept, and reach the box.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        the_box_does_not_prune_a_worktree_that_the_host_adds_out_of_its_sight,
        the_hosts_saves_are_kept_and_reach_the_box,
        new_files_and_removals_in_a_guarded_folder_are_kept_and_reach_the_box,
        a_guard_holds_again_after_a_save,
        a_checkout_of_an_old_tag_and_back_is_untouched,
        a_clone_into_the_project_is_untouched,
        the_host_wins_a_held_path_and_the_boxs_version_is_kept_aside,
        a_file_written_over_a_placeholder_is_not_lost,
        a_new_guarded_file_is_held_with_a_copy_and_trust_brings_it_back,
        the_last_sweep_names_a_single_file_that_changed_during_the_run,
    }
};

fn the_hosts_saves_are_kept_and_reach_the_box() {
    commit_mine(&[TASKS, MCP, HOOK]);
    let mut inside = ralph("").session();
    for (number, save) in SAVES.into_iter().chain(["cat $f.new >$f; rm $f.new"]).enumerate() {
        for path in [TASKS, MCP, HOOK] {
            host(&format!("f={path}; echo save-{number} >$f.new; {save}"));
            wait_until_box_has(&mut inside, path, &format!("save-{number}"));
        }
    }
    inside.finish().lacks("held").lacks("quarantined");
    assert_eq!([TASKS, MCP, HOOK].map(read), ["save-2"; 3]);
}

fn new_files_and_removals_in_a_guarded_folder_are_kept_and_reach_the_box() {
    commit_mine(&[TASKS, ".claude/settings.json"]);
    let mut inside = ralph("").session();
    let new = [".vscode/launch.json", SKILL, HOOK];
    for path in new {
        write(path, "new");
        wait_until_box_has(&mut inside, path, "new");
    }
    host(&format!("rm {TASKS}"));
    eventually("the removal", || inside.sh(&format!("test ! -e {TASKS}")).status.success());
    inside.finish().notes_nothing();
    assert_eq!(new.map(read), ["new"; 3]);
    assert!(!exists(TASKS));
}

fn a_guard_holds_again_after_a_save() {
    commit_mine(&[TASKS, MCP]);
    let mut inside = ralph("").session();
    host(&format!("for f in {MCP} {TASKS}; do echo saved >$f.new; mv $f.new $f; done"));
    // The launcher handles saves in order, so once the second has arrived it has mounted over the first file again.
    wait_until_box_has(&mut inside, TASKS, "saved");
    inside.sh(&format!("echo boxed >{TASKS}")).ok();
    wait_until_held(&inside, TASKS);
    inside.sh(&format!("echo boxed >{MCP}")).ok();
    inside.finish().holds(MCP);
    assert_eq!([TASKS, MCP].map(read), ["saved"; 2]);
}

fn a_checkout_of_an_old_tag_and_back_is_untouched() {
    commit_project();
    host("git tag old");
    let paths = [TASKS, MCP, SKILL, ".envrc"];
    commit_mine(&paths);
    let mut inside = ralph("").session();
    for _ in 0..3 {
        host("git checkout -q old; git checkout -q main");
    }
    host("git checkout -q old");
    eventually("the old tree", || inside.sh(&format!("test ! -e {TASKS}; test ! -e {MCP}")).status.success());
    host("git checkout -q main");
    paths.iter().for_each(|path| wait_until_box_has(&mut inside, path, "mine"));
    inside.finish().lacks("held");
    host("git status -s; find . -name '*.quarantined*'").prints("");
}

fn a_clone_into_the_project_is_untouched() {
    commit_project();
    host(&format!(
        "git init -q ~/library; cd ~/library; mkdir .vscode; echo theirs | tee {TASKS} {MCP} >.envrc
        git add -A; git commit -qm library"
    ));
    let mut inside = ralph("").session();
    host("git clone -q ~/library sub");
    wait_until_box_has(&mut inside, "sub/.vscode/tasks.json", "theirs");
    inside.finish();
    host("git -C sub status -s; git -C sub pull -q; find . -name '*.quarantined*'").prints("");
}

#[track_caller]
fn assert_kept_aside(text: &str) {
    host(&format!("grep -rqx {text} . ~/.local/state/ralph-box"));
}

fn the_host_wins_a_held_path_and_the_boxs_version_is_kept_aside() {
    commit_mine(&[TASKS, MCP]);
    for (name, path) in [("tasks", TASKS), ("mcp", MCP)] {
        boxed(&format!("echo between-{name} >{path}")).ok().holds(path);
        write(path, "first");
        let mut inside = ralph("").session();
        inside.sh(&format!("cat {path}; echo during-{name} >{path}")).prints("first");
        eventually("the difference", || trust("--show").stdout.contains(&format!("+during-{name}")));
        write(path, "second");
        wait_until_box_has(&mut inside, path, "second");
        inside.finish();
        trust("");
        assert_eq!(read(path), "second");
        assert_kept_aside(&format!("during-{name}"));
    }
    boxed(&format!("echo last-word >{TASKS}")).ok();
    write(TASKS, "third");
    boxed(&format!("cat {TASKS}")).prints("third");
    assert_kept_aside("last-word");
}

fn a_file_written_over_a_placeholder_is_not_lost() {
    commit_project();
    boxed("echo boxed >.envrc").ok().holds(".envrc");
    let inside = ralph("").session();
    write(".envrc", "from-the-host\n");
    inside.finish();
    host("cat .envrc*").shows("from-the-host");
    assert_ne!(content(".envrc"), "boxed");
}

fn a_new_guarded_file_is_held_with_a_copy_and_trust_brings_it_back() {
    commit_project();
    let inside = ralph("").session();
    write(".envrc", "mine");
    wait_until_held(&inside, ".envrc");
    inside.finish();
    assert!(!exists(".envrc"));
    assert_eq!(read(".envrc.quarantined"), "mine");
    trust(".envrc");
    assert_eq!(read(".envrc"), "mine");
    boxed("cat .envrc").prints("mine").notes_nothing();
}

fn the_last_sweep_names_a_single_file_that_changed_during_the_run() {
    commit_mine(&[".envrc", MCP]);
    let inside = ralph("").session();
    host("echo saved >new; mv new .envrc");
    inside.finish().mentions(&[".envrc"]).lacks(MCP);
    assert_eq!(read(".envrc"), "saved");
}

fn the_box_does_not_prune_a_worktree_that_the_host_adds_out_of_its_sight() {
    commit_project();
    let mut inside = ralph("").session();
    host(&format!("git worktree add -q {OUTSIDE}/w"));
    eventually("the worktree's protection", || !inside.sh("test -w .git/worktrees/w/HEAD").status.success());
    inside
        .sh("git worktree add -q own; rm -r own; git worktree prune || true; ls .git/worktrees")
        .shows("\nw")
        .lacks("own");
    host(&format!("git -C {OUTSIDE}/w status; git worktree remove {OUTSIDE}/w"));
    inside.finish();
}
