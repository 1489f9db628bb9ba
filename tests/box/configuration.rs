//! Configuration files: their layers, trust, and faults.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_huge_key_or_value_is_cut_in_the_message,
        lists_add_up_and_single_values_are_replaced,
        a_widening_project_file_needs_trust_for_its_exact_content_and_place,
        a_tightening_project_file_needs_no_trust_and_can_loosen_nothing,
        a_box_can_neither_make_a_project_file_nor_trust_one,
        a_subfolder_has_the_same_verdicts_even_with_a_repository_of_its_own,
        a_policy_file_extends_the_default_and_stays_guarded,
        strict_passes_six_variables_hides_more_and_needs_full_isolation,
        a_profile_of_the_users_is_found_by_name,
        a_faulty_file_is_refused_with_its_line_and_key,
        an_unreadable_file_refuses_the_run,
        a_file_as_people_save_it_gives_the_clean_files_policy,
        policy_lists_each_rule_with_its_origin_and_no_passed_value,
        thousands_of_rules_are_all_enforced,
    }
    [Curl, Hosts] => {
        offline_reaches_nothing_whatever_is_allowed,
        a_change_during_a_run_opens_nothing,
    }
};

const USER: &str = "~/.config/ralph-box/config.toml";
const FILE: &str = ".ralph-box.toml";

fn rules(flags: &str) -> serde_json::Value {
    let report: serde_json::Value =
        serde_json::from_str(&ralph(&format!("policy --json {flags}")).run().ok().stdout).unwrap();
    assert_eq!(report["version"], 1);
    report["rules"].clone()
}

fn lists_add_up_and_single_values_are_replaced() {
    plant(&["~/a", "~/b", "~/c", "~/d"]);
    write(USER, "filesystem.read_only = ['~/a']\nenv.set = { A = 'user', B = 'user', C = 'user' }");
    write(FILE, "filesystem.read_only = ['../b']\nenv.set = { B = 'project', C = 'project' }");
    ralph("trust").run().ok();
    ralph("--ro ~/c --env C=flag")
        .sh("test -r ~/a -a -r ~/b -a -r ~/c -a ! -e ~/d; echo $A $B $C")
        .prints("user project flag");
}

fn a_widening_project_file_needs_trust_for_its_exact_content_and_place() {
    plant(&["/home/outside/file"]);
    let text = "[filesystem]\nread_only = ['/home/outside']\n";
    write(FILE, text);
    ralph("").refuses(&[FILE, "filesystem.read_only", "ralph-box trust"]);
    ralph("trust").run().ok().shows("filesystem.read_only = ['/home/outside']");
    boxed("cat /home/outside/file").prints(CANARY);
    ralph("trust").run().ok().shows("Nothing is waiting");
    write("~/other/.ralph-box.toml", text);
    ralph("").in_folder("~/other").refuses(&["ralph-box trust"]);
    write(FILE, &format!("{text}# a comment"));
    ralph("").refuses(&["ralph-box trust"]);
}

fn a_tightening_project_file_needs_no_trust_and_can_loosen_nothing() {
    plant(&["private"]);
    write(USER, "policy = 'offline'\nlimits.timeout = '1h'");
    write(FILE, "policy = 'default'\nfilesystem.deny = ['private']\nlimits = { timeout = '9h', pids = 99 }");
    boxed("cat private").fails().leaks_nothing();
    ralph("trust").run().ok();
    ralph("policy").run().ok().shows("built-in offline").shows("timeout  1h").shows("pids     99");
    write(FILE, "policy = 'offline'");
    ralph("policy --policy strict").run().ok().shows("built-in offline").shows("built-in strict");
    for widening in ["profiles = ['claude']", "isolation = 'landlock'", "env.pass = ['A']", "project.skip = ['src']"] {
        write(FILE, widening);
        ralph("").refuses(&["ralph-box trust"]);
    }
    write(FILE, "ceiling.isolation = 'landlock'");
    ralph("").refuses(&["can only be"]);
}

fn a_box_can_neither_make_a_project_file_nor_trust_one() {
    plant(&["/home/outside/file"]);
    let plant_file = format!("echo 'filesystem.read_only = [\"/home/outside\"]' >{FILE}; {BINARY} trust");
    ralph("--ro /home/kit").sh(&plant_file).notes(&["quarantined .ralph-box.toml"]);
    boxed("cat /home/outside/file").fails().leaks_nothing();
    host("mv .ralph-box.toml.quarantined .ralph-box.toml");
    ralph("").refuses(&["ralph-box trust"]);
}

fn a_subfolder_has_the_same_verdicts_even_with_a_repository_of_its_own() {
    plant(&["sub/private", "sub/deep/token", "sub/open", "closed/in/file"]);
    host("mkdir -p .git/objects .git/refs");
    plant(&["sub/mine"]);
    write(USER, "filesystem.deny = ['sub/mine']");
    write(FILE, "filesystem = { deny = ['sub/private', '**/token', 'closed'], read_only = ['sub/open'] }");
    ralph("trust").run().ok();
    boxed("true").ok();
    for _ in 0..2 {
        let inside = ralph("").in_folder("sub");
        inside.sh("cat private || cat deep/token || cat mine || echo >>open").fails().leaks_nothing();
        inside.sh("cat open; mkdir -p .git").prints(CANARY);
    }
    ralph("").in_folder("closed/in").refuses(&["denied", FILE]);
}

fn a_policy_file_extends_the_default_and_stays_guarded() {
    plant(&["~/.ssh/key", "~/notes"]);
    write("ci.toml", "filesystem.read_only = ['~/notes']");
    ralph("--policy ci.toml").sh("cat ~/notes; test ! -e ~/.ssh/key").prints(CANARY);
    for flags in ["--policy ci.toml", ""] {
        ralph(flags).sh("echo >>ci.toml").fails();
    }
    ralph("--rw ci.toml").sh("echo \"\npolicy = 'offline'\" >>ci.toml").ok();
    ralph("why --policy ci.toml --allow * example.com").run().exits(1);
    ralph("--policy missing.toml").refuses(&["missing.toml", "no such file"]);
    ralph("--policy strct").refuses(&["did you mean `strict`?"]);
}

fn strict_passes_six_variables_hides_more_and_needs_full_isolation() {
    plant(&["my_secrets.yml", "aws-credentials", "secrets/db"]);
    let launch = |flags| ralph(flags).env("TERM", "dumb").env("TZ", "UTC").env("LOGNAME", "x").env("LC_ALL", "C");
    let script = "echo ${PATH:+path} $HOME ${USER:+user} $SHELL $TERM $LANG $TZ $LOGNAME $LC_ALL; cat *secrets.yml aws* secrets/db";
    launch("--policy strict").sh(script).fails().leaks_nothing().shows("path /home/tester user /bin/sh dumb C.UTF-8\n");
    ralph("--policy strict --isolation landlock").refuses(&["built-in strict", "full"]);
    ralph("--policy strict").with_no_namespace_quota().refuses(&["built-in strict asks for full isolation"]);
    let control = launch("").sh(script).ok().shows("UTC x C");
    assert_eq!(control.stdout.matches(CANARY).count(), 3);
}

fn a_profile_of_the_users_is_found_by_name() {
    write("~/.config/ralph-box/profiles/work.toml", "profiles = ['work', 'claude']\nenv.set.WORK = 'yes'");
    write("~/.config/ralph-box/profiles/claude.toml", "network.allow = ['gateway.example.com']");
    ralph("--profile work").sh("echo $WORK $IS_SANDBOX").prints("yes 1");
    boxed("echo $WORK").prints("");
    for host in ["gateway.example.com", "api.anthropic.com"] {
        ralph(&format!("why {host}")).exec(&["claude"]).ok();
    }
    ralph("--profile wrok").refuses(&["did you mean `work`?"]);
}

fn a_faulty_file_is_refused_with_its_line_and_key() {
    let huge = format!("# {}", "x".repeat(1 << 20));
    let faults: [(&str, &[&str]); 11] = [
        ("\n[network]\nalow = []", &[":3:", "`alow` in [network]", "did you mean `allow`?"]),
        ("deny = ['x']", &[":1:", "belongs in [filesystem]"]),
        ("[filesystem]\ndeny = ['a',\n 7]", &[":3:", "`deny`", "integer"]),
        ("[limits]\nmemory = 8", &[":2:", "`memory`"]),
        ("[network]\nblock = ['https://Example.com/x']", &[":2:", "write its host alone: example.com"]),
        ("[network\n", &[":1:"]),
        ("version = 2", &[":1:", "`version`"]),
        ("policy = 'strct'", &["did you mean `strict`?"]),
        ("", &["empty"]),
        ("\0v\0e", &["UTF-8"]),
        (&huge, &["1 MiB"]),
    ];
    for (file, flags) in [(USER, ""), (FILE, ""), ("p.toml", "--policy p.toml")] {
        for (text, words) in faults.iter().filter(|(text, _)| flags.is_empty() || !text.starts_with("policy")) {
            write(file, text);
            ralph(flags).refuses(&[words, &[file.trim_start_matches('~')][..]].concat());
        }
        host(&format!("rm {file}; ln -s missing {file}"));
        ralph(flags).refuses(&["no such file"]);
        host(&format!("rm {file}"));
    }
    write(USER, "filesystem.read_only = ['~/missing']");
    ralph("").refuses(&["config.toml: read_only", "no such file"]);
    write(USER, "filesystem.deny = ['$HOME/data']");
    ralph("").refuses(&["can't start with a variable"]);
}

fn a_file_as_people_save_it_gives_the_clean_files_policy() {
    plant(&["~/data/file"]);
    let text = |path: &str, host: &str, size: &str| {
        format!("[filesystem]\nread_only = ['{path}']\n[network]\nallow = ['{host}']\n[limits]\nmemory = '{size}'\n")
    };
    write(USER, &text("/home/tester/data", "example.com", "8g"));
    let clean = rules("");
    for saved in [
        text("~/data/", "Example.COM", "8G"),
        format!("\u{feff}{}", text("~/data", "example.com.", "8GiB").replace('\n', "\r\n")),
    ] {
        write(USER, &saved);
        assert_eq!(rules(""), clean);
    }
    assert_ne!(rules("--memory 4g"), clean);
}

fn policy_lists_each_rule_with_its_origin_and_no_passed_value() {
    write(USER, "network.block = ['example.org']");
    let listed = rules("--allow example.com --profile claude");
    for (kind, rule, subject, origin) in [
        ("filesystem", "read_write", PROJECT, "the project"),
        ("filesystem", "deny", "/home/tester/.ssh", "a built-in secret"),
        ("network", "allow", "example.com", "a flag"),
        ("network", "allow", "api.anthropic.com:443", "built-in claude"),
        ("network", "block", "example.org", "/home/tester/.config/ralph-box/config.toml"),
        ("env", "pass", "PATH", "built-in default"),
    ] {
        let entry = serde_json::json!({"kind": kind, "rule": rule, "subject": subject, "origin": origin});
        assert!(listed.as_array().unwrap().contains(&entry), "{entry}");
    }
    ralph("policy --env TOKEN").env("TOKEN", CANARY).run().ok().shows("TOKEN").leaks_nothing();
}

fn thousands_of_rules_are_all_enforced() {
    host("mkdir /home/outside/many; cd /home/outside/many; seq 0 1000 | xargs touch");
    let list = |count, item: fn(usize) -> String| (1..=count).map(item).collect::<Vec<_>>().join(",");
    let (paths, hosts) =
        (list(1000, |n| format!("'/home/outside/many/{n}'")), list(10_000, |n| format!("'h{n}.example.com'")));
    write(USER, &format!("filesystem.read_only = [{paths}]\nnetwork.allow = [{hosts}]"));
    boxed("ls /home/outside/many | wc -l").prints("1000");
    ralph("why h10000.example.com").run().ok();
    ralph("why h10001.example.com").run().exits(1);
}

fn offline_reaches_nothing_whatever_is_allowed() {
    ralph("--policy offline --profile claude --allow *")
        .sh("curl -f https://api.anthropic.com")
        .fails()
        .notes(&["offline"]);
    mocks::saw_nothing();
    ralph("--profile claude").sh("curl -f https://api.anthropic.com").ok();
}

fn a_change_during_a_run_opens_nothing() {
    write(USER, "network.allow = ['example.com']");
    let mut inside = ralph("").session();
    for text in ["network.allow = ['*']", "[broken"] {
        write(USER, text);
        inside.sh("curl -f https://example.org").fails();
        inside.sh("curl -f https://example.com").ok();
    }
}

fn an_unreadable_file_refuses_the_run() {
    // Root reads any file, unless it gives up its capabilities.
    let is_root = rustix::process::geteuid().is_root();
    let plain: &[&str] = if is_root { &["setpriv", "--bounding-set=-dac_override,-dac_read_search"] } else { &[] };
    for (file, flags) in [(USER, ""), (FILE, ""), ("p.toml", "--policy p.toml")] {
        write(file, "network.block = ['example.com']");
        let launch = ralph(flags).under(plain);
        launch.sh("true").ok();
        host(&format!("chmod 0 {file}"));
        launch.refuses(&[file.trim_start_matches('~'), "ermission denied"]);
        host(&format!("rm -f {file}"));
    }
}

fn a_huge_key_or_value_is_cut_in_the_message() {
    let huge = "k".repeat(900_000);
    for text in [format!("{huge} = 1"), format!("isolation = '{huge}'"), format!("[secrets.{huge}]\nhost = 1")] {
        write("~/.config/ralph-box/config.toml", &text);
        assert!(ralph("").exec(&["true"]).exits(125).notes(&["config.toml:", "k…k"]).stderr.len() < 1000);
    }
}
