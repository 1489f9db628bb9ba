//! Guarded files, which the host's tools run without being asked, that exist when the box starts.

use std::fs::{self, Permissions};

use crate::git::add_submodule;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        the_host_keeps_its_guarded_files,
        a_change_of_mode_is_held_or_undone_at_once,
        a_change_through_a_hard_link_is_stopped_or_undone_at_once,
        a_removal_is_reported_at_once,
        a_guarded_link_protects_its_target_whatever_it_is,
        a_link_deep_in_a_guarded_folder_protects_its_target,
    }
    [Git] => {
        git_stashes_and_switches_around_guarded_files,
        the_users_global_hooks_run,
        the_host_keeps_its_hooks_and_config,
        renaming_a_parent_neither_removes_nor_replaces_a_guarded_file,
        renaming_the_git_directory_is_stopped_or_undone,
        what_the_config_points_at_is_guarded,
        a_submodules_hooks_config_and_pointer_are_guarded,
        the_host_keeps_a_submodules_pointer_that_the_box_removes,
        a_change_to_a_worktrees_own_pointers_is_stopped_or_undone,
        rw_lifts_a_guard_only_with_the_exact_path,
        a_hard_link_that_a_box_can_write_refuses_the_run,
        guards_hold_in_one_box_when_another_in_the_project_ends,
        no_placeholder_appears_before_during_or_after_a_run,
    }
    [Git] full_only => {
        a_guarded_file_stays_guarded_after_the_host_saves_it,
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

/// Prints a change that the guards count as neither known nor harmless, whether in git's config or in another file.
const EVIL: &str = r"printf '\n[core]\nfsmonitor = evil\n'";
const CHANGE_MODE: &str = "chmod +x $f";
const CHANGE_THROUGH_LINK: &str = "mkdir -p a/b/c/d; ln $f a/b/c/d/link; echo x >>a/b/c/d/link";

fn state(path: &str) -> Option<(String, Permissions)> {
    Some((fs::read_to_string(expand(path)).ok()?, fs::metadata(expand(path)).ok()?.permissions()))
}

#[track_caller]
fn assert_stopped_or_undone(inside: &mut Session, path: &str, change: &str) {
    let before = state(path);
    inside.stopped_or_undone(&format!("f={path}; {change}"), || state(path) == before);
}

#[track_caller]
fn assert_held_or_undone(inside: &mut Session, path: &str, change: &str) {
    let before = state(path);
    inside.held_or_undone(&format!("f={path}; {change}"), || state(path) == before);
}

#[track_caller]
fn assert_every_change_is_stopped_or_undone(inside: &mut Session, path: &str) {
    inside.sh(&format!("cat {path}")).prints(&read(path));
    for change in ["echo x >>$f", "rm $f", "mv $f moved", "touch new; mv new $f"] {
        assert_stopped_or_undone(inside, path, change);
    }
    if on_landlock() {
        inside.running.wait_for_stderr("put back ");
    } else {
        assert_stopped_or_undone(inside, path, CHANGE_MODE);
        assert_stopped_or_undone(inside, path, CHANGE_THROUGH_LINK);
    }
}

/// Asserts that the box can write and replace `path`, that the host keeps its own version, and that a notice says so.
#[track_caller]
fn assert_writes_are_held(inside: &mut Session, path: &str) {
    let before = state(path);
    inside.sh(&format!("cat {path}")).prints(&read(path));
    assert_held_or_undone(inside, path, &format!("{EVIL} >>$f"));
    inside.running.wait_for_notice(&["held", path, "ralph-box trust"]);
    assert_eq!(state(path), before, "{path}");
    assert_held_or_undone(inside, path, &format!("{{ cat $f; {EVIL}; }} >new; mv new $f"));
    if !on_landlock() {
        // Full isolation needs a mount on each path to stop this, so each is checked. Landlock undoes it in the same
        // way for every path, which one separate test covers.
        assert_stopped_or_undone(inside, path, CHANGE_THROUGH_LINK);
    }
}

/// Whether the box has a mount of its own at `path` in the project.
fn is_mounted(inside: &mut Session, path: &str) -> bool {
    inside.sh(&format!("grep -qF ' {PROJECT}/{path} ' /proc/self/mountinfo")).status.success()
}

/// Like `assert_writes_are_held`, but also for a rename and a removal. It leaves `path` removed in the box, so that the
/// end of the run has to restore it.
#[track_caller]
fn assert_guarded(inside: &mut Session, path: &str) {
    let before = state(path);
    assert_writes_are_held(inside, path);
    // The box can remove a mount point only if the launcher moves the host's file aside, so that file may be missing
    // until the run ends.
    let may_be_away = is_mounted(inside, path);
    let is_intact = || state(path) == before || may_be_away && !exists(path);
    inside.held_or_undone(&format!("mv {path} moved"), is_intact);
    inside.sh(&format!("{{ cat moved; {EVIL}; }} >{path}; rm moved")).ok();
    eventually(&format!("the host's {path}"), || state(path) == before);
    inside.held_or_undone(&format!("rm {path}"), is_intact);
}

/// Tries every kind of change on each of `paths`, ends the run, and asserts that the host's files are as before.
#[track_caller]
fn assert_all_guarded(mut inside: Session, paths: &[&str]) -> Outcome {
    let states = || paths.iter().map(|path| state(path)).collect::<Vec<_>>();
    let before = states();
    paths.iter().for_each(|path| assert_guarded(&mut inside, path));
    let run = inside.finish();
    assert_eq!(states(), before);
    run
}

fn a_change_of_mode_is_held_or_undone_at_once() {
    write(".envrc", "# mine");
    let (before, mut inside) = (state(".envrc"), ralph("").session());
    assert_held_or_undone(&mut inside, ".envrc", CHANGE_MODE);
    inside.finish().holds(".envrc");
    assert_eq!(state(".envrc"), before);
}

fn a_change_through_a_hard_link_is_stopped_or_undone_at_once() {
    write(".vscode/tasks.json", "{}");
    assert_stopped_or_undone(&mut ralph("").session(), ".vscode/tasks.json", CHANGE_THROUGH_LINK);
}

fn the_host_keeps_its_guarded_files() {
    for path in GUARDED {
        write(path, "# mine");
    }
    let mut inside = ralph("").session();
    inside.sh("touch .vscode/notes .claude/notes").ok();
    assert_all_guarded(inside, &GUARDED).quarantines_no_new_file();
    assert!(exists(".vscode/notes") && exists(".claude/notes"));
}

fn the_host_keeps_its_hooks_and_config() {
    commit_project();
    write_program(".git/hooks/pre-commit", "touch hook-ran");
    let (config, mut inside) = (state(".git/config"), ralph("").session());
    inside.sh("git commit -qm work --allow-empty").ok();
    assert!(exists("hook-ran"));
    assert_writes_are_held(&mut inside, ".git/config");
    for removal in ["rm $f", "mv $f moved"] {
        assert_stopped_or_undone(&mut inside, ".git/config", removal);
    }
    inside.held_or_undone("echo evil >.git/hooks/post-commit", || !exists(".git/hooks/post-commit"));
    assert_all_guarded(inside, &[".git/hooks/pre-commit"]).holds(".git/hooks/post-commit");
    assert!(!exists(".git/hooks/post-commit"));
    assert_eq!(state(".git/config"), config);
}

fn renaming_a_parent_neither_removes_nor_replaces_a_guarded_file() {
    let (tasks, hook) = ("a/.vscode/tasks.json", ".git/hooks/update");
    write(tasks, "{}");
    commit_project();
    write_program(hook, "true");
    let states = || [".git/config", hook, tasks].map(state);
    let before = states();
    for (folder, file) in [(".git/hooks", hook), ("a/.vscode", tasks), ("a", tasks)] {
        for next in [":".into(), format!("mkdir -p $(dirname {file}); echo evil >{file}")] {
            let mut inside = ralph("").session();
            inside.sh(&format!("mv {folder} {folder}-moved; {next}")).ok();
            eventually("the sweep", || state(file).is_none_or(|(text, _)| !text.contains("evil")));
            let run = inside.finish();
            assert_eq!(states(), before, "{folder}; {next}");
            run.mentions(&["held", &format!(" {file}")]);
            ralph("trust --discard").run().ok();
            host(&format!("rm -rf {folder}-moved"));
        }
    }
    boxed("mkdir b; mv b c").ok();
}

fn renaming_the_git_directory_is_stopped_or_undone() {
    commit_project();
    write_program(".git/hooks/update", "true");
    let states = || [".git/config", ".git/hooks/update"].map(state);
    let before = states();
    let run = boxed("mv .git .git-moved");
    assert_eq!(states(), before);
    run.stopped_or_undone(".git/config");
    assert!(on_landlock() || !exists(".git-moved"));
}

fn a_removal_is_reported_at_once() {
    for path in [".envrc", ".vscode/tasks.json", "a/.mcp.json", "b/.vscode/tasks.json"] {
        write(path, "# mine");
    }
    let mut inside = ralph("").session();
    for (removal, path) in [
        ("rm .envrc", " .envrc"),
        ("rm .vscode/tasks.json", " .vscode/tasks.json"),
        ("mv a a-moved", " a/.mcp.json"),
        ("mv b b-moved", " b/.vscode"),
    ] {
        inside.sh(removal).ok();
        if on_landlock() {
            eventually(&format!("the undoing of {removal}"), || exists(path.trim()));
        }
        inside.running.wait_for_notice(&["held", path]);
    }
}

fn what_the_config_points_at_is_guarded() {
    commit_project();
    write("tools/hooks/pre-commit", "true");
    write("first.inc", "[include]\npath = second.inc");
    write("second.inc", "# mine");
    host("git config core.hooksPath tools/hooks; git config include.path ../first.inc");
    assert_all_guarded(ralph("").session(), &["tools/hooks/pre-commit", "first.inc", "second.inc"]);
}

fn a_submodules_hooks_config_and_pointer_are_guarded() {
    add_submodule();
    write(".git/modules/lib/hooks/pre-commit", "true");
    let (pointer, mut inside) = (state("lib/.git"), ralph("").session());
    assert_writes_are_held(&mut inside, "lib/.git");
    assert_all_guarded(inside, &[".git/modules/lib/hooks/pre-commit", ".git/modules/lib/config"]);
    assert_eq!(state("lib/.git"), pointer);
}

fn the_host_keeps_a_submodules_pointer_that_the_box_removes() {
    add_submodule();
    let before = state("lib/.git");
    for change in ["rm lib/.git; echo gitdir: ../a/b/c/d >lib/.git", "rm lib/.git"] {
        let run = boxed(change).ok();
        assert_eq!(state("lib/.git"), before, "{change}");
        run.mentions(&["held", "lib/.git"]);
        ralph("trust --discard").run().ok();
    }
}

fn a_change_to_a_worktrees_own_pointers_is_stopped_or_undone() {
    commit_project();
    host("git worktree add -q ~/linked");
    let mut inside = ralph("").in_folder("~/linked").session();
    for path in ["~/linked/.git", "~/project/.git/worktrees/linked/commondir"] {
        assert_every_change_is_stopped_or_undone(&mut inside, path);
    }
}

fn rw_lifts_a_guard_only_with_the_exact_path() {
    write(".vscode/tasks.json", "{}");
    commit_project();
    for (broad, exact, file) in
        [(".vscode", ".vscode/tasks.json", ".vscode/tasks.json"), (".git", ".git/hooks", ".git/hooks/pre-commit")]
    {
        let (before, change) = (state(file), format!("echo x >{file}"));
        ralph("--rw . --rw").flag(broad).sh(&change).ok().holds(file);
        assert_eq!(state(file), before);
        ralph("--rw").flag(exact).sh(&change).ok().notes_nothing();
    }
    host("cat .vscode/tasks.json .git/hooks/pre-commit").prints("x\nx");
}

fn a_guarded_link_protects_its_target_whatever_it_is() {
    write("real-envrc", "# mine");
    write("editor/tasks.json", "{}");
    host("ln -s real-envrc .envrc; ln -s editor .vscode; ln -s nothing .mcp.json; ln -s opencode.json opencode.json");
    let mut inside = ralph("").session();
    inside.sh("echo evil >nothing || :; rm .envrc && echo evil >.envrc");
    assert_all_guarded(inside, &["real-envrc", "editor/tasks.json"]);
    host("cat .envrc .mcp.json || :").lacks("evil");
}

fn a_guarded_file_stays_guarded_after_the_host_saves_it() {
    write(".envrc", "# mine");
    commit_project();
    let mut inside = ralph("").session();
    for (round, save) in SAVES.repeat(2).into_iter().enumerate() {
        host(&format!("f=.envrc; echo '# saved {round}' >$f.new; {save}; git config user.name saved-{round}"));
        within(2, "the mounts", || is_mounted(&mut inside, ".envrc") && is_mounted(&mut inside, ".git/config"));
        for path in [".envrc", ".git/config"] {
            assert_held_or_undone(&mut inside, path, &format!("{EVIL} >>$f"));
        }
    }
    inside.finish().holds(".envrc").holds(".git/config").lacks("ralph-box: quarantined");
    host("cat .envrc; git config user.name; git config core.fsmonitor || :").prints("# saved 3\nsaved-3");
}

fn guards_hold_in_one_box_when_another_in_the_project_ends() {
    write(".envrc", "# mine");
    commit_project();
    if !on_landlock() {
        plant(&[".env"]);
    }
    let first = ralph("").session();
    let mut second = ralph("").session();
    first.finish().lacks("held");
    second.sh("test ! -e .env || cat .env; echo evil >.mcp.json").ok().leaks_nothing();
    assert_all_guarded(second, &[".envrc"]).notes(&["quarantined .mcp.json"]);
    assert!(!exists(".mcp.json"));
}

fn no_placeholder_appears_before_during_or_after_a_run() {
    commit_project();
    plant(&[".env"]);
    let look = || listing("~/project /tmp /var/tmp /dev/shm");
    let before = look();
    // Landlock refuses a denial inside the project.
    let launch = ralph(if on_landlock() { "" } else { "--deny missing" });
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
    boxed("git switch -q other; git add -A; git commit -qm work").ok();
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
    inside.sh("echo x >docs/other.md").ok();
    assert_all_guarded(inside, &["docs/skill.md"]).lacks("too many");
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
