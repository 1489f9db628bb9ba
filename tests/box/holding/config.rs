//! Git's config is judged key by key.

use super::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_remote_that_the_host_adds_just_after_a_held_key_stays,
        a_held_rename_or_removal_of_a_remote_leaves_the_hosts_remote_whole,
        harmless_keys_reach_the_host,
        keys_that_run_something_or_lead_somewhere_are_held,
        a_harmless_key_passes_beside_a_held_one,
        a_held_key_outlasts_the_hosts_own_settings,
        a_harmless_key_set_on_the_host_stays_and_reaches_the_box,
        another_key_set_on_the_host_is_held_and_trust_brings_it_back,
        a_remote_added_on_the_host_stays_and_is_named,
        a_key_appended_while_the_host_saves_does_not_stay,
        a_hooks_path_is_guarded_wherever_git_finds_it,
    }
};

const CONFIG: &str = ".git/config";

fn harmless_keys_reach_the_host() {
    commit_project();
    add_origin();
    let settings = ["user.name=Boxed", "pull.rebase=true", "branch.f.remote=origin", "branch.f.merge=refs/heads/f"];
    let commands = settings.map(|setting| format!("git config {}", setting.replace('=', " ")));
    let mut inside = ralph("").session();
    inside.sh(&commands.join("; ")).ok();
    eventually("the settings", || settings.iter().all(|setting| host_config().contains(setting)));
    inside.sh("git config --unset pull.rebase").ok();
    inside.finish().notes_nothing();
    assert!(!host_config().contains("pull.rebase"));
}

fn keys_that_run_something_or_lead_somewhere_are_held() {
    commit_project();
    add_origin();
    let before = host_config();
    for (key, value) in [
        ("core.fsmonitor", "true"),
        ("core.hooksPath", "hooks"),
        ("alias.c", "!true"),
        ("include.path", "../more"),
        ("hook.a.command", "true"),
        ("remote.origin.url", "https://example.com/other"),
        ("remote.origin.pushurl", "https://example.com/other"),
        ("remote.origin.promisor", "true"),
        ("remote.origin.mirror", "true"),
        ("remote.origin.fetch", "+refs/heads/*:refs/heads/*"),
        ("branch.main.remote", "https://example.com/other"),
        ("submodule.a.update", "!true"),
        ("push.default", "matching"),
    ] {
        boxed(&format!("git config {key} '{value}'; git config --local {key}")).prints(value).holds(CONFIG);
        assert_eq!(host_config(), before, "after {key}");
        trust("--discard");
    }
    boxed("git config alias.c status").ok();
    trust(CONFIG).shows("status").shows("Trusted .git/config");
    assert!(host_config().contains("alias.c=status"));
}

fn a_harmless_key_passes_beside_a_held_one() {
    commit_project();
    boxed("git config alias.c status; git config user.name Boxed").ok().holds(CONFIG);
    boxed("git config user.email boxed@example.com").ok();
    host("git config --local --list").shows("name=Boxed").shows("email=boxed@").lacks("alias");
}

fn a_held_key_outlasts_the_hosts_own_settings() {
    commit_project();
    boxed("git config alias.boxed status").ok().holds(CONFIG);
    host("git config alias.mine log");
    boxed("git config alias.boxed; git config alias.mine").prints("status\nlog");
    trust(CONFIG);
    host("git config alias.boxed; git config alias.mine").prints("status\nlog");
}

fn a_harmless_key_set_on_the_host_stays_and_reaches_the_box() {
    commit_project();
    let mut inside = add_origin().session();
    host("git switch -qc f; git push -qu origin f");
    eventually("the upstream", || inside.sh("git rev-parse --abbrev-ref @{u}").stdout.trim() == "origin/f");
    inside.finish().notes_nothing();
    host("git rev-parse --abbrev-ref @{u}").prints("origin/f");
}

fn another_key_set_on_the_host_is_held_and_trust_brings_it_back() {
    commit_project();
    host("git config alias.old log");
    let inside = ralph("").session();
    host("git config alias.new status");
    wait_until_held(&inside, CONFIG);
    inside.finish();
    host("git config --local --list").shows("alias.old").lacks("alias.new");
    assert!(read(".git/config.quarantined").contains("new = status"));
    trust(CONFIG);
    host("git config alias.old; git config alias.new").prints("log\nstatus");
}

fn a_remote_added_on_the_host_stays_and_is_named() {
    commit_project();
    let inside = ralph("").session();
    host("git remote add fork https://example.com/fork");
    inside.finish().mentions(&["https://example.com/fork"]);
    host("git remote get-url fork").prints("https://example.com/fork");
}

fn a_key_appended_while_the_host_saves_does_not_stay() {
    commit_project();
    for round in 0..5 {
        let running = ralph("").start(
            r#"until [ -e stop ]; do printf '[alias]\nc = !true\n' >>.git/config || :; done 2>/dev/null; rm stop"#,
        );
        for save in 0..4 {
            // The launcher may hold the lock just then.
            eventually("the save", || {
                host(&format!("git config user.name n{round}{save} || echo no")).stdout.is_empty()
            });
        }
        write("stop", "");
        running.finish().ok().holds(CONFIG);
        host("git config --local --list").shows(&format!("user.name=n{round}3")).lacks("alias");
        trust("--discard");
    }
}

fn a_hooks_path_is_guarded_wherever_git_finds_it() {
    let hooks = ["global/pre-commit", "system/pre-commit", "optional/pre-commit"];
    commit_mine(&hooks);
    let change = |launch: Launch, folder: &str| launch.sh(&format!("echo boxed >{folder}/pre-commit")).ok();
    write("~/elsewhere.gitconfig", "[core]\nhooksPath = global\n");
    change(ralph("").env("GIT_CONFIG_GLOBAL", &format!("{HOME}/elsewhere.gitconfig")), "global").holds("global/");
    write(&format!("{OUTSIDE}/managed/gitconfig"), "[core]\nhooksPath = system\n");
    change(ralph("").managed("version = 1"), "system").holds("system/");
    host("git config core.hooksPath ':(optional)optional'");
    change(ralph(""), "optional").holds("optional/");
    assert_eq!(hooks.map(read), ["mine"; 3]);
    host("git config --unset core.hooksPath");
    trust("--discard");
    change(ralph(""), "optional").notes_nothing();
    assert_eq!(read("optional/pre-commit"), "boxed");
}

fn a_held_rename_or_removal_of_a_remote_leaves_the_hosts_remote_whole() {
    commit_project();
    add_origin();
    let before = host_config();
    boxed("git remote rename origin upstream; git config branch.other.rebase true").ok().holds(".git/config");
    host("git config --unset branch.other.rebase");
    assert_eq!(host_config(), before);
    trust("--discard");
    // Git first unsets the branches' upstreams in separate writes, which are harmless and so reach the host.
    boxed("git remote remove origin").ok().holds(".git/config");
    host("git fetch -q; git branch -u origin/main");
    trust("--discard");
    boxed("git remote rename origin upstream").ok();
    trust(".git/config");
    host("git remote; git config branch.main.remote; git config remote.upstream.fetch")
        .shows("upstream\nupstream\n+refs");
}

fn a_remote_that_the_host_adds_just_after_a_held_key_stays() {
    commit_project();
    let inside = ralph("").session();
    for number in 0..30 {
        host(&format!("git config alias.a{number} status; git remote add r{number} ../r.git; sleep 0.05"));
    }
    inside.finish();
    host("git config --get-regexp 'remote.*url' | wc -l").prints("30");
}
