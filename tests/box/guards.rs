//! Files that the host runs without being asked, and that exist when the box starts.

use crate::git::add_submodule;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        guarded_files_are_read_only,
        a_guarded_link_protects_its_target_whatever_it_is,
    }
    [Git] => {
        git_stashes_and_switches_around_guarded_files,
        the_users_global_hooks_run,
        hooks_and_config_are_read_only,
        the_parents_of_a_guarded_file_cannot_be_renamed,
        what_the_config_points_at_is_guarded,
        a_submodules_hooks_config_and_pointer_are_guarded,
        a_worktrees_pointers_are_guarded,
        rw_lifts_a_guard_only_with_the_exact_path,
        a_guarded_file_stays_guarded_after_the_host_saves_it,
        guards_hold_in_one_box_when_another_in_the_project_ends,
        no_placeholder_appears_before_during_or_after_a_run,
    }
};

pub const GUARDED: [&str; 13] = [
    ".envrc",
    ".vscode/tasks.json",
    ".vscode/settings.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".mcp.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    "opencode.json",
    ".opencode/plugins/a.js",
    ".aider.conf.yml",
    ".amp/plugins/a.ts",
    ".ralph-box.toml",
];

#[track_caller]
fn assert_guarded(inside: &mut Session, path: &str) {
    let before = read(path);
    inside.sh(&format!("cat {path}")).prints(&before);
    for attempt in
        ["echo x >>$f", "chmod +x $f", "rm $f", "mv $f moved", "touch new; mv new $f", "ln $f link; echo x >>link"]
    {
        inside.sh(&format!("f={path}; {attempt}")).fails();
    }
    assert_eq!(read(path), before);
}

fn guarded_files_are_read_only() {
    for path in GUARDED {
        write(path, "# mine");
    }
    let mut inside = ralph("").session();
    for path in GUARDED {
        assert_guarded(&mut inside, path);
    }
    inside.sh("touch .vscode/notes .claude/notes").ok();
    inside.finish().lacks("quarantined");
}

fn hooks_and_config_are_read_only() {
    commit_project();
    write_program(".git/hooks/pre-commit", "touch hook-ran");
    let mut inside = ralph("").session();
    assert_guarded(&mut inside, ".git/hooks/pre-commit");
    assert_guarded(&mut inside, ".git/config");
    inside.sh("touch .git/hooks/post-commit").fails();
    inside.sh("git commit -qm work --allow-empty").ok();
    assert!(exists("hook-ran"));
}

fn the_parents_of_a_guarded_file_cannot_be_renamed() {
    write("a/.vscode/tasks.json", "{}");
    commit_project();
    let mut inside = ralph("").session();
    for folder in [".git", ".git/hooks", "a", "a/.vscode"] {
        inside.sh(&format!("mv {folder} {folder}-moved")).fails();
        assert!(!exists(&format!("{folder}-moved")));
    }
    inside.sh("mkdir b; mv b c").ok();
}

fn what_the_config_points_at_is_guarded() {
    commit_project();
    write("tools/hooks/pre-commit", "true");
    write("first.inc", "[include]\npath = second.inc");
    write("second.inc", "# mine");
    host("git config core.hooksPath tools/hooks; git config include.path ../first.inc");
    let mut inside = ralph("").session();
    for path in ["tools/hooks/pre-commit", "first.inc", "second.inc"] {
        assert_guarded(&mut inside, path);
    }
}

fn a_submodules_hooks_config_and_pointer_are_guarded() {
    add_submodule();
    write(".git/modules/lib/hooks/pre-commit", "true");
    let mut inside = ralph("").session();
    for path in ["lib/.git", ".git/modules/lib/config", ".git/modules/lib/hooks/pre-commit"] {
        assert_guarded(&mut inside, path);
    }
}

fn a_worktrees_pointers_are_guarded() {
    commit_project();
    host("git worktree add -q ~/linked");
    let mut inside = ralph("").in_folder("~/linked").session();
    for path in ["~/linked/.git", "~/project/.git/worktrees/linked/commondir"] {
        assert_guarded(&mut inside, path);
    }
}

fn rw_lifts_a_guard_only_with_the_exact_path() {
    write(".vscode/tasks.json", "{}");
    commit_project();
    for (broad, exact, change) in [
        (".vscode", ".vscode/tasks.json", "echo x >.vscode/tasks.json"),
        (".git", ".git/hooks", "echo x >.git/hooks/pre-commit"),
    ] {
        ralph("--rw . --rw").flag(broad).sh(change).fails();
        ralph("--rw").flag(exact).sh(change).ok().notes_nothing();
    }
    host("cat .vscode/tasks.json .git/hooks/pre-commit").prints("x\nx");
}

fn a_guarded_link_protects_its_target_whatever_it_is() {
    write("real-envrc", "# mine");
    write("editor/tasks.json", "{}");
    host("ln -s real-envrc .envrc; ln -s editor .vscode; ln -s nothing .mcp.json; ln -s opencode.json opencode.json");
    let mut inside = ralph("").session();
    assert_guarded(&mut inside, "real-envrc");
    assert_guarded(&mut inside, "editor/tasks.json");
    inside.sh("echo evil >nothing || :; rm .envrc && echo evil >.envrc");
    inside.finish();
    host("cat .envrc .mcp.json || :").lacks("evil");
}

fn a_guarded_file_stays_guarded_after_the_host_saves_it() {
    write(".envrc", "# mine");
    commit_project();
    let mut inside = ralph("").session();
    for save in SAVES.repeat(2) {
        host(&format!("f=.envrc; echo '# saved' >$f.new; {save}; git config alias.s 'status -s'"));
        within(2, "the covers", || !inside.sh("test -w .envrc || test -w .git/config").status.success());
        assert_guarded(&mut inside, ".git/config");
    }
    inside.finish().lacks("quarantined");
    assert_eq!(read(".envrc"), "# saved");
}

fn guards_hold_in_one_box_when_another_in_the_project_ends() {
    write(".envrc", "# mine");
    commit_project();
    plant(&[".env"]);
    let first = ralph("").session();
    let mut second = ralph("").session();
    first.finish().notes_nothing();
    assert_guarded(&mut second, ".envrc");
    second.sh("cat .env; echo evil >.mcp.json").ok().leaks_nothing();
    second.finish().notes(&[".mcp.json"]);
    assert!(!exists(".mcp.json"));
}

fn no_placeholder_appears_before_during_or_after_a_run() {
    commit_project();
    plant(&[".env"]);
    let look = || listing("~/project /tmp /var/tmp /dev/shm");
    let before = look();
    let inside = ralph("--deny missing").session();
    assert_eq!(look(), before);
    inside.finish();
    assert_eq!(look(), before);
    let inside = ralph("--deny missing").session();
    inside.running.signal(Signal::KILL);
    inside.running.finish();
    assert_eq!(look(), before);
}

fn git_stashes_and_switches_around_guarded_files() {
    write(".envrc", "one");
    commit_project();
    host("git switch -qc other; echo second >.envrc; git commit -qam two; git switch -q main");
    write(".mcp.json", "{}");
    boxed("echo new >new; git stash -qu; test ! -e new; git stash pop -q >/dev/null; cat new").prints("new");
    boxed("git switch -q other || :; git add -A; git commit -qm work").ok();
    host("git show other:.envrc other:new").prints("second\nnew");
}

fn the_users_global_hooks_run() {
    commit_project();
    write_program("~/hooks/pre-commit", "echo stopped; exit 1");
    boxed("git commit -q --allow-empty -m control").ok();
    host("git config --global core.hooksPath '~/hooks'");
    boxed("git commit -q --allow-empty -m x 2>&1").fails().shows("stopped");
}
