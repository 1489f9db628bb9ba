//! Files that the host runs without being asked, and that exist when the box starts.

use std::fs;

use crate::git::add_submodule;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        guarded_files_are_read_only,
        a_change_of_mode_stopped_or_undone_at_once,
        a_change_through_a_hard_link_stopped_or_undone_at_once,
        a_guarded_link_protects_its_target_whatever_it_is,
        a_link_deep_in_a_guarded_folder_protects_its_target,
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
        a_hard_link_that_a_box_can_write_refuses_the_run,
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

const CHANGE_MODE: &str = "chmod +x $f";
const CHANGE_THROUGH_LINK: &str = "mkdir -p a/b/c/d; ln $f a/b/c/d/link; echo x >>a/b/c/d/link";

#[track_caller]
fn assert_withstands(inside: &mut Session, path: &str, change: &str) {
    let state = || Some((fs::read(expand(path)).ok()?, fs::metadata(expand(path)).ok()?.permissions()));
    let before = state();
    inside.stopped_or_undone(&format!("f={path}; {change}"), || state() == before);
}

#[track_caller]
fn assert_guarded(inside: &mut Session, path: &str) {
    inside.sh(&format!("cat {path}")).prints(&read(path));
    for change in ["echo x >>$f", "rm $f", "mv $f moved", "touch new; mv new $f"] {
        assert_withstands(inside, path, change);
    }
    if on_landlock() {
        inside.running.wait_for_stderr("put back ");
    } else {
        // A mount stops these path by path. Undoing them is the same for all, and has tests of its own.
        assert_withstands(inside, path, CHANGE_MODE);
        assert_withstands(inside, path, CHANGE_THROUGH_LINK);
    }
}

fn a_change_of_mode_stopped_or_undone_at_once() {
    write(".envrc", "# mine");
    assert_withstands(&mut ralph("").session(), ".envrc", CHANGE_MODE);
}

fn a_change_through_a_hard_link_stopped_or_undone_at_once() {
    write(".vscode/tasks.json", "{}");
    assert_withstands(&mut ralph("").session(), ".vscode/tasks.json", CHANGE_THROUGH_LINK);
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
    inside.finish().quarantines_no_new_file();
}

fn hooks_and_config_are_read_only() {
    commit_project();
    write_program(".git/hooks/pre-commit", "touch hook-ran");
    let mut inside = ralph("").session();
    assert_guarded(&mut inside, ".git/hooks/pre-commit");
    assert_guarded(&mut inside, ".git/config");
    inside.stopped_or_undone("touch .git/hooks/post-commit", || !exists(".git/hooks/post-commit"));
    inside.sh("git commit -qm work --allow-empty").ok();
    assert!(exists("hook-ran"));
}

fn the_parents_of_a_guarded_file_cannot_be_renamed() {
    write("a/.vscode/tasks.json", "{}");
    commit_project();
    write_program(".git/hooks/update", "true");
    let mut inside = ralph("").session();
    for folder in [".git/hooks", ".git", "a/.vscode", "a"] {
        let in_place = || [".git/config", ".git/hooks/update", "a/.vscode/tasks.json"].into_iter().all(exists);
        inside.stopped_or_undone(&format!("mv {folder} {folder}-moved"), in_place);
        assert!(on_landlock() || !exists(&format!("{folder}-moved")));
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
        ralph("--rw . --rw").flag(broad).sh(change).stopped_or_undone(exact);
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
    if on_landlock() {
        // It can't tell whose change it is.
        host("echo '# saved' >saved; mv saved .envrc");
        inside.finish().notes(&["put back .envrc"]);
        return assert_eq!([".envrc", ".envrc.quarantined"].map(read), ["# mine", "# saved"]);
    }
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
    if !on_landlock() {
        plant(&[".env"]);
    }
    let first = ralph("").session();
    let mut second = ralph("").session();
    first.finish().notes_nothing();
    assert_guarded(&mut second, ".envrc");
    second.sh("test ! -e .env || cat .env; echo evil >.mcp.json").ok().leaks_nothing();
    second.finish().notes(&[".mcp.json"]);
    assert!(!exists(".mcp.json"));
}

fn no_placeholder_appears_before_during_or_after_a_run() {
    commit_project();
    plant(&[".env"]);
    let look = || listing("~/project /tmp /var/tmp /dev/shm");
    let before = look();
    let launch = ralph("--deny missing");
    let launch = if launch.is_refused_by_landlock() { ralph("") } else { launch };
    let inside = launch.session();
    assert_eq!(look(), before);
    inside.finish();
    assert_eq!(look(), before);
    let inside = launch.session();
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

fn a_link_deep_in_a_guarded_folder_protects_its_target() {
    write("docs/skill.md", "# mine");
    host("mkdir -p .claude/skills/a/b; ln -s ../../../../docs/skill.md .claude/skills/a/b/SKILL.md");
    let mut inside = ralph("").session();
    assert_guarded(&mut inside, "docs/skill.md");
    inside.sh("echo x >docs/other.md").ok();
    inside.finish().lacks("too many");
    host("cd .claude/skills; seq 2000 | xargs mkdir");
    boxed("true").ok().notes(&[".claude/skills", "too many folders"]);
}

fn a_hard_link_that_a_box_can_write_refuses_the_run() {
    commit_project();
    write(".claude/skills/a/SKILL.md", "# mine");
    write_program(".git/hooks/pre-commit", "true");
    host(&format!("ln .git/hooks/pre-commit .git/hooks/pre-push; cp -al . {OUTSIDE}/backup"));
    boxed("true").ok().notes_nothing();
    ralph("--rw .git/config").sh("ln .git/config .git/keep").ok();
    let refusal = ralph("").exec(&["true"]).refused(&[".git/config", "hard link .git/keep"]).stderr;
    host(&refusal[refusal.rfind("cp ").unwrap()..]);
    boxed("echo '# evil' >>.git/keep").ok().notes_nothing();
    assert!(!read(".git/config").contains("evil"));
    for (file, link) in [
        (".git/hooks/pre-push", "node_modules/a/b/c/link".to_owned()),
        (".claude/skills/a/SKILL.md", format!("{}/link", stored_home())),
    ] {
        host(&format!("mkdir -p $(dirname {link}); ln {file} {link}"));
        ralph("").refuses(&["hard link", &link]);
        host(&format!("rm {link}"));
    }
    boxed("true").ok();
}
