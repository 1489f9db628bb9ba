//! `why` and `--trace`, against what a box really gets.

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        why_agrees_with_the_box_on_paths_and_gives_the_flag,
        why_names_the_rule_for_a_host,
        why_takes_a_word_for_a_program_unless_a_file_has_that_name,
        policy_starts_with_a_summary,
        why_says_how_to_ask_about_a_missing_file_that_it_takes_for_a_host,
        why_names_the_rule_for_a_variable_and_never_prints_a_passed_value,
        trace_lists_what_was_hidden_and_its_flags_work,
        trace_names_the_folder_in_which_a_name_could_not_change,
        trace_never_suggests_a_built_in_secret_or_a_folder_above_one,
        trace_keeps_the_status_and_the_confinement,
    }
};

fn why_agrees_with_the_box_on_paths_and_gives_the_flag() {
    plant(&["~/.ssh/key", "~/data/file", "/home/outside/file", ".env", ".envrc", "file", "/tmp/file"]);
    host("ln -s /home/outside/file link");
    for (flags, path, words) in [
        ("", "file", "read-write by the rule on /home/tester/project (the project)"),
        ("", "/etc/passwd", "read-only by the rule on /etc (built-in default)"),
        ("", "/home/outside/file", "no rule lists it; to read it: --ro /home/outside/file"),
        ("", "link", "link -> /home/outside/file: denied"),
        ("--ro /home/outside", "link", "(a flag)"),
        ("", "/tmp/file", if on_landlock() { "its own $TMPDIR" } else { "a private /tmp instead of yours" }),
        ("", "~/data/file", "--ro /home/tester/data/file"),
        ("--ro ~", "~/.ssh/key", "(a built-in secret); to read it: --auth /home/tester/.ssh/key"),
        ("--auth ~/.ssh/key", "~/.ssh/key", "auth, read-only"),
        ("", ".env", if on_landlock() { "can't hide it" } else { "(a project secret); to read it: --auth .env" }),
        ("", ".envrc", "held for `ralph-box trust`; to lift the guard: --rw .envrc"),
    ] {
        let verdict = ralph(&format!("why {flags} {path}")).run().shows(words);
        let inside = ralph(flags).sh(&in_real_home(&format!("grep -q -e {CANARY} -e root {path}")));
        assert_eq!(verdict.status.code(), Some(i32::from(!inside.status.success())), "{path}");
    }
    ralph("why ./.mcp.json").run().ok().shows("a new one is quarantined or held").shows("--rw .mcp.json");
}

fn why_names_the_rule_for_a_host() {
    ralph("why Example.COM").run().exits(1).shows("example.com:443: refused; to allow it: --allow example.com");
    ralph("why --allow *.example.com a.example.com").run().ok().shows("by the rule *.example.com (a flag)");
    ralph("why --allow example.com example.com:22").run().exits(1).shows("--allow example.com:22");
    ralph("why --profile claude api.anthropic.com").run().ok().shows("(built-in claude)");
    ralph("why api.anthropic.com").exec(&["claude"]).ok();
    ralph("why --policy offline --allow * example.com").run().exits(1).shows("built-in offline blocks *");
    ralph("why --allow * 169.254.7.7").run().exits(1).shows("its link");
    ralph("why https://example.com/x").run().refused(&["write its host alone: example.com"]);
}

fn why_says_how_to_ask_about_a_missing_file_that_it_takes_for_a_host() {
    ralph("why package.json").run().exits(1).shows("treated as a host").shows("ralph-box why ./package.json");
    ralph("why ./package.json").run().ok().shows("read-write");
    ralph("why").flag("my notes.txt").run().refused(&["ralph-box why './my notes.txt'"]);
    write("package.json", "{}");
    for flags in ["package.json", "example.com:443", "203.0.113.10", "--allow example.com example.com"] {
        ralph(&format!("why {flags}")).run().shows(flags.rsplit(' ').next().unwrap()).lacks("about the path");
    }
}

fn why_names_the_rule_for_a_variable_and_never_prints_a_passed_value() {
    let why = |flags: &str| ralph(&format!("why {flags}")).env("TOKEN", CANARY).env("TZ", "UTC").run().leaks_nothing();
    why("$TOKEN").exits(1).shows("to pass it: --env TOKEN");
    why("--env TOKEN $TOKEN").ok().shows("passed (a flag)");
    why("$TZ").ok().shows("passed (built-in default)");
    why("$HTTPS_PROXY").ok().shows("set by ralph-box");
}

fn trace_lists_what_was_hidden_and_its_flags_work() {
    plant(&["~/.config/tool/settings", "/home/outside/data", "/home/outside/unused"]);
    write_program("job", "cat ~/.config/tool/settings ../../outside/data /home/outside/missing; echo $JOB_TOKEN");
    let launch = |flags: &str| ralph(flags).env("JOB_TOKEN", CANARY).env("UNRELATED_NAME", "1");
    let run = launch("--trace")
        .sh("./job")
        .leaks_nothing()
        .lacks("unused")
        .lacks("UNRELATED_NAME")
        .lacks("--ro /home/outside/missing");
    let flags: Vec<_> = run.notices().into_iter().map(|line| line.rsplit(": ").next().unwrap()).collect();
    assert_eq!(flags, ["--ro /home/outside/data", "--ro /home/tester/.config/tool/settings", "--env JOB_TOKEN"]);
    let granted = launch(&format!("--trace {}", flags.join(" "))).sh("./job").notes(&["saw no hidden path"]);
    assert_eq!(granted.stdout.matches(CANARY).count(), 3);
    ralph("--trace --ro /home/outside").sh("echo >>/home/outside/data").fails().notes(&["--rw /home/outside/data"]);
    ralph("--trace --ro /home/outside").sh("mkdir -p /home/outside/new").fails().notes(&["--rw /home/outside"]);
}

fn trace_names_the_folder_in_which_a_name_could_not_change() {
    host("cd /home/outside; mkdir empty; touch file old spare; ln -s /etc/passwd pointer");
    for change in ["mv old new", "ln -s file soft", "ln file hard", "rmdir empty", "rm spare", "mv pointer moved"] {
        let script = format!("cd /home/outside; {change}");
        let run = ralph("--trace --ro /home/outside").sh(&script).fails();
        let flags: Vec<_> = run.notices().into_iter().map(|line| line.rsplit(": ").next().unwrap()).collect();
        assert_eq!(flags, ["--rw /home/outside"], "{change}");
        ralph("--trace --rw /home/outside").sh(&script).ok().notes(&["saw no hidden path"]);
    }
}

fn trace_never_suggests_a_built_in_secret_or_a_folder_above_one() {
    plant(&["~/.ssh/key", "~/.config/gh/hosts.yml", "~/notes"]);
    host("ln -s ~/.ssh/key link");
    let script = in_real_home(
        "cat ~/.ssh/key link ~/.config/gh/hosts.yml ~/notes; ls ~ ~/.ssh ~/.config /home; : $SSH_AUTH_SOCK",
    );
    let run = ralph("--trace").env("SSH_AUTH_SOCK", "/run/agent").sh(&format!("set +e; {script}")).leaks_nothing();
    assert_eq!(run.notes(&["--ro /home/tester/notes"]).notices().len(), 1);
}

fn trace_keeps_the_status_and_the_confinement() {
    ralph("--trace").sh("touch made; touch /home/outside/made || exit 7").exits(7);
    assert!(exists("made") && !exists("/home/outside/made"));
}

fn why_takes_a_word_for_a_program_unless_a_file_has_that_name() {
    ralph("why env").run().ok().shows("env is the program /usr/bin/env").shows("read-only");
    ralph("why --deny /usr/bin/env env").run().exits(1).shows("denied");
    write("env", "");
    ralph("why env").run().ok().shows("read-write").lacks("program");
}

fn policy_starts_with_a_summary() {
    let text =
        ralph("policy --ro /home/outside --secret KEY=a.test").env("KEY", CANARY).run().ok().leaks_nothing().stdout;
    let summary: Vec<&str> = text.lines().take_while(|line| !line.is_empty()).collect();
    let expected = ["can write ./", "can also read /home/outside", "can use, but not see, KEY", "can reach a.test"];
    assert_eq!(summary[..4], expected.map(|rest| format!("The box {rest}")));
    assert_eq!(summary.len(), 5);
}
