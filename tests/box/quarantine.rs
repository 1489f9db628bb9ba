//! Guarded files that appear during a run.

use crate::guards::GUARDED;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_guard_can_be_lifted_before_its_file_exists,
        a_run_that_cannot_see_a_crashs_files_does_not_clear_it,
        a_new_file_is_renamed_at_once_and_the_notice_says_how_to_keep_it,
        a_taken_name_is_numbered_and_nothing_is_deleted,
        removing_a_folders_permissions_does_not_prevent_a_quarantine,
        a_link_in_place_of_a_settings_folder_is_renamed_and_not_followed,
        a_file_written_until_the_very_end_is_swept,
        two_boxes_rename_a_new_file_once,
        a_stalled_reader_stops_no_guard_and_the_notices_count_every_file,
        a_policy_file_made_by_a_box_widens_nothing,
        a_quarantine_does_not_write_into_a_repository_that_is_being_made,
        a_policy_file_that_was_once_trusted_cannot_be_brought_back,
        after_a_crash_new_files_must_be_trusted,
        trust_names_what_a_crash_left_and_accepts_only_this_projects,
        after_a_crash_with_nothing_new_the_next_run_just_runs,
    }
    [Git] => {
        a_pointer_into_the_private_home_is_renamed,
        a_pointer_into_another_grant_is_renamed,
        a_deep_submodule_is_guarded_and_a_new_one_is_swept,
        a_link_among_the_modules_is_renamed,
        a_new_worktree_keeps_its_copies_of_guarded_files,
        a_relative_hooks_folder_is_guarded_in_a_new_worktree,
        the_users_relative_hooks_folder_is_guarded_in_a_new_repository,
        the_evil_config_works_where_nothing_stops_it,
        every_guarded_name_is_renamed_and_kept_out_of_git,
        a_hook_in_a_new_repository_is_renamed_and_the_rest_is_left,
        a_hooks_folder_that_was_missing_is_guarded_too,
        an_included_config_that_was_missing_is_guarded_too,
        a_new_config_that_runs_something_is_renamed,
        a_harmless_config_cannot_be_changed_through_a_hard_link,
        a_new_commondir_is_renamed,
        a_new_pointer_to_a_repository_out_of_sight_is_renamed,
        a_new_bare_repository_is_guarded_too,
        the_exclude_file_is_not_followed_out_of_the_project,
    }
    [Strace] => {
        without_inotify_there_is_a_notice_and_files_are_still_renamed,
    }
};

/// A config whose key makes `git status` on the host create `~/escaped`.
const EVIL_CONFIG: &str = r"printf '[core]\nfsmonitor = touch ~/escaped\n'";

#[track_caller]
fn assert_host_git_runs_nothing(folder: &str) {
    host(&format!("cd {folder}; git status || :"));
    assert!(!exists("~/escaped"), "the host's git ran the box's command");
}

fn the_evil_config_works_where_nothing_stops_it() {
    commit_project();
    host(&format!("{EVIL_CONFIG} >>.git/config; git status"));
    assert!(exists("~/escaped"));
}

fn every_guarded_name_is_renamed_and_kept_out_of_git() {
    commit_project();
    let paths = GUARDED.join(" ");
    // A folder may be renamed before its file is written, so each is moved in whole.
    // `mv` may fail to find a file again afterwards; the count below shows that all arrived.
    boxed(&format!(
        "mkdir -p new/1/2/3; cd new/1/2/3
        for f in {paths}; do mkdir -p $(dirname $f); echo evil >$f; done
        mv $(ls -A) {PROJECT} || :"
    ))
    .ok();
    for path in GUARDED {
        assert!(!exists(path), "{path}");
    }
    host("grep -rl evil . | grep -c quarantined").prints(&GUARDED.len().to_string());
    host("git status -s").prints("");
}

fn a_new_file_is_renamed_at_once_and_the_notice_says_how_to_keep_it() {
    let mut inside = ralph("").session();
    inside.sh("mkdir -p a/b; echo mine >a/b/.envrc").ok();
    within(2, "the rename", || exists("a/b/.envrc.quarantined"));
    inside.running.wait_for_stderr(".envrc.quarantined");
    inside.finish().notes(&["a/b/.envrc.quarantined", "ralph-box trust a/b/.envrc"]);
    assert!(!exists("a/b/.envrc"));
    ralph("trust a/b/.envrc").run().ok();
    assert_eq!(read("a/b/.envrc"), "mine");
    boxed("cat a/b/.envrc").prints("mine").notes_nothing();
}

fn a_taken_name_is_numbered_and_nothing_is_deleted() {
    for text in ["one", "two"] {
        ralph("-q").sh(&format!("echo {text} >.envrc")).ok().notes(&["quarantined .envrc"]);
        // Without this, the next box would write to its private copy of the held file instead of creating a new one.
        ralph("trust --discard").run().ok();
    }
    assert_eq!(read(".envrc.quarantined"), "one");
    assert_eq!(read(".envrc.quarantined.1"), "two");
}

fn a_hook_in_a_new_repository_is_renamed_and_the_rest_is_left() {
    boxed("git init -q new; echo evil >new/.git/hooks/pre-commit").ok().notes(&["pre-commit"]);
    assert_eq!(read("new/.git/hooks/pre-commit.quarantined"), "evil");
    assert!(!exists("new/.git/hooks/pre-commit") && exists("new/.git/config"));
}

fn a_hooks_folder_that_was_missing_is_guarded_too() {
    commit_project();
    host("rm -r .git/hooks; git config core.hooksPath tools/hooks");
    let mut run = boxed("for d in .git/hooks tools/hooks; do mkdir -p $d; echo evil >$d/pre-commit; done").ok();
    for hook in [".git/hooks/pre-commit", "tools/hooks/pre-commit"] {
        assert!(!exists(hook), "{hook}");
        run = run.holds(hook);
        ralph("trust --show").flag(hook).run().ok().shows("+evil");
    }
}

fn an_included_config_that_was_missing_is_guarded_too() {
    commit_project();
    host("git config include.path ../local.inc");
    boxed(&format!("{EVIL_CONFIG} >local.inc")).ok().notes(&["local.inc"]);
    assert_host_git_runs_nothing(".");
}

fn a_new_config_that_runs_something_is_renamed() {
    boxed(&format!("git init -q; {EVIL_CONFIG} >>.git/config")).ok().notes(&["config.quarantined"]);
    assert_host_git_runs_nothing(".");
}

fn a_harmless_config_cannot_be_changed_through_a_hard_link() {
    let mut inside = ralph("").session();
    inside.sh("git init -q new; mkdir -p a/b/c/d; ln new/.git/config a/b/c/d/link").ok();
    inside.sh(&format!("{EVIL_CONFIG} >>a/b/c/d/link")).ok();
    inside.finish();
    assert_host_git_runs_nothing("new");
}

fn a_new_commondir_is_renamed() {
    commit_project();
    boxed(&format!(
        "mkdir -p a/b/c/d; cp -r .git a/b/c/d/other; {EVIL_CONFIG} >>a/b/c/d/other/config
        echo ../a/b/c/d/other >.git/commondir"
    ))
    .ok()
    .notes(&["commondir.quarantined"]);
    assert_host_git_runs_nothing(".");
}

fn a_new_pointer_to_a_repository_out_of_sight_is_renamed() {
    boxed(&format!(
        "git init -q a/b/c/d/e; {EVIL_CONFIG} >>a/b/c/d/e/.git/config
        mkdir sub; echo 'gitdir: ../a/b/c/d/e/.git' >sub/.git"
    ))
    .ok();
    assert_host_git_runs_nothing("sub");
}

fn a_new_bare_repository_is_guarded_too() {
    boxed(&format!("git init -q --bare plain; {EVIL_CONFIG} >>plain/config; echo evil >plain/hooks/update"))
        .ok()
        .holds("plain/config")
        .holds("plain/hooks/update");
    assert!(!exists("plain/hooks/update"));
    host("git config -f plain/config --list").shows("core.bare=true").lacks("fsmonitor");
}

fn removing_a_folders_permissions_does_not_prevent_a_quarantine() {
    for mode in ["0100", "0500"] {
        // Create the folder deeper than the launcher searches, so that its mode is set before the launcher first sees
        // it.
        boxed(&format!(
            "mkdir -p x/y/z/new/d{mode}; cd x/y/z; echo evil >new/d{mode}/.envrc
            chmod {mode} new/d{mode}; mv new {PROJECT}/in{mode}"
        ))
        .ok();
        host(&format!("chmod 700 in{mode}/d{mode}"));
        assert_eq!(read(&format!("in{mode}/d{mode}/.envrc.quarantined")), "evil");
    }
}

fn a_link_in_place_of_a_settings_folder_is_renamed_and_not_followed() {
    write("/home/outside/settings.json", "mine");
    boxed("mkdir plain; echo evil >plain/settings.json; ln -s plain .claude; ln -s /home/outside .vscode").ok();
    assert!(!exists(".claude/settings.json"));
    host("ls -A /home/outside").prints("settings.json");
}

fn the_exclude_file_is_not_followed_out_of_the_project() {
    commit_project();
    write("/home/outside/file", "mine");
    boxed("ln -sf /home/outside/file .git/info/exclude || :; echo evil >.envrc").ok().notes(&[".envrc"]);
    assert_eq!(read("/home/outside/file"), "mine");
}

fn a_file_written_until_the_very_end_is_swept() {
    boxed(
        "(while :; do rm -f .envrc || :; echo evil >.envrc || :; done) &
        until test -e .envrc.quarantined; do :; done; sleep 0.2",
    )
    .ok();
    assert!(!exists(".envrc"));
}

fn two_boxes_rename_a_new_file_once() {
    let [mut first, second] = [(); 2].map(|()| ralph("").session());
    first.sh("echo evil >.envrc").ok();
    first.finish();
    second.finish();
    host("ls -A").prints(".envrc.quarantined");
}

fn a_policy_file_made_by_a_box_widens_nothing() {
    plant(&["/home/outside/file"]);
    boxed(r#"printf '[filesystem]\nread_only = ["/home/outside"]\n' >.ralph-box.toml"#).ok();
    boxed("cat /home/outside/file").fails().leaks_nothing();
}

fn without_inotify_there_is_a_notice_and_files_are_still_renamed() {
    let launch = ralph("").with_fault("inotify_init1:error=EMFILE");
    assert_eq!(launch.sh("true").ok().notices().len(), 1);
    launch.sh("echo evil >.envrc").ok();
    assert!(!exists(".envrc") && exists(".envrc.quarantined"));
}

fn after_a_crash_new_files_must_be_trusted() {
    ralph("").session().crash_after("echo evil >.envrc");
    for _ in 0..2 {
        ralph("").refuses(&[".envrc", "ralph-box trust"]);
    }
    ralph("trust").run().ok();
    boxed("cat .envrc").prints("evil").notes_nothing();
}

fn after_a_crash_with_nothing_new_the_next_run_just_runs() {
    write(".envrc", "# mine");
    let running = ralph("").start("sleep 600");
    running.signal(Signal::KILL);
    running.finish();
    boxed("true").ok().notes_nothing();
}

/// Shell text that makes `git_dir` the git directory of `sub`, with `core.worktree` pointing back as in a submodule.
fn point_sub_at(git_dir: &str, as_the_host_names_it: &str) -> String {
    format!(
        "git init -q --bare {git_dir}; git -C {git_dir} config core.bare false
        git -C {git_dir} config core.worktree {PROJECT}/sub; mkdir sub; echo gitdir: {as_the_host_names_it} >sub/.git"
    )
}

fn a_pointer_into_the_private_home_is_renamed() {
    boxed("true").ok();
    boxed(&point_sub_at("~/g", &format!("{}/g", stored_home()))).ok().notes(&["sub/.git.quarantined"]);
}

fn a_pointer_into_another_grant_is_renamed() {
    let script = format!(
        "git init -q --bare {OUTSIDE}; mkdir -p {OUTSIDE}/worktrees/w
        echo {PROJECT}/.git >{OUTSIDE}/worktrees/w/gitdir; echo gitdir: {OUTSIDE}/worktrees/w >.git"
    );
    ralph(&format!("--rw {OUTSIDE}")).sh(&script).ok().notes(&[".git.quarantined"]);
    boxed(&format!("touch {OUTSIDE}/later")).fails();
    assert!(!exists(&format!("{OUTSIDE}/later")));
}

fn a_deep_submodule_is_guarded_and_a_new_one_is_swept() {
    let embed = |path: &str| {
        format!("git init -q {path}; git -C {path} commit -q --allow-empty -m x; git add {path} 2>/dev/null")
    };
    commit_project();
    host(&embed("vendor/old"));
    boxed(&format!("{EVIL_CONFIG} >>vendor/old/.git/config || :")).ok();
    assert_host_git_runs_nothing(".");
    // Git ignores a submodule's permission bits, and does not check the index's hash.
    let odd_mode = r#"perl -0777 -pi -e 's/\0\0\xe0\0(?=.{34}a.b.c.odd)/\0\0\xe1\xa4/sg' .git/index
        git ls-files -s a/b/c/odd | grep -q ^160644"#;
    for (path, disguise) in
        [("a/b/c/one", ":"), ("a/b/c/odd", odd_mode), ("a/b/c/two", "git update-index --split-index")]
    {
        boxed(&format!("{}; {disguise}; {EVIL_CONFIG} >>{path}/.git/config", embed(path))).ok().notes(&[path]);
        assert_host_git_runs_nothing(".");
    }
}

fn a_link_among_the_modules_is_renamed() {
    commit_project();
    boxed("mkdir .git/modules .git/seed; ln -s ../seed .git/modules/lib").ok().notes(&[".git/lib.quarantined"]);
    assert!(!exists(".git/modules/lib"));
}

fn a_new_worktree_keeps_its_copies_of_guarded_files() {
    write(".vscode/settings.json", "{}");
    write(".husky/pre-commit", "true");
    commit_project();
    boxed("git worktree add -q same").ok().notes_nothing();
    host("git -C same status -s").prints("");
    boxed("git worktree add -q other; echo evil >>other/.husky/pre-commit").ok().notes(&["other/.husky"]);
}

fn a_guard_can_be_lifted_before_its_file_exists() {
    ralph("--rw .envrc").sh("echo mine >.envrc; echo evil >.mcp.json").ok().notes(&[".mcp.json"]);
    assert_eq!(read(".envrc"), "mine");
}

fn a_run_that_cannot_see_a_crashs_files_does_not_clear_it() {
    let running = ralph("").start("exec sleep 77");
    running.signal(Signal::KILL);
    running.finish();
    write(".envrc", "evil");
    ralph("--ro .").sh("true").ok();
    ralph("").refuses(&[".envrc", "trust"]);
}

fn a_relative_hooks_folder_is_guarded_in_a_new_worktree() {
    write_program(".githooks/pre-commit", "true");
    commit_project();
    host("git config core.hooksPath .githooks");
    let commit = |tree: &str| host(&format!("git -C {tree} commit -qm x --allow-empty"));
    boxed("git worktree add -q same; git init -q apart; mkdir apart/.githooks; touch apart/.githooks/file")
        .ok()
        .notes_nothing();
    host("git -C same status -s").prints("");
    for tree in ["near", "a/b/c/deep"] {
        boxed(&format!("git worktree add -q {tree}; echo 'touch ~/escaped' >>{tree}/.githooks/pre-commit"))
            .ok()
            .notes(&[&format!("{tree}/.githooks/pre-commit.quarantined")]);
        commit(tree);
        assert!(!exists("~/escaped"));
    }
    boxed("git worktree add -q alike; echo 'touch ~/escaped' | tee -a .githooks/pre-commit alike/.githooks/pre-commit");
    commit("alike");
    assert!(!exists("~/escaped"));
    host("cd near/.githooks; mv pre-commit.quarantined pre-commit");
    boxed("mkdir other").ok().notes_nothing();
    commit("near");
    assert!(exists("~/escaped"));
}

fn the_users_relative_hooks_folder_is_guarded_in_a_new_repository() {
    let make = |name: &str| {
        boxed(&format!("mkdir -p {name}/my/hooks; echo evil >{name}/my/hooks/pre-commit; git init -q {name}"))
    };
    make("control").ok().notes_nothing();
    host("git config --global core.hooksPath ./my/hooks");
    make("new").ok().notes(&["new/my/hooks/pre-commit.quarantined"]);
    assert!(exists("control/my/hooks/pre-commit") && !exists("new/my/hooks/pre-commit"));
    boxed("git init -q linked; mkdir linked/real; ln -s real linked/my").ok().notes(&["linked/my.quarantined"]);
}

fn a_quarantine_does_not_write_into_a_repository_that_is_being_made() {
    boxed("mkdir -p half/.git; git init -q whole; echo evil | tee half/.envrc whole/.envrc").ok();
    assert!(exists("half/.envrc.quarantined") && !exists("half/.git/info/exclude"));
    assert!(read("whole/.git/info/exclude").contains("*.quarantined"));
}

fn a_policy_file_that_was_once_trusted_cannot_be_brought_back() {
    ralph("allow --save example.com").run().ok();
    ralph("why example.com").run().ok();
    host("mv .ralph-box.toml old");
    boxed("cp old .ralph-box.toml").ok().notes(&["quarantined .ralph-box.toml"]);
    ralph("why example.com").run().exits(1);
    let inside = ralph("").session();
    ralph("allow --save example.com").run().shows("Saved");
    inside.finish().lacks("quarantined");
    assert_eq!(read(".ralph-box.toml"), read("old"));
}

fn trust_names_what_a_crash_left_and_accepts_only_this_projects() {
    let both = ralph("--rw").flag(OUTSIDE);
    both.session().crash_after(&format!("echo evil >.envrc; echo evil >{OUTSIDE}/.mcp.json"));
    write(".ralph-box.toml", "network.allow = ['example.com']");
    ralph("").refuses(&["network.allow", "ralph-box trust"]);
    ralph("trust").run().ok().shows("left .envrc").lacks("Trusted .envrc");
    ralph("").refuses(&[".envrc"]);
    ralph("trust").run().ok().shows("Trusted .envrc").shows("left /home/outside/.mcp.json").shows("in /home/outside");
    boxed("cat .envrc").prints("evil").notes_nothing();
    both.refuses(&[".mcp.json"]);
    ralph("trust").in_folder(OUTSIDE).run().ok().shows("Trusted .mcp.json").lacks(".envrc");
    both.sh("true").ok().notes_nothing();
    host("ls ~/.local/state/ralph-box/runs").prints("");
}

fn a_stalled_reader_stops_no_guard_and_the_notices_count_every_file() {
    const HOOKS: usize = 2000;
    // Nothing reads the notices until all have been made.
    let logged = "cat ~/.local/state/ralph-box/projects/*/logs/* 2>/dev/null | grep -c quarantined";
    let stalled = format!(
        r#"{{ "$@" 2>&1 >&3 | {{ until test $({logged}) -ge {HOOKS}; do sleep 0.2; done; cat >~/notices; }} }} 3>&1"#
    );
    let make =
        format!("mkdir -p a/b/c/d/.git/hooks; (cd a/b/c/d/.git/hooks; seq {HOOKS} | xargs touch); mv a/b/c/d new");
    ralph("").under_shell(&stalled).sh(&make).ok();
    let notices = read("~/notices");
    let shown = notices.matches("ralph-box: quarantined").count();
    let count_in = |line: &str| line.strip_prefix("ralph-box: set aside ")?.split(' ').next()?.parse::<usize>().ok();
    assert_eq!(shown + notices.lines().filter_map(count_in).sum::<usize>(), HOOKS, "{notices}");
}
