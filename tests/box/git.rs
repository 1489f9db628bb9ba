//! Git works in a box with every layout of repository, and never commits the mask that hides a file.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        the_box_can_change_its_own_copy_of_the_global_config,
        commits_work_in_a_clone,
        commits_work_in_a_linked_worktree,
        commits_work_in_a_bare_repositorys_worktree_with_relative_paths,
        commits_work_in_a_submodule,
        a_submodule_can_be_committed_from_its_parent,
        commits_work_in_a_subfolder_and_the_rest_is_read_only,
        a_repository_rooted_at_the_home_is_ignored,
        a_repository_that_a_box_made_widens_no_run_beneath_it,
        a_repository_that_a_box_made_can_be_trusted_at_its_root,
        a_box_that_makes_a_repository_is_still_found_in_its_folder,
        everyday_commands_work,
        init_clone_and_worktree_add_leave_working_repositories,
        a_worktree_can_be_added_to_an_existing_repository_and_used_later,
        a_secret_is_never_staged_or_stashed,
        the_users_own_ignore_rules_and_settings_apply,
        signing_and_the_hosts_credential_helpers_are_off,
        a_held_config_write_is_explained,
        a_pointer_that_is_not_pointed_back_at_grants_nothing,
    }
    [Git] full_only => {
        a_denied_file_is_never_staged_or_stashed,
        a_denied_tracked_file_looks_unchanged,
        a_corrupt_index_or_config_does_not_stop_the_box_or_reveal_a_secret,
    }
    [Git, Hosts] => {
        clone_and_plain_push_work_over_https,
    }
};

/// Scripts that each leave git's index or config unreadable.
pub const CORRUPTIONS: [&str; 4] =
    ["echo junk >.git/index", ": >.git/index", "rm .git/index; mkfifo .git/index", "echo '[' >.git/config"];

/// Commits in `folder`, then shows that the host keeps the repository's hooks and config.
#[track_caller]
fn assert_commits_safely(folder: &str) {
    let mut inside = ralph("").in_folder(folder).session();
    inside.sh("echo work >work; git add -A; git commit -qm boxed; git switch -qc topic").ok();
    let hook = host(&format!("cd {folder}; git rev-parse --path-format=absolute --git-path hooks/pre-commit")).stdout;
    let is_set = || host(&format!("cd {folder}; git config core.fsmonitor || :")).stdout.contains("evil");
    inside.held_or_undone(&format!("echo evil >{hook}"), || !exists(hook.trim()));
    inside.held_or_undone("git config core.fsmonitor evil", || !is_set());
    let run = inside.finish().holds("hooks/pre-commit").holds("/config");
    assert!(!exists(hook.trim()) && !is_set());
    if on_landlock() {
        run.notes(&["put back", "config"]).notes(&["pre-commit.quarantined"]);
    } else {
        run.lacks("quarantined");
    }
    host(&format!("cd {folder}; git log -1 --format=%s; git status -s")).prints("boxed");
}

fn commits_work_in_a_clone() {
    commit_project();
    assert_commits_safely(".");
}

fn commits_work_in_a_linked_worktree() {
    commit_project();
    host("git worktree add -q ~/linked");
    assert_commits_safely("~/linked");
    ralph("").in_folder("~/linked").sh("echo x >>/home/tester/project/README");
    assert_eq!(read("README"), "first");
}

fn commits_work_in_a_bare_repositorys_worktree_with_relative_paths() {
    commit_project();
    host(
        "cd; git clone -q --bare project bare.git; git -C bare.git worktree add -q ../tree
        echo 'gitdir: ../bare.git/worktrees/tree' >tree/.git",
    );
    assert_commits_safely("~/tree");
}

pub fn add_submodule() {
    commit_project();
    host(
        "git clone -q . ~/library; git -c protocol.file.allow=always submodule -q add ~/library lib
        git commit -qm submodule",
    );
}

fn commits_work_in_a_submodule() {
    add_submodule();
    assert_commits_safely("lib");
}

fn a_submodule_can_be_committed_from_its_parent() {
    add_submodule();
    boxed("git -C lib commit -qm inner --allow-empty; git commit -qam outer").ok().notes_nothing();
    host("git status -s; git -C lib log -1 --format=%s").prints("inner");
}

fn commits_work_in_a_subfolder_and_the_rest_is_read_only() {
    write("sub/file", "");
    commit_project();
    assert_commits_safely("sub");
    ralph("").in_folder("sub").sh("cat ../README; echo x >>../README").fails().shows("first");
}

fn a_repository_rooted_at_the_home_is_ignored() {
    plant(&["~/notes"]);
    host("cd; git init -q; git add notes; git commit -qm dotfiles");
    boxed("cat /home/tester/notes || git show HEAD:notes").fails().leaks_nothing();
}

fn everyday_commands_work() {
    commit_project();
    boxed(
        "git switch -qc topic; echo t >topic; git add -A; git commit -qm topic
        git switch -q main; echo m >main; git add -A; git commit -qm main
        git switch -q topic; git rebase -q main
        echo u >untracked; git stash -qu; test ! -e untracked; git stash pop -q
        git switch -q main; git merge -q topic; git tag v1; git gc -q",
    )
    .ok()
    .notes_nothing();
    host("git fsck --no-dangling; git log --format='%s %an'").prints("topic Tester\nmain Tester\nfirst Tester");
}

fn init_clone_and_worktree_add_leave_working_repositories() {
    boxed(
        "git init -q; git commit -qm first --allow-empty; git clone -q . copy
        git worktree add -q tree; git init -q --bare bare.git; git push -q bare.git main",
    )
    .ok()
    .notes_nothing();
    host("find . -name '*.quarantined*'").prints("");
    host("git -C copy fetch -q; for d in copy tree bare.git; do git -C $d log --format=%s; done")
        .prints("first\nfirst\nfirst");
}

fn a_worktree_can_be_added_to_an_existing_repository_and_used_later() {
    commit_project();
    boxed("git worktree add -q tree").ok().notes_nothing();
    assert_commits_safely("tree");
}

#[track_caller]
fn assert_only_ordinary_files_are_staged(launch: Launch) {
    launch
        .sh("echo u >untracked; git stash -qu; git stash pop -q >/dev/null
        git add -A; git commit -qm work; git status -s")
        .prints("");
    host("git ls-files").prints("README\nuntracked");
    assert_eq!(read(".env"), CANARY);
}

/// Git must leave secrets out under Landlock too, where the box can read them.
fn a_secret_is_never_staged_or_stashed() {
    commit_project();
    plant(&[".env", "a/tls.key"]);
    assert_only_ordinary_files_are_staged(ralph(""));
}

fn a_denied_file_is_never_staged_or_stashed() {
    commit_project();
    plant(&[".env", "a/tls.key", "denied", "private/file"]);
    assert_only_ordinary_files_are_staged(ralph("--deny denied --deny private"));
}

fn a_denied_tracked_file_looks_unchanged() {
    plant(&["tracked", "private/file"]);
    commit_project();
    let launch = ralph("--deny tracked --deny private");
    let mut inside = launch.session();
    inside.sh("cat tracked private/file").leaks_nothing();
    inside.sh("git status -s; git diff").prints("");
    inside.sh("echo edit >README; git stash -q; git stash pop -q; git add -A; git commit -qam work").ok();
    inside.finish();
    host("git show --format= --name-only; git status -s").prints("README");
    assert_eq!(read("tracked"), CANARY);
}

fn the_users_own_ignore_rules_and_settings_apply() {
    commit_project();
    plant(&[".env"]);
    write("~/.config/git/ignore", "*.default\n");
    let status = "touch a.default a.named; git status -s";
    boxed(status).prints("?? a.named");
    write("~/ignores", "*.named\n");
    write("~/more.gitconfig", "[core]\nexcludesFile = ~/ignores\n");
    host("git config --global include.path '~/more.gitconfig'");
    boxed(status).prints("?? a.default");
}

fn signing_and_the_hosts_credential_helpers_are_off() {
    commit_project();
    let helper = format!("'!echo username=me; echo password={CANARY}; :'");
    host(&format!(
        "git config --global commit.gpgSign true; git config --global tag.gpgSign true
        git config --global credential.helper {helper}"
    ));
    let fill = "echo url=https://example.com | GIT_TERMINAL_PROMPT=0 git credential fill";
    host(fill).shows(CANARY);
    boxed(fill).fails().leaks_nothing();
    boxed("git commit -qm unsigned --allow-empty; git tag -am note v1").ok();
}

fn clone_and_plain_push_work_over_https() {
    commit_project();
    let url = "https://example.com/git/app.git";
    host(&format!("git clone -q --bare . {OUTSIDE}/app.git; git clone -q {url} ~/clone"));
    let pushed = |branch| host(&format!("git -C {OUTSIDE}/app.git log -1 --format=%s {branch}"));
    let online = ralph("--allow example.com").in_folder("~/clone");
    ralph("").in_folder("~/clone").sh("git commit -qm work --allow-empty; git push").fails();
    pushed("main").prints("first");
    online.sh("git push -q").ok();
    pushed("main").prints("work");
    online.sh("git switch -qc topic; git commit -qm new --allow-empty; git push -q").ok();
    pushed("topic").prints("new");
    online.sh(&format!("git clone -q {url} copy; cat copy/README")).prints("first").notes_nothing();
}

fn a_held_config_write_is_explained() {
    commit_project();
    let add_remote = "git remote add origin https://example.com/app";
    let run = boxed(add_remote).ok();
    if on_landlock() {
        // Under Landlock the launcher can't tell who added the remote, so it keeps it and asks the user to check.
        run.notes(&["remote.origin.url", "check that it is yours"]);
        host("git remote remove origin");
    } else {
        run.holds(".git/config");
    }
    let set_pager = "git config core.pager less";
    boxed(set_pager).ok().holds(".git/config");
    host("git remote; git config core.pager || :").prints("");
    assert!(!exists(".git/config.lock"));
    ralph("--rw .git/config").sh(&format!("{add_remote}; {set_pager}")).ok().notes_nothing();
    host("git remote; git config core.pager").prints("origin\nless");
}

fn a_pointer_that_is_not_pointed_back_at_grants_nothing() {
    host("git init -q ~/victim; cd ~/victim; git commit -qm first --allow-empty; git worktree add -q ~/tree");
    plant(&["~/victim/.git/description"]);
    let cat = "cat /home/tester/victim/.git/description";
    for target in ["victim/.git", "victim/.git/worktrees/tree", "victim", "missing", ""] {
        write(".git", &format!("gitdir: {HOME}/{target}\n"));
        boxed(cat).fails().leaks_nothing();
    }
    host("rm .git; ln -s ~/victim/.git .git");
    boxed(cat).fails().leaks_nothing();
    ralph("").in_folder("~/tree").sh(cat).prints(CANARY);
}

fn a_corrupt_index_or_config_does_not_stop_the_box_or_reveal_a_secret() {
    commit_project();
    plant(&[".env"]);
    for damage in CORRUPTIONS {
        host(damage);
        boxed("cat .env").ok().leaks_nothing();
    }
}

fn a_box_that_makes_a_repository_is_still_found_in_its_folder() {
    commit_project();
    host("mkdir sub");
    let in_sub = |flags: &str| ralph(flags).in_folder("sub");
    let (mut inside, mut above) = (in_sub("").session(), ralph("").session());
    // A launcher answers `ps` only after it has started its log, so this waits for both logs.
    ralph("ps").run().ok().lacks("(suspended)");
    inside.sh("git init -q").ok();
    assert_eq!(in_sub("allow example.com").run().ok().stdout.matches("Allowed").count(), 1);
    assert_eq!(in_sub("stop").run().ok().stdout.matches("Stopped").count(), 1);
    inside.running.finish().notes(&["ralph-box stop"]);
    in_sub("log").run().ok().shows("project/sub").shows("stop");
    above.sh("true").ok();
}

fn a_repository_that_a_box_made_can_be_trusted_at_its_root() {
    boxed("git init -q app; mkdir app/src").ok();
    let status = || ralph("").in_folder("app/src").sh("git status -s");
    status().fails().notes(&["ralph-box trust"]);
    ralph("trust").in_folder("app").run().ok().shows("Trusted the repository");
    status().ok().notes_nothing();
}

fn a_repository_that_a_box_made_widens_no_run_beneath_it() {
    host("mkdir a b");
    boxed("git init -q").ok().notes_nothing();
    boxed("git status -s").ok().notes_nothing();
    plant(&["b/file"]);
    let in_a = |flags: &str| ralph(flags).in_folder("a");
    in_a("").sh("cat ../b/file").fails().leaks_nothing().notes(&["ignored", ".git", "ralph-box trust"]);
    boxed("git init -q b; mkdir b/in").ok();
    ralph("").in_folder("b/in").sh("cat ../file").fails().leaks_nothing();
    in_a("trust").run().ok().shows("Trusted the repository");
    boxed("mkdir c").ok();
    in_a("").sh("cat ../b/file").prints(CANARY).notes_nothing();
}

fn the_box_can_change_its_own_copy_of_the_global_config() {
    let before = read("~/.gitconfig");
    boxed("git config --global alias.s status; git config --global user.name").prints("Tester");
    boxed("git config --global alias.s").prints("status");
    assert_eq!(read("~/.gitconfig"), before);
    host("git config --global user.name Other");
    boxed("git config --global user.name").prints("Other");
    ralph("why ~/.gitconfig").run().ok().shows("its own copy");
    // The two boxes share a home.
    let mut denied = ralph("--deny ~/.gitconfig").session();
    boxed("git config --global user.name").prints("Other");
    denied.sh("cat ~/.gitconfig; grep -R Other ~").fails().lacks("Other");
    denied.finish();
    ralph("").env("GIT_CONFIG_GLOBAL", &format!("{HOME}/.gitconfig")).sh("git config user.name").prints("Other");
    host("mkdir -p ~/.config/git; mv ~/.gitconfig ~/.config/git/config");
    boxed("git config --global alias.x status; git config --global user.name; test ! -e ~/.gitconfig").prints("Other");
    assert!(!read("~/.config/git/config").contains("alias"));
    host("touch ~/.config/git/ignore; mv ~/.config/git ~/stowed; ln -s ../stowed ~/.config/git");
    boxed("git config user.name").prints("Other");
}
