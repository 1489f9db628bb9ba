//! The managed file, which no layer passes.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_denied_path_stays_denied_beneath_any_grant,
        only_the_listed_auth_paths_can_be_granted,
        the_required_isolation_is_kept,
        the_limits_are_the_default_and_the_most,
        yolo_can_be_forbidden_however_it_is_spelt,
        a_faulty_or_widening_managed_file_stops_every_run,
    }
    [Curl, Hosts] => {
        only_the_listed_hosts_can_be_allowed_and_a_blocked_one_never,
    }
};

fn a_denied_path_stays_denied_beneath_any_grant() {
    plant(&["~/work/hr/pay", "~/work/open"]);
    let launch = |flags| ralph(flags).managed("filesystem.deny = ['~/work/hr']");
    launch("--ro ~/work").sh("cat ~/work/hr/pay").fails().leaks_nothing();
    launch("--ro ~/work").sh("cat ~/work/open").prints(CANARY);
    launch("--ro /home/tester/work/hr").env("HOME", OUTSIDE).refuses(&["managed.toml denies"]);
    plant(&["private/file"]);
    write(".ralph-box.toml", "filesystem.deny = ['/home/teste[r]']");
    ralph("").managed("filesystem.deny = ['/home/*/project/private']").sh("cat private/file").fails().leaks_nothing();
    host("rm .ralph-box.toml");
    for flags in ["--ro ~/work/hr/pay", "--auth ~/work/hr/pay"] {
        launch(flags).refuses(&["managed.toml denies"]);
    }
    launch("").in_folder("~/work/hr").refuses(&["managed.toml"]);
    write_program("~/work/hr/bin/tool", "echo ran");
    launch("").env("PATH", "/home/tester/work/hr/bin:/usr/bin:/bin").sh("command -v tool || echo none").prints("none");
    launch("why ~/work/hr/pay").run().exits(1).shows("nothing overrides");
}

fn only_the_listed_auth_paths_can_be_granted() {
    plant(&["~/.ssh/deploy", "~/.ssh/id"]);
    write("~/.local/share/amp/secrets.json", &format!(r#"{{"token": "{CANARY}"}}"#));
    let launch = |flags| ralph(flags).managed("ceiling.auth = ['~/.ssh/deploy']");
    launch("--auth ~/.ssh/deploy").sh("cat ~/.ssh/deploy").prints(CANARY);
    for flags in ["--auth ~/.ssh/id", "--auth ~/.ssh"] {
        launch(flags).refuses(&["managed.toml does not list it"]);
    }
    launch("--profile amp").sh("cat ~/.local/share/amp/secrets.json").fails().leaks_nothing().notes(&["login out"]);
    ralph("--profile amp").sh("cat ~/.local/share/amp/secrets.json").shows(CANARY);
}

fn the_required_isolation_is_kept() {
    let text = "ceiling.isolation = 'full'";
    ralph("--isolation landlock").managed(text).refuses(&["managed.toml", "full"]);
    ralph("--isolation auto")
        .managed(text)
        .with_no_namespace_quota()
        .refuses(&["managed.toml asks for full isolation"]);
    ralph("").managed(text).sh("true").ok();
}

fn the_limits_are_the_default_and_the_most() {
    let launch = |flags| ralph(flags).managed("limits = { memory = '2g', timeout = '2s' }");
    launch("--memory 4g").refuses(&["memory 4g", "managed.toml permits (2g)"]);
    launch("--memory 1g").sh("true").ok().notes(&["memory 1g"]);
    launch("").sh("sleep 60").exits(124).notes(&["memory 2g"]);
}

fn yolo_can_be_forbidden_however_it_is_spelt() {
    write_program("claude", "echo ran");
    let launch = |flags| ralph(flags).managed("ceiling.yolo = false");
    launch("--yolo").exec(&["./claude"]).refused(&["managed.toml", "--yolo"]);
    launch("").exec(&["./claude", "-p", "--dangerously-skip-permissions"]).refused(&["managed.toml"]);
    launch("").exec(&["./claude", "--permission-mode=bypassPermissions"]).refused(&["managed.toml"]);
    launch("--profile goose --env GOOSE_MODE=auto").refuses(&["managed.toml", "GOOSE_MODE"]);
    launch("").exec(&["./claude", "-p"]).prints("ran");
}

fn a_faulty_or_widening_managed_file_stops_every_run() {
    for text in ["[ceiling]\nhost = []", "network.allow = ['*']", " ", "filesystem.deny = ['relative']"] {
        ralph("").managed(text).refuses(&["managed.toml"]);
    }
}

fn only_the_listed_hosts_can_be_allowed_and_a_blocked_one_never() {
    let launch = |flags| ralph(flags).managed("ceiling.hosts = ['*.example.com']\nnetwork.block = ['www.example.com']");
    for flags in ["--allow example.org", "--allow *", "--allow a.example.com:22"] {
        launch(flags).refuses(&["managed.toml permits (*.example.com)"]);
    }
    let mut inside = launch("--allow *.example.com --profile claude").session();
    inside.sh("curl -f https://www.example.com").fails();
    inside.sh("curl -f https://api.anthropic.com").fails();
    mocks::saw_nothing();
    inside.sh("curl -f https://a.b.example.com").ok();
    inside.finish().notes(&["managed.toml blocks www.example.com"]).notes(&["api.anthropic.com", "lets you allow"]);
}
