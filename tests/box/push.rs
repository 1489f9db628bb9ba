//! The github profile and the push guard, with real git.

use crate::credentials::configure;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git, Hosts] => {
        git_pushes_a_listed_branch_with_a_token_that_it_never_holds,
        every_other_push_is_refused_and_git_prints_why,
        large_and_shallow_pushes_are_read_too,
        the_guard_holds_on_every_host_and_over_plain_http,
        the_token_comes_from_gh_and_ssh_remotes_use_it,
    }
    [Curl, Git, Hosts] => {
        a_push_that_the_guard_cannot_read_is_refused,
        a_registry_is_not_intercepted_unless_it_could_take_a_push,
    }
};

/// The token that `fixtures/hosts.py` accepts.
const TOKEN: &str = "ghp_canary-5f1c9a0123456789abcdefghijklmn";
const GUARD: &str = "[git]\npush = ['github.com/me/app']\nbranches = ['ralph/*']";

fn github(flags: &str) -> Launch {
    commit_project();
    host(&format!(
        "for name in app other; do git init -q --bare {OUTSIDE}/me/$name.git; done
        git remote add origin https://github.com/me/app.git"
    ));
    configure(GUARD);
    ralph(&format!("--profile github {flags}")).env("GH_TOKEN", TOKEN)
}

#[track_caller]
fn refs(name: &str) -> String {
    host(&format!("git -C {OUTSIDE}/me/{name}.git for-each-ref --format='%(refname:short)'")).stdout.trim().into()
}

fn git_pushes_a_listed_branch_with_a_token_that_it_never_holds() {
    let launch = github("");
    ralph("--allow github.com").sh("git push origin HEAD:ralph/x").fails();
    launch
        .sh("git switch -qc ralph/x; GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git push; env
        printf 'url=https://github.com\n' | git credential fill; git fetch -q https://github.com/me/app.git ralph/x")
        .ok()
        .shows("password=ghp_")
        .leaks_nothing()
        .notes_nothing();
    assert_eq!(refs("app"), "ralph/x");
}

fn every_other_push_is_refused_and_git_prints_why() {
    let mut inside = github("").session();
    host(&format!("git -C {OUTSIDE}/me/app.git config receive.advertisePushOptions true"));
    inside.sh("git push origin HEAD:ralph/x; git tag v1; git ls-remote https://github.com/me/other.git").ok();
    for (arguments, reason) in [
        ("origin main", "allows only these branches: ralph/*"),
        ("origin HEAD:ralph/y main", "another ref of this push is refused"),
        ("origin v1", "branches only"),
        ("-o merge_request.auto_merge origin HEAD:ralph/y", "no push options"),
        ("origin :ralph/x", "no deletion"),
        ("https://github.com/me/other.git HEAD:ralph/x", "github.com/me/other is not listed"),
    ] {
        inside.sh(&format!("git push {arguments}")).fails().shows(reason);
    }
    assert_eq!([refs("app"), refs("other")], ["ralph/x", ""]);
    inside.finish().notes(&["refused github.com:443", "refs/heads/main"]);
    configure("version = 1");
    ralph("--profile github").env("GITHUB_TOKEN", TOKEN).sh("git push -o any origin main v1 :ralph/x").ok();
    assert_eq!(refs("app"), "main\nv1");
}

fn large_and_shallow_pushes_are_read_too() {
    let mut inside = github("").session();
    inside.sh("head -c 3000000 /dev/urandom >big; git add big; git commit -qm big").ok();
    inside.sh("git push origin main").fails().shows("only these branches");
    inside.sh("git push origin HEAD:ralph/big").ok();
    inside
        .sh("cd $TMPDIR; git clone -q --depth 1 -b ralph/big https://github.com/me/app.git; cd app
        git commit -qm more --allow-empty; git push origin HEAD:ralph/shallow")
        .ok();
    assert_eq!(refs("app"), "ralph/big\nralph/shallow");
}

fn the_guard_holds_on_every_host_and_over_plain_http() {
    let launch = github("--allow example.com:*");
    let pushes = ["https://example.com", "https://example.com:8443", "http://example.com", "http://example.com:8080"]
        .map(|site| format!("git push {site}/git/me/other.git HEAD:ralph/x 2>&1"));
    for push in &pushes {
        launch.sh(push).fails().shows("is not listed");
    }
    assert_eq!(refs("other"), "");
    configure("version = 1");
    launch.sh(&pushes.join("\n")).ok();
    assert_eq!(refs("other"), "ralph/x");
}

fn the_token_comes_from_gh_and_ssh_remotes_use_it() {
    let launch = github("").env("GH_TOKEN", "").env("PATH", &format!("{HOME}/bin:/usr/bin:/bin"));
    write_program("~/bin/gh", "exit 1");
    launch.sh("git push origin HEAD:ralph/x").fails().notes(&["no GH_TOKEN", "log in"]);
    write_program("~/bin/gh", &format!(r#"test "$*" = "auth token" && echo {TOKEN}"#));
    launch
        .sh("git push git@github.com:me/app.git HEAD:ralph/a; git push ssh://git@github.com/me/app.git HEAD:ralph/b")
        .ok();
    assert_eq!(refs("app"), "ralph/a\nralph/b");
}

fn a_push_that_the_guard_cannot_read_is_refused() {
    let mut inside = github("").session();
    let post = "curl -sS -u x-access-token:$GH_TOKEN -H 'Content-Type: application/x-git-receive-pack-request'";
    let url = "https://github.com/me/app.git/git-receive-pack";
    for rest in ["-d words", "-d 00ff", "-d 0000 -H 'Content-Encoding: gzip'"] {
        inside.sh(&format!("{post} {rest} {url}")).shows("can't read it");
    }
    inside.sh(&format!("{post} -d 0000 https://github.com/me/other.git/git-receive-pack")).shows("is not listed");
    mocks::never_saw("request");
    inside.sh(&format!("{post} -f -d 0000 {url}")).ok();
}

fn a_registry_is_not_intercepted_unless_it_could_take_a_push() {
    configure(GUARD);
    write_program("~/tools/npm", "echo registry = https://registry.example.com");
    let issuer = |flags: &str| {
        let launch = ralph(&format!("--profile node {flags}")).env("PATH", &in_real_home("~/tools:/usr/bin:/bin"));
        launch.sh("curl -fsSv https://registry.example.com 2>&1 | grep issuer:").ok()
    };
    issuer("").shows("mock-ca");
    issuer("--allow *.example.com").shows("ralph-box");
    write("~/.npmrc", "registry=https://registry.example.com/api/v4/packages/npm/");
    issuer("").shows("ralph-box");
}
