//! Which of a project's files are hidden as secrets, and the git configuration that a box starts with.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        guarding_only_gits_files_needs_trust_and_can_be_forbidden,
    }
    [] full_only => {
        editors_copies_of_a_secret_are_hidden_and_those_of_an_example_are_not,
        a_hidden_file_is_named_only_the_first_time,
    }
    [Git] => {
        many_secrets_add_few_git_settings_and_are_still_never_staged,
        a_plain_push_records_an_upstream_and_never_goes_to_another_branch,
        git_inside_reads_the_same_global_and_system_files,
        config_that_a_variable_names_is_guarded_with_its_hooks,
        hooks_that_the_usual_files_name_are_guarded_while_a_variable_names_another,
    }
    [Git] full_only => {
        secrets_beside_a_tracked_manifest_are_hidden_at_any_depth,
        secrets_beside_a_submodules_manifest_are_hidden,
    }
};

/// A folder below the depth to which the launcher searches the whole project.
pub const DEEP: &str = "apps/web/server/api";

/// Shows that the box can read each file only with `--auth`.
#[track_caller]
fn assert_hidden(files: &[&str]) {
    for file in files {
        let cat = format!("cat './{file}'");
        boxed(&cat).ok().leaks_nothing();
        ralph("--auth").flag(file).sh(&cat).prints(CANARY);
    }
}

/// Shows that the box's write to `file` reaches the host only once `--rw` names `guarded`.
#[track_caller]
fn assert_guarded(launch: &Launch, guarded: &str, file: &str) {
    let change = format!("echo '# planted' >>{file}");
    launch.sh(&change);
    assert!(!exists(file) || !read(file).contains("planted"), "{file}");
    launch.clone().flag("--rw").flag(guarded).sh(&change).ok();
    assert!(read(file).contains("planted"), "{file}");
}

/// Plants editors' copies of secrets and of ordinary files, and returns the copies of secrets.
pub fn plant_editors_copies() -> [&'static str; 7] {
    let copies = [".env~", "#.env#", ".#.env", "..env.swp", ".env.swp", "tls.key.orig", "id_rsa.bak"];
    plant(&copies);
    plant(&[".env.example~", "#.env.example#", "notes.bak"]);
    copies
}

fn editors_copies_of_a_secret_are_hidden_and_those_of_an_example_are_not() {
    assert_hidden(&plant_editors_copies());
    boxed("grep -lv Hidden .env.example~ ./#.env.example# notes.bak | wc -l").prints("3");
}

fn a_hidden_file_is_named_only_the_first_time() {
    plant(&[".env", "a/tls.key"]);
    boxed("true").ok().notes(&["hid .env and 1 more", "--auth .env"]);
    boxed("true").ok().notes_nothing();
    plant(&["opened.key"]);
    ralph("--auth opened.key").sh("true").ok().notes_nothing();
    plant(&["quiet.key"]);
    ralph("-q").sh("true").ok().notes_nothing();
}

fn guarding_only_gits_files_needs_trust_and_can_be_forbidden() {
    ralph("--guards git").sh("true").ok();
    for managed in ["ceiling.guards = 'all'", "project.guards = 'all'"] {
        ralph("--guards git").managed(managed).refuses(&["guards git", "managed.toml", "(all)"]);
        ralph("--guards all").managed(managed).sh("true").ok();
    }
    write(".ralph-box.toml", "project.guards = 'git'");
    ralph("").refuses(&["project.guards", "ralph-box trust"]);
    write(".ralph-box.toml", "project.guards = 'all'");
    boxed("true").ok();
}

/// Returns the secrets that it plants beside tracked manifests, and then the files that only look like such secrets.
pub fn plant_beside_manifests() -> ([String; 4], [String; 2]) {
    write(&format!("{DEEP}/package.json"), "{}");
    write("build/go.mod", "");
    commit_project();
    let secrets = [format!("{DEEP}/.env"), format!("{DEEP}/.env~"), format!("{DEEP}/#.env#"), "build/.env".into()];
    let readable = [format!("{DEEP}/.env.example~"), "a/b/c/untracked/.env".into()];
    secrets.iter().chain(&readable).for_each(|file| plant(&[file]));
    write("a/b/c/untracked/package.json", "{}");
    (secrets, readable)
}

fn secrets_beside_a_tracked_manifest_are_hidden_at_any_depth() {
    let (secrets, readable) = plant_beside_manifests();
    assert_hidden(&secrets.each_ref().map(String::as_str));
    for file in readable {
        boxed(&format!("cat {file}")).prints(CANARY);
    }
    boxed(&format!("git rm -q {DEEP}/package.json")).ok();
    assert_hidden(&[&secrets[0]]);
}

/// Returns the path of the secret.
pub fn plant_beside_a_submodules_manifest() -> String {
    crate::git::add_submodule();
    write(&format!("lib/{DEEP}/Cargo.toml"), "");
    host("git -C lib add -A");
    let secret = format!("lib/{DEEP}/.env");
    plant(&[&secret]);
    secret
}

fn secrets_beside_a_submodules_manifest_are_hidden() {
    assert_hidden(&[&plant_beside_a_submodules_manifest()]);
}

fn many_secrets_add_few_git_settings_and_are_still_never_staged() {
    commit_project();
    for number in 0..100 {
        plant(&[&format!("packages/p {number}/.env")]);
    }
    let mut inside = ralph("").session();
    inside.sh("test $(git config -l | grep -c ^includeif) -le 2; git add -A; git ls-files").prints("README");
    for folder in ["packages/p 7", "packages"] {
        inside.sh(&format!("cd '{folder}'; git init -q; touch file; git add file; git ls-files")).prints("file");
        inside.sh(&format!("cd '{folder}'; git status -s -uall | grep -c env || :")).prints("0");
        inside.sh(&format!("cd '{folder}'; git add -f .")).fails();
        inside.sh(&format!("rm -rf '{folder}/.git'")).ok();
    }
    // A file with the same name that is not hidden is staged with its real content.
    inside.sh("git init -q new; cd new; echo own >.env; git add -f .env; git show :.env").prints("own");
    inside.finish();
}

fn a_plain_push_records_an_upstream_and_never_goes_to_another_branch() {
    commit_project();
    host(&format!("git clone -q --bare . {OUTSIDE}/app.git"));
    let mut inside = ralph(&format!("--rw {OUTSIDE}")).session();
    inside.sh(&format!("git clone -q {OUTSIDE}/app.git copy")).ok();
    let push = |start: &str| format!("cd copy; git switch -qc {start}; git commit -qm new --allow-empty; git push -q");
    inside.sh(&format!("{} >/dev/null; git config branch.one.merge", push("one"))).prints("refs/heads/one");
    inside.sh(&format!("{}; git config branch.two.merge", push("two origin/main"))).prints("refs/heads/main");
    inside.finish();
    host(&format!("git -C {OUTSIDE}/app.git branch --format='%(refname:short) %(subject)'"))
        .prints("main first\none new\ntwo new");
}

fn git_inside_reads_the_same_global_and_system_files() {
    write("~/dotfiles/git", "[user]\nname = Global\n[include]\npath = more\n");
    write("~/dotfiles/more", "[user]\nemail = more@example.com\n");
    let (file, show) = (format!("{HOME}/dotfiles/git"), "git config user.name || echo none");
    boxed(show).prints("Tester");
    let global = |file| ralph("").env("GIT_CONFIG_GLOBAL", file);
    global(&file).sh("git config user.name; git config user.email").prints("Global\nmore@example.com");
    global("/dev/null").sh(show).prints("none");
    global("").sh(show).prints("none");
    let system = global("/dev/null").env("GIT_CONFIG_SYSTEM", &file);
    system.sh(show).prints("Global");
    system.env("GIT_CONFIG_NOSYSTEM", "1").sh(show).prints("none");
}

fn config_that_a_variable_names_is_guarded_with_its_hooks() {
    commit_project();
    for name in ["GLOBAL", "SYSTEM"] {
        write(name, &format!("[core]\nhooksPath = {name}-hooks\n[include]\npath = :(optional){name}-more\n"));
        write(&format!("{name}-more"), &format!("[core]\nhooksPath = :(optional){PROJECT}/{name}-optional\n"));
        host(&format!("mkdir {name}-hooks {name}-optional"));
        let launch = ralph("").env(&format!("GIT_CONFIG_{name}"), &format!("{PROJECT}/{name}"));
        for hooks in [format!("{name}-hooks"), format!("{name}-optional")] {
            assert_guarded(&launch, &hooks, &format!("{hooks}/pre-commit"));
        }
        for file in [name, &format!("{name}-more")] {
            launch.sh(&format!("printf '[core]\\npager = planted\\n' >>{file}"));
            assert!(!read(file).contains("planted"), "{file}");
            boxed(&format!("echo '# unguarded' >>{file}")).ok();
            assert!(read(file).contains("unguarded"), "{file}");
        }
    }
}

fn hooks_that_the_usual_files_name_are_guarded_while_a_variable_names_another() {
    commit_project();
    host("mkdir own system; git config --global core.hooksPath own");
    assert_guarded(&ralph("").env("GIT_CONFIG_GLOBAL", "/dev/null"), "own", "own/pre-commit");
    // `managed` gives the launcher a writable /etc, which is the only way for a test to add a file there.
    let add = r#"set -e; rm -f /etc/gitconfig; echo '[core] hooksPath = system' >/etc/gitconfig; exec "$@""#;
    let launch = ralph("").managed("version = 1").under_shell(add);
    assert_guarded(&launch, "system", "system/pre-commit");
}
