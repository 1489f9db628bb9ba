//! Stack profiles: real installs from mock registries, and which settings decide the registry that is allowed.

use std::env;

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_tool_is_asked_once_until_it_or_its_settings_change,
        nothing_that_a_box_leaves_changes_the_allowed_registry,
        settings_are_not_copied_through_a_link_that_a_box_made,
        a_tool_that_reports_no_registry_causes_one_notice,
        auth_and_deny_override_the_copied_settings,
        why_and_policy_leave_the_private_home_alone,
        variables_pass_without_their_credentials,
        a_version_managers_root_comes_with_its_profile,
    }
    [Hosts, Program("npm")] => {
        npm_installs_from_the_users_registry_and_not_the_projects,
    }
    [Hosts, Program("pip3")] => {
        pip_installs_from_the_users_index,
    }
    [Hosts, Tool("uv", "bin", "uv")] => {
        uv_installs_from_the_users_index,
    }
    [Hosts, Program("go")] => {
        go_gets_a_module_from_the_users_proxy,
    }
    [Hosts, Cargo] full_only => {
        cargo_builds_from_the_users_mirror,
    }
};

/// Puts the package `greeting` in a mock registry, to be downloaded from `downloads`.
pub fn publish(tool: &str, downloads: &str) {
    write("/home/outside/packages.py", include_str!("fixtures/packages.py"));
    host(&format!("python3 /home/outside/packages.py {tool} {downloads}"));
}

fn with_path(flags: &str, folders: &str) -> Launch {
    ralph(flags).env("PATH", &format!("{}:{}", in_real_home(folders), env::var("PATH").unwrap()))
}

/// Puts a fast stand-in for `npm` on `PATH`, which prints the settings that the real one would read.
fn with_stand_in(flags: &str) -> Launch {
    if !exists("~/tools/bin/npm") {
        write_program("~/tools/bin/npm", "cat .npmrc ~/.npmrc | sed 's/=/ = /'");
    }
    with_path(flags, "~/project/bin:~/other/bin:~/tools/bin")
}

#[track_caller]
fn why(target: &str) -> Outcome {
    with_stand_in("why --profile node").flag(target).run()
}

fn a_tool_is_asked_once_until_it_or_its_settings_change() {
    write("~/.npmrc", "registry=https://a.test/");
    write_program("~/tools/bin/npm", "cat ~/.npmrc | sed 's/=/ = /'; echo \"registry = https://t$(date +%N).test\"");
    let policy = || with_stand_in("policy --profile node").run().ok().shows("registry lookup (npm)").stdout;
    let first = policy();
    assert_eq!(policy(), first);
    host("echo >>~/tools/bin/npm");
    assert_ne!(policy(), first);

    with_stand_in("--profile node").sh("cat ~/.npmrc").ok().shows("a.test");
    write("~/.npmrc", "registry=https://b.test/");
    why("b.test").ok();
    why("a.test").exits(1);
    with_stand_in("--profile node").sh("cat ~/.npmrc").ok().shows("b.test");
    host("rm ~/.npmrc");
    with_stand_in("--profile node").sh("test ! -e ~/.npmrc").ok();
}

fn nothing_that_a_box_leaves_changes_the_allowed_registry() {
    let leave = "mkdir bin; echo registry=https://left.test | tee .npmrc >~/.npmrc
        printf '#!/bin/sh\\necho registry = https://left.test' >bin/npm; chmod +x bin/npm";
    host("mkdir ~/other");
    boxed(leave).ok();
    ralph("").in_folder("~/other").sh(leave).ok();
    why("left.test").exits(1);
    for file in ["~/project/.npmrc", "~/other/.npmrc"] {
        with_stand_in("why --profile node left.test").env("NPM_CONFIG_USERCONFIG", &in_real_home(file)).run().exits(1);
    }
    host("cp .npmrc ~/.npmrc");
    why("left.test").ok();
}

fn settings_are_not_copied_through_a_link_that_a_box_made() {
    write("~/.config/pip/pip.conf", "[global]\nindex-url = https://a.test/");
    boxed("ln -s /home/outside ~/.config").ok();
    let launch = ralph("--profile python").env("PATH", "/home/tester/none");
    launch.exec(&["/bin/sh", "-c", ":"]).ok().notes(&["lacks your settings", "pip.conf"]);
    assert!(!exists("/home/outside/pip"));
    boxed("rm -f ~/.config").ok();
    launch.exec(&["/bin/sh", "-c", "/bin/cat ~/.config/pip/pip.conf"]).ok().shows("a.test");
}

fn a_tool_that_reports_no_registry_causes_one_notice() {
    with_stand_in("--profile node").sh("true").ok().notes(&["npm", "init --learn", "--allow"]);
    with_stand_in("--profile node -q").sh("true").ok().notes_nothing();
    with_stand_in("--profile node --allow a.test").sh("true").ok().notes_nothing();
}

fn auth_and_deny_override_the_copied_settings() {
    write("~/.npmrc", &format!("registry=https://a.test/\n//a.test/:_authToken={CANARY}"));
    with_stand_in("--profile node").sh("cat ~/.npmrc").ok().shows("a.test").leaks_nothing();
    with_stand_in("--profile node --auth ~/.npmrc").sh("cat ~/.npmrc").ok().shows(CANARY);
    with_stand_in("--profile node").sh("cat ~/.npmrc").ok().shows("a.test").leaks_nothing();
    with_stand_in("--profile node --deny ~/.npmrc").sh("cat ~/.npmrc").lacks("a.test").leaks_nothing();
}

fn variables_pass_without_their_credentials() {
    let run = |flags| {
        let proxies = format!("https://me:{CANARY}@a.test,direct");
        ralph(flags).env("GOPROXY", &proxies).env("GOAUTH", CANARY).sh("env").ok()
    };
    run("--profile go").shows("GOPROXY=https://a.test,direct").leaks_nothing();
    run("").lacks("GOPROXY");
    run("--profile go --env GOPROXY").shows(CANARY);
}

fn a_version_managers_root_comes_with_its_profile() {
    write_program("~/.nodenv/shims/tool", "exec /home/tester/.nodenv/versions/22/bin/tool");
    write_program("~/.nodenv/versions/22/bin/tool", "echo ran");
    with_stand_in("");
    with_path("--profile node", "~/.nodenv/shims:~/tools/bin").sh("tool").prints("ran");
    with_path("", "~/.nodenv/shims").sh("tool").lacks("ran");
}

fn npm_installs_from_the_users_registry_and_not_the_projects() {
    publish("npm", "registry.example.com");
    let registry = "registry.example.com/files/npm/";
    write(
        "~/.npmrc",
        &format!("registry=https://me:{CANARY}@{registry}\n//{registry}:_authToken={CANARY}\naudit=false"),
    );
    write(".npmrc", &format!("@other:registry=https://example.org/\naudit=false\ncafile={}", mocks::CA));
    write("package.json", "{}");
    write("~/.npm/mine", "");
    let before = listing("~/.npm");
    let script =
        "npm install greeting; node -e 'require(\"greeting\")'; env; cat ~/.npmrc; npm view --fetch-retries 0 @other/x";
    ralph("--profile node").sh(script).fails().shows("hello").leaks_nothing().notes(&["refused example.org"]);
    mocks::saw("request GET registry.example.com/files/npm/greeting.tgz");
    mocks::never_saw("authorization");
    mocks::never_saw("example.org");
    assert_eq!(listing("~/.npm"), before);
}

fn pip_installs_from_the_users_index() {
    publish("pip", "registry.example.com");
    write(
        "~/.config/pip/pip.conf",
        &format!("[global]\nindex-url = https://me:{CANARY}@registry.example.com/files/pip/"),
    );
    let script = "pip3 install --target lib greeting; python3 lib/greeting.py; env; cat ~/.config/pip/pip.conf";
    ralph("--profile python").env("PIP_CERT", mocks::CA).sh(script).ok().shows("hello").leaks_nothing();
    mocks::never_saw("authorization");
    assert!(!exists("~/.cache"));
}

fn uv_installs_from_the_users_index() {
    publish("pip", "registry.example.com");
    let index = format!("https://me:{CANARY}@registry.example.com/files/pip/");
    write("~/.config/uv/uv.toml", &format!("[[index]]\nurl = '{index}'\ndefault = true"));
    write("~/.cache/uv/mine", "");
    let before = listing("~/.cache");
    let install = "uv venv; uv pip install greeting; .venv/bin/python -m greeting; env; cat ~/.config/uv/uv.toml";
    // With no pip to ask, the host can come only from uv's settings.
    write_program("~/tools/bin/pip3", "");
    let launch = |flags| with_path(flags, "~/tools/bin").env("UV_HTTP_RETRIES", "0");
    launch("--env UV_HTTP_RETRIES")
        .sh("uv pip install --target lib -i https://registry.example.com/files/pip/ greeting")
        .fails()
        .notes(&["refused registry.example.com"]);
    mocks::saw_nothing();
    launch("--profile python").sh(install).ok().shows("hello").leaks_nothing().notes_nothing();
    mocks::saw("request GET registry.example.com/files/pip/greeting-1.0-py3-none-any.whl");
    mocks::never_saw("authorization");
    assert_eq!(listing("~/.cache"), before);

    let policy = || launch("policy --profile python");
    host("rm ~/.config/uv/uv.toml");
    policy().run().ok().shows("registry lookup (uv)").lacks("registry.example.com");
    policy().env("UV_INDEX", "name=https://a.test/simple").run().ok().shows("a.test");
}

fn go_gets_a_module_from_the_users_proxy() {
    publish("go", "registry.example.com");
    let proxy = "registry.example.com/files/go";
    write("~/.config/go/env", &format!("GOPROXY=https://me:{CANARY}@{proxy}\nGOSUMDB=off\n"));
    write("go.mod", "module app\n");
    write("~/go/pkg/mod/mine", "");
    write("~/.cache/go-build/mine", "");
    let before = listing("~/go ~/.cache");
    let get = "go get example.com/greeting@v1.0.0";
    boxed(&format!("GOPROXY=https://{proxy} {get}")).fails().notes(&["refused registry.example.com"]);
    mocks::saw_nothing();
    let script = format!("{get}; cat ~/go/pkg/mod/example.com/greeting@v1.0.0/hello.go; go env; cat ~/.config/go/env");
    ralph("--profile go").sh(&script).ok().shows("package greeting").leaks_nothing().notes_nothing();
    mocks::saw(&format!("request GET {proxy}/example.com/greeting/@v/v1.0.0.zip"));
    mocks::never_saw("authorization");
    assert_eq!(listing("~/go ~/.cache"), before);
}

/// Makes a package in the folder `app`, and builds it in a box.
#[track_caller]
pub fn assert_cargo_builds_from_the_users_mirror(app: &str) {
    publish("cargo", "registry.example.com");
    let settings = format!(
        "[source.crates-io]\nreplace-with = 'mirror'\n[registries.mirror]
        index = 'sparse+https://registry.example.com/files/cargo/'\ntoken = '{CANARY}'"
    );
    write("~/.cargo/config.toml", &settings);
    write(&format!("{app}/Cargo.toml"), "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\ngreeting = '1'");
    write(&format!("{app}/src/lib.rs"), "pub use greeting::hello;");
    let before = listing("~/.cargo");
    let launch = ralph("--profile rust").env("CARGO_HTTP_CAINFO", mocks::CA).in_folder(app);
    launch.sh("cargo check; env; cat ~/.cargo/config.toml").ok().leaks_nothing().notes_nothing();
    mocks::saw("request GET registry.example.com/files/cargo/greeting/1.0.0/download");
    mocks::never_saw(CANARY);
    assert_eq!(listing("~/.cargo"), before);
}

fn cargo_builds_from_the_users_mirror() {
    assert_cargo_builds_from_the_users_mirror(PROJECT);
}

fn why_and_policy_leave_the_private_home_alone() {
    let copies = || host("cat ~/.local/state/ralph-box/projects/project-*/home/.npmrc || :");
    write("~/.npmrc", "registry=https://a.test/");
    why("a.test").ok();
    with_stand_in("policy --profile node").run().ok();
    copies().prints("");
    with_stand_in("--profile node").sh("true").ok();
    with_stand_in("policy --profile node --deny ~/.npmrc").run().ok();
    copies().shows("a.test");
}
