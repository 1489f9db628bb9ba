//! `ralph-box srt`, by itself and beside the real srt.

use serde_json::{Value, json};

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Git, Hosts, Node, Program("bwrap"), Program("socat"), Program("rg"), Tool("srt", "node_modules/.bin", "srt")] => {
        verdicts_on_files_are_the_real_srts,
        verdicts_in_a_hidden_home_are_the_real_srts,
        verdicts_on_hosts_and_variables_are_the_real_srts,
        verdicts_with_no_settings_are_the_real_srts,
        verdicts_on_links_and_deep_files_are_the_real_srts,
        the_command_line_and_a_refusals_text_are_the_real_srts,
        the_control_fd_replaces_the_hosts_as_the_real_srts_does,
    }
    [Curl, Hosts] => {
        a_masked_variable_is_a_secret_for_its_inject_hosts,
        the_parent_proxy_carries_allowed_hosts,
    }
    [Git] => {
        the_command_line_is_srts_under_either_name,
        a_restriction_that_we_lack_is_refused_by_name,
        bad_settings_are_named_by_file_line_and_key,
        inherited_variables_do_not_replace_the_boxs_own,
        a_box_cannot_widen_a_later_run,
        a_denied_write_holds_for_globs_and_missing_paths,
        a_file_called_like_a_glob_does_not_switch_a_denial_off,
    }
};

const SETTINGS: &str = "~/.srt-settings.json";

/// Writes the settings that srt requires, with `tables` laid over them.
fn settle(tables: Value) {
    let mut all = json!({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
    });
    for (name, value) in tables.as_object().unwrap() {
        match all.get_mut(name).and_then(Value::as_object_mut) {
            Some(table) => table.extend(value.as_object().unwrap().clone()),
            None => all[name] = value.clone(),
        }
    }
    write(SETTINGS, &format!("{all:#}"));
}

/// Both tools must allow just `allowed`. A write counts only if it reaches the host.
#[track_caller]
fn compare(allowed: &str, refused: &str) {
    write("/home/outside/verdicts.sh", include_str!("fixtures/verdicts.sh"));
    let probes = in_real_home(&format!("{allowed} {refused}"));
    let written: Vec<_> = probes.split_whitespace().filter_map(|probe| probe.strip_prefix("write:")).collect();
    let read = probes.split_whitespace().filter_map(|probe| probe.strip_prefix("read:"));
    let files: Vec<_> = read.chain(written.iter().copied()).collect();
    for tool in ["srt", &format!("{BINARY} srt")] {
        plant(&files);
        let words = probes.split_whitespace().collect::<Vec<_>>().join(" ");
        let outcome =
            host(&format!("TOKEN=1 OTHER=1 {tool} -- sh /home/outside/verdicts.sh {words}")).shows("finished");
        let worked = |probe: &&str| match probe.strip_prefix("write:") {
            Some(path) => crate::support::read(path).contains("written"),
            None => outcome.stdout.lines().any(|line| line == *probe),
        };
        let worked: Vec<_> = probes.split_whitespace().filter(worked).collect();
        assert_eq!(worked, in_real_home(allowed).split_whitespace().collect::<Vec<_>>(), "{tool}");
    }
}

#[track_caller]
fn stops(launch: Launch, words: &[&str]) {
    let outcome = launch.exec(&["echo", "ran"]).exits(1).notes(words);
    assert_eq!((outcome.stdout.as_str(), outcome.stderr.lines().count()), ("", 1));
}

fn verdicts_on_files_are_the_real_srts() {
    commit_project();
    settle(json!({"filesystem": {
        "denyRead": ["~/private", "keys/*.key", "~/missing", "/home/outside/shut/**", "~/private/open/again"],
        "allowRead": ["~/private/open", "src", ".vscode"],
        "allowWrite": [".", ".bashrc", "locked/deeper", "~/cache/", "~/missing-too", "/home/outside/g*", "/dev/null"],
        "denyWrite": ["locked", ".env", "absent"],
    }}));
    compare(
        "read:~/notes read:~/.ssh/id read:.env read:~/private/open/a read:keys/a.pub read:locked/a
        write:a write:src/a write:~/cache/a write:~/.npm/_logs/a",
        "read:~/private/a read:~/private/open/again/a read:keys/a.key read:/home/outside/shut/a
        write:~/notes write:.env write:locked/a write:locked/deeper/a write:~/private/open/a write:~/private/a
        write:/home/outside/glob/a write:.bashrc write:sub/.mcp.json write:.vscode/a write:.git/hooks/pre-push",
    );
}

fn verdicts_in_a_hidden_home_are_the_real_srts() {
    settle(
        json!({"filesystem": {"denyRead": ["~", "inner"], "allowRead": [".", "~/docs"], "allowWrite": [".", "~/out"]}}),
    );
    compare(
        "read:a write:a read:~/docs/a read:~/out/a write:~/out/a read:/home/outside/a",
        "read:~/notes read:inner/a write:~/notes write:~/docs/a write:~/.npm/_logs/a",
    );
}

fn verdicts_on_hosts_and_variables_are_the_real_srts() {
    let allowed = ["*.example.com", "example.org:8080", "github.com"];
    let credentials =
        json!({"envVars": [{"name": "TOKEN", "mode": "deny"}], "files": [{"path": "~/token", "mode": "deny"}]});
    settle(json!({
        "network": {"allowedDomains": allowed, "deniedDomains": ["cdn.example.com", "github.com:8080"]},
        "credentials": credentials,
    }));
    compare(
        "get:https://www.example.com get:https://a.b.example.com:8443 get:http://example.org:8080 get:http://github.com
        get:http://private.example.com env:OTHER env:SANDBOX_RUNTIME read:~/notes",
        "get:https://example.com get:http://badexample.com get:http://example.org get:https://cdn.example.com:8443
        get:http://github.com:8080 get:http://link.example.com env:TOKEN read:~/token",
    );
    settle(json!({"network": {"allowedDomains": allowed, "deniedResolvedAddresses": ["10.0.0.0/8"]}}));
    compare("get:http://www.example.com", "get:http://private.example.com");
}

fn verdicts_with_no_settings_are_the_real_srts() {
    compare("read:a read:~/notes env:TOKEN", "write:a write:~/notes get:http://example.com");
}

fn verdicts_on_links_and_deep_files_are_the_real_srts() {
    host("mkdir /home/outside/target; ln -s /home/outside/target ~/link");
    settle(json!({"filesystem": {"allowWrite": [".", "~/link"]}, "mandatoryDenySearchDepth": 5}));
    compare("write:a/b/c/d/e/.mcp.json", "write:/home/outside/target/a write:a/b/c/d/.mcp.json");
    settle(json!({"filesystem": {"allowWrite": [".", "/home/outside/target"]}}));
    compare("write:/home/outside/target/a write:a/b/c/d/.mcp.json", "write:a/b/.mcp.json");
}

/// Runs `script` in bash with each tool as `$srt`, and returns the output, which must be the same.
#[track_caller]
fn same_output(script: &str) -> Outcome {
    write("/home/outside/script", script);
    let [real, own] =
        ["srt", &format!("{BINARY} srt")].map(|srt| host(&format!("srt='{srt}' bash /home/outside/script")));
    assert_eq!(own.stdout, real.stdout);
    own
}

fn the_command_line_and_a_refusals_text_are_the_real_srts() {
    let reasons = json!({"github.com": "ask the team first"});
    settle(json!({"network": {"deniedDomains": ["github.com", "example.org"], "deniedDomainReasons": reasons}}));
    same_output(r#"$srt --version; $srt A=1 printenv A; $srt type cd; $srt -- printf '%s|' "it's" '' =a '$A' '*'"#);
    same_output("$srt -s <(sed 's/allowWrite.: ./&\".\"/' ~/.srt-settings.json) touch made; ls; rm made")
        .prints("made");
    let refusals = "for url in http://example.com https://{example.com,example.org,github.com}; do
        $srt -- curl -si $url | grep -i '^HTTP/1.1\\|x-proxy-error\\|blocked' | tr A-Z a-z; done";
    same_output(refusals).shows("blocked by network allowlist").shows("403 ask the team first");
}

fn the_control_fd_replaces_the_hosts_as_the_real_srts_does() {
    for (name, host) in [("second", "example.org"), ("first", "example.com")] {
        settle(json!({"network": {"allowedDomains": [host]}, "filesystem": {"allowWrite": ["."]}}));
        write(name, &format!("{}\n", read(SETTINGS).replace('\n', "")));
    }
    write(
        "steps",
        "get() { curl -fs http://$1 || echo refused $1; }; get example.com; get example.org; touch asked
        until curl -fs http://example.org; do sleep 0.1; done; get example.com",
    );
    let updates = "until [ -e asked ]; do sleep 0.1; done; echo '{'; echo; cat second";
    let run = same_output(&format!("$srt --control-fd 7 sh steps 7< <({updates}); rm asked"));
    run.prints("hello from example.com\nrefused example.org\nhello from example.org\nrefused example.com");
}

fn the_command_line_is_srts_under_either_name() {
    host(&format!("ln -s {BINARY} {OUTSIDE}/srt"));
    settle(json!({"filesystem": {"allowWrite": ["."]}}));
    host("mv ~/.srt-settings.json ~/mine.json");
    for srt in [format!("{OUTSIDE}/srt"), format!("{BINARY} srt")] {
        host(&format!("{srt} printf '%s|' 'a b' '$HOME' -s --version")).prints("a b|$HOME|-s|--version|");
        host(&format!("{srt} -c '[[ a ]] && exit 7' || echo $?")).prints("7").notes_nothing();
        host(&format!("{srt} no-such-program || echo $?")).prints("127");
        host(&format!("{srt} || echo $?")).prints("1").notes(&["no command"]);
        host(&format!("! {srt} touch made; ! test -e made; {srt} -s ~/mine.json touch made; rm made"));
        host(&format!("{srt} --help; {srt} -V")).shows("--settings").shows("0.0.84");
        host(&format!("{srt} -ds ~/mine.json true")).notes(&["--rw", PROJECT]);
    }
}

fn a_restriction_that_we_lack_is_refused_by_name() {
    stops(ralph("srt --control-fd 99"), &["--control-fd"]);
    stops(ralph("srt proxy"), &["srt proxy"]);
    for (tables, key) in [
        (json!({"network": {"tlsTerminate": {"caCertPath": "ca.pem"}}}), "network.tlsTerminate.caCertPath"),
        (json!({"network": {"denyWrite": ["example.com/a"]}}), "network.denyWrite"),
        (json!({"network": {"refuseOpaqueTunnels": true}}), "network.refuseOpaqueTunnels"),
        (json!({"credentials": {"files": [{"path": "a", "mode": "mask"}]}}), "credentials.files[0].mode"),
        (json!({"credentials": {"envVars": [{"name": "A", "mode": "mask", "extract": "(a)"}]}}), "[0].extract"),
        (json!({"credentials": {"envVar": []}}), "`envVars`"),
        (json!({"mandatoryDenySearchDepth": 11}), "mandatoryDenySearchDepth"),
    ] {
        settle(tables);
        stops(ralph("srt"), &[key]);
    }
    settle(json!({"network": {"denyWrite": [], "refuseOpaqueTunnels": false}, "bwrapPath": "/none", "windows": {}}));
    ralph("srt").sh("true").ok().notes_nothing();
}

fn bad_settings_are_named_by_file_line_and_key() {
    stops(ralph("srt -s none.json"), &["none.json", "no such file"]);
    for (text, words) in [
        ("", ["s.json", "empty"]),
        ("{\n\"network\": {},\n}", ["s.json:3", "trailing comma"]),
        ("{\"network\": {},\n\"network\": {}}", ["s.json:2", "`network` is there twice"]),
        ("{\n\"network\": {}}", ["s.json:2", "lacks `allowedDomains`"]),
        ("{\"network\": {\n\"allowedDomains\": \"a.b\"}}", ["s.json:2", "`network.allowedDomains` must be a list"]),
        ("{\"network\": {\"allowedDomains\": [\n\"a.b\",\n\"https://c.d/e\"]}}", ["s.json:3", "host alone: c.d"]),
        ("{\"network\": {\"allowedDomains\": [\"*.com\"]}}", ["s.json:1", "too wide"]),
    ] {
        write("s.json", text);
        stops(ralph("srt -s s.json"), &words);
    }
    settle(json!({"filesystem": {"alowRead": []}}));
    write(SETTINGS, &format!("\u{feff}{}", read(SETTINGS).replace('\n', "\r\n")));
    ralph("srt").sh("true").ok().notes(&["settings.json:10", "`filesystem.alowRead`", "`allowRead`"]);
}

fn inherited_variables_do_not_replace_the_boxs_own() {
    settle(json!({"git": {"safeDirectories": ["/a", "/b"]}}));
    let names = ["HTTP_PROXY", "https_proxy", "NO_PROXY", "TMPDIR", "GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_0"];
    let launch = names.iter().fold(ralph("srt").env("KEPT", "yes"), |launch, name| launch.env(name, CANARY));
    launch
        .sh("env; mktemp; git config --get-all safe.directory")
        .ok()
        .shows("KEPT=yes")
        .shows("/a\n/b")
        .leaks_nothing();
}

fn a_box_cannot_widen_a_later_run() {
    commit_project();
    settle(json!({"filesystem": {"allowWrite": ["~"]}}));
    host("cp ~/.srt-settings.json named.json");
    let guarded = [SETTINGS, "named.json", "~/.config/ralph-box/config.toml", ".ralph-box.toml", ".git/config"];
    plant(&[guarded[2], guarded[3], "~/.local/state/ralph-box/kept"]);
    let srt = ralph("srt -s named.json");
    srt.sh("echo >>~/free").ok();
    guarded.iter().for_each(|path| drop(srt.sh(&format!("echo >>{path}")).fails()));
    srt.sh("cat ~/.local/state/ralph-box/kept").fails().leaks_nothing();
    settle(json!({"filesystem": {"allowWrite": ["."], "allowGitConfig": true}}));
    ralph("srt").sh("git config a.b c").ok();
    assert!(read(".git/config").contains("b = c"));
}

fn a_denied_write_holds_for_globs_and_missing_paths() {
    plant(&["a/b.lock", "a/b.txt"]);
    settle(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["**/*.lock", "*.none", "later"]}}));
    ralph("srt").sh("cat a/b.lock; echo >>a/b.txt").ok().notes_nothing();
    ralph("srt").sh("echo >>a/b.lock").fails();
    ralph("srt").sh("echo >later").notes(&["later", "quarantined"]);
    assert!(!exists("later"));
}

fn a_file_called_like_a_glob_does_not_switch_a_denial_off() {
    plant(&["a.txt", "*.txt"]);
    boxed("cat a.txt").prints(CANARY);
    ralph("--deny *.txt").sh("cat a.txt || cat '*.txt'").fails().leaks_nothing();
}

fn a_masked_variable_is_a_secret_for_its_inject_hosts() {
    let mask = |variable: Value| {
        let network = json!({"allowedDomains": ["example.com", "example.org"], "tlsTerminate": {}});
        settle(json!({"network": network, "credentials": {"envVars": [variable]}}));
        ralph("srt").env("KEY", CANARY)
    };
    let send = |name| format!(r#"env; curl -fsS -H "X-Key: $KEY" https://{name}"#);
    let narrow = mask(json!({"name": "KEY", "mode": "mask", "injectHosts": ["example.com"]}));
    narrow.sh(&send("example.org")).ok().leaks_nothing();
    mocks::never_saw(CANARY);
    narrow.sh(&send("example.com")).ok().leaks_nothing();
    mocks::saw(CANARY);
    mask(json!({"name": "KEY", "mode": "mask"})).sh(&send("example.org")).ok().leaks_nothing();
    assert_eq!(mocks::log().matches(CANARY).count(), 2);
    let launch = mask(json!({"name": "KEY", "mode": "mask"}));
    write(
        SETTINGS,
        &read(SETTINGS).replace(r#""tlsTerminate": {}"#, r#""tlsTerminate": {"excludeDomains": ["example.org"]}"#),
    );
    launch.sh(&send("example.org")).ok();
    assert_eq!(mocks::log().matches(CANARY).count(), 2);
    stops(mask(json!({"name": "KEY", "mode": "mask", "injectHosts": ["github.com"]})), &["allowedDomains"]);
}

fn the_parent_proxy_carries_allowed_hosts() {
    let parent = json!({"http": crate::ports::UPSTREAM_PROXY, "noProxy": "example.org"});
    settle(json!({"network": {"allowedDomains": ["example.com", "example.org"], "parentProxy": parent}}));
    ralph("srt").sh("curl -fsS https://example.com https://example.org; ! curl -fs https://github.com").ok();
    mocks::saw("upstream CONNECT example.com:443");
    mocks::never_saw("upstream CONNECT example.org");
    mocks::never_saw("github.com");
}
