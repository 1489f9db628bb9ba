//! The run's log, and `log`, `ps`, `stop`, `clean` and `allow`.

mod commands;

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use self::commands::*;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_run_has_one_private_versioned_log_from_its_policy_to_its_exit,
        the_exit_says_how_and_why_the_box_ended,
        an_agents_login_is_logged_only_when_it_is_given,
        a_log_that_cannot_be_written_is_reported_and_the_run_goes_on,
        control_characters_never_reach_the_terminal,
        log_picks_a_run_and_refuses_a_newer_format,
        log_prints_an_events_text_or_else_its_fields,
        follow_prints_new_lines_and_ends_with_the_run,
        follow_goes_on_while_any_control_socket_of_the_run_is_open,
        stop_ends_this_projects_boxes_or_the_named_one,
        stop_kills_a_command_that_ignores_it,
        a_suspended_box_is_listed_and_a_killed_one_is_not,
        clean_removes_old_logs_and_keeps_the_rest,
        clean_removes_a_dead_runs_leftovers_but_its_files_must_still_be_trusted,
        clean_all_empties_every_project_but_a_running_one,
        save_keeps_the_files_text_and_trusts_nothing_unread,
    }
    [Git] => {
        guard_events_are_logged,
    }
    [Curl, Hosts] => {
        connections_are_logged_with_verdict_rule_and_bytes,
        secrets_and_tokens_are_masked,
        a_log_rotates_at_10_mb_and_is_read_as_one,
        ps_shows_time_memory_and_refusals,
        allow_reaches_this_projects_running_boxes_only,
        save_reaches_the_running_box_and_later_ones,
        allow_overrides_neither_a_block_nor_the_ceiling,
        a_box_cannot_allow_itself_a_host,
    }
};

const STATE: &str = "/home/tester/.local/state/ralph-box";
const OTHER: &str = "~/other";

/// The project's latest log.
#[track_caller]
fn records() -> Vec<Value> {
    ralph("log --json").run().ok().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The one record of the latest log that has all of `fields`.
#[track_caller]
fn logged(fields: Value) -> Value {
    let mut found = records();
    found.retain(|record| fields.as_object().unwrap().iter().all(|(key, value)| record[key] == *value));
    assert_eq!(found.len(), 1, "records with {fields}");
    found.remove(0)
}

/// The id of the project's latest run, and the first part of its log.
#[track_caller]
fn latest() -> (String, String) {
    let run = logged(json!({"event": "start"}))["run"].as_str().unwrap().to_owned();
    let path = host(&format!("ls {STATE}/projects/*/logs/{run}.jsonl")).stdout.trim().to_owned();
    (run, path)
}

/// Starts a session and waits until its launcher answers `ps`, by which time it has logged the start.
#[track_caller]
fn running(launch: Launch) -> Session {
    let session = launch.session();
    ralph("ps").run().ok().lacks("(suspended)");
    session
}

fn elsewhere(flags: &str) -> Launch {
    write(&format!("{OTHER}/file"), "");
    ralph(flags).in_folder(OTHER)
}

fn follow() -> Running {
    Running::spawn(Command::new(BINARY).args(["log", "--follow"]).stdin(Stdio::null()))
}

fn append(path: &str, line: &str) {
    write(path, &format!("{}\n{line}\n", read(path)));
}

fn a_run_has_one_private_versioned_log_from_its_policy_to_its_exit() {
    plant(&["~/.ssh/deploy", "~/data/file"]);
    let launch = ralph("--auth ~/.ssh/deploy --ro ~/data --allow example.com --block example.org --timeout 1h");
    launch.flag("--env").flag(&format!("SET={CANARY}")).exec(&["sh", "-c", "exit 3"]).exits(3);
    let all = records();
    assert!(all.iter().all(|record| record["version"] == 1 && record["time"].as_str().unwrap().ends_with('Z')));
    assert_eq!([&all[0]["event"], &all[all.len() - 1]["event"]], ["start", "exit"]);
    let backend = if on_landlock() { "landlock" } else { "full" };
    let start = logged(json!({"folder": PROJECT, "command": ["sh", "-c", "exit 3"], "backend": backend}));
    let lists = |key: &str, item: &str| start["policy"][key].as_array().unwrap().contains(&item.into());
    assert!(lists("read_write", PROJECT) && lists("read_only", "/home/tester/data") && lists("env", "SET"));
    assert!(lists("allow", "example.com") && lists("block", "example.org"));
    assert_eq!(start["policy"]["limits"]["timeout"], 3600.0);
    logged(json!({"event": "auth", "path": "/home/tester/.ssh/deploy"}));
    logged(json!({"event": "exit", "status": 3, "signal": null, "reason": null}));

    let (_, path) = latest();
    host(&format!("stat -c %a {STATE}/projects/*/logs {STATE}/projects/*/logs/*")).prints("700\n600");
    host(&format!("cat {path}")).shows("exit 3").leaks_nothing();
    ralph("--rw ~").sh(&format!("cat {path} || echo forged >>{path}")).fails().lacks("exit 3");
    assert!(!read(&path).contains("forged"));
}

fn the_exit_says_how_and_why_the_box_ended() {
    boxed("kill -USR1 $$");
    logged(json!({"event": "exit", "status": null, "signal": Signal::USR1.as_raw()}));
    ralph("--timeout 1s").sh("sleep 60").exits(124);
    let exit = logged(json!({"event": "exit", "status": 124, "reason": "timeout"}));
    assert!(exit["seconds"].as_u64() >= Some(1));
}

fn an_agents_login_is_logged_only_when_it_is_given() {
    write("~/.local/share/amp/secrets.json", &format!(r#"{{"token": "{CANARY}"}}"#));
    ralph("--profile amp").sh("true").ok();
    logged(json!({"event": "auth", "path": "/home/tester/.local/share/amp/secrets.json"}));
    ralph("--profile amp").env("AMP_API_KEY", CANARY).sh("true").ok();
    ralph("log --json").run().ok().shows("AMP_API_KEY").lacks(r#""event":"auth""#).leaks_nothing();
}

fn a_log_that_cannot_be_written_is_reported_and_the_run_goes_on() {
    let mut inside = running(ralph(""));
    let (_, path) = latest();
    host(&format!("truncate -s 10000000 {path}; mkdir {}", path.replace(".jsonl", ".1.jsonl")));
    inside.sh("touch .envrc").ok();
    inside.running.wait_for_stderr("cannot write");
    inside.sh("true").ok();
    inside.finish().notes(&["cannot write the run's log"]).notes(&["quarantined"]);
}

fn guard_events_are_logged() {
    commit_project();
    boxed("mkdir sub; echo x >sub/.envrc; git config core.pager less").ok();
    let (path, copy) = (format!("{PROJECT}/sub/.envrc"), format!("{PROJECT}/sub/.envrc.quarantined"));
    logged(json!({"event": "guard", "action": "quarantined", "path": path, "copy": copy}));
    let action = if on_landlock() { "put_back" } else { "held" };
    logged(json!({"event": "guard", "action": action, "path": format!("{PROJECT}/.git/config")}));
}

fn control_characters_never_reach_the_terminal() {
    let name = "a\x1b]0;title\x07\r\x7f\u{9b}\u{202e}z";
    let is_inert = |text: &str| text.contains("title") && text.chars().all(|c| c == '\n' || matches!(c, ' '..='~'));
    let inside = ralph("").start(&format!("d='{name}'; mkdir \"$d\"; touch \"$d/.envrc\"; cat"));
    inside.wait_for_stderr("quarantined");
    assert!(is_inert(&ralph("ps").run().ok().stdout));
    assert!(is_inert(&inside.finish().ok().stderr));
    assert!(is_inert(&ralph("log").run().ok().stdout) && is_inert(&ralph("log --json").run().ok().stdout));
    assert!(is_inert(&read(&latest().1)));
    logged(json!({"event": "guard", "path": format!("{PROJECT}/{name}/.envrc")}));
}

fn log_picks_a_run_and_refuses_a_newer_format() {
    ralph("log").run().refused(&["no log"]);
    boxed("echo first").ok();
    let (first, path) = latest();
    boxed("echo second").ok();
    elsewhere("").sh("echo third").ok();
    ralph("log").run().ok().shows("echo second").shows("status=0").lacks("echo first");
    for name in [&first, &first[..18], first.rsplit('-').next().unwrap()] {
        elsewhere("log").flag(name).run().ok().shows("echo first");
    }
    ralph("log nothing").run().refused(&["no run is called nothing"]);
    append(&path, r#"{"version":2,"event":"later"}"#);
    ralph("log").flag(&first).run().exits(125).notes(&["format 2", "upgrade"]).lacks("later");
}

fn log_prints_an_events_text_or_else_its_fields() {
    boxed("true").ok();
    let (_, path) = latest();
    let head = r#"{"version":1,"time":"2030-01-02T03:04:05.678Z","event""#;
    append(&path, &format!(r#"{head}:"iteration","text":"1: passed","tokens":77}}"#));
    append(&path, &format!(r#"{head}:"cut short"#));
    append(&path, &format!(r#"{head}:"output","text":"one\ntwo\u001b[2J\n"}}"#));
    append(&path, &format!(r#"{head}:"novel","words":["a","b"],"none":null,"more":{{"n":1}}}}"#));
    let lines = [
        "iteration   1: passed",
        "output      one",
        r"output      two\u{1b}[2J",
        r#"novel       words=a b  more={"n":1}"#,
    ];
    ralph("log").run().ok().shows(&lines.map(|line| format!("2030-01-02T03:04:05Z {line}\n")).concat());
}

fn follow_prints_new_lines_and_ends_with_the_run() {
    let mut inside = running(ralph(""));
    boxed("echo later and over").ok();
    let reader = follow();
    reader.wait_for_stdout("exec sh");
    inside.sh("touch .envrc").ok();
    reader.wait_for_stdout("action=quarantined");
    inside.finish();
    reader.finish().ok().shows("status=0").lacks("later and over");
    ralph("log --follow").run().ok().shows("later and over");
}

/// This imitates the gap between two boxes of a loop, when one box has ended but the run has not.
fn follow_goes_on_while_any_control_socket_of_the_run_is_open() {
    let inside = running(ralph(""));
    let (run, path) = latest();
    let socket = host(&format!("ls {STATE}/live/{run}.* | head -1")).stdout.trim().to_owned() + ".step";
    write(&socket, "");
    let lock = std::fs::File::create(socket + ".lock").unwrap();
    lock.lock().unwrap();
    let reader = follow();
    inside.finish();
    reader.wait_for_stdout("status=0");
    std::thread::sleep(std::time::Duration::from_millis(500));
    host(&format!(r#"echo '{{"version":1,"event":"report","text":"all done"}}' >>{path}"#));
    drop(lock);
    reader.finish().ok().shows("all done");
}

fn connections_are_logged_with_verdict_rule_and_bytes() {
    let script = "head -c 50000 /dev/zero | curl -fsS --data-binary @- https://www.example.com/echo | wc -c
        curl -s https://example.org https://cdn.example.com https://a.b.example.com:8444 || true";
    ralph("-q --allow *.example.com --allow a.b.example.com:8444 --block cdn.example.com").sh(script).prints("50000");
    logged(json!({"host": "www.example.com", "port": 443, "verdict": "allowed", "rule": "*.example.com"}));
    let closed = logged(json!({"event": "closed", "host": "www.example.com"}));
    assert!(["sent", "received"].iter().all(|key| (50_000..60_000).contains(&closed[key].as_u64().unwrap())));
    for (host, words) in [("example.org", "--allow example.org"), ("cdn.example.com", "--block cdn.example.com")] {
        let refusal = logged(json!({"event": "connection", "host": host, "verdict": "refused"}));
        assert!(refusal["rule"].as_str().unwrap().contains(words));
    }
    logged(json!({"host": "a.b.example.com", "port": 8444, "verdict": "unreachable"}));
    ralph("log").run().ok().shows("host=example.org  port=443  verdict=refused");
}

fn secrets_and_tokens_are_masked() {
    let token = format!("ghp_{}", "a1".repeat(10));
    let script = format!(
        ": {CANARY} {token} https://me:hunter2@example.com
        curl -fsS -H \"Authorization: Bearer $KEY\" 'https://example.com/{token}/x?q=private' >/dev/null
        curl -s http://{}.example.org >/dev/null; echo ready; cat",
        "0f".repeat(20)
    );
    let inside = ralph("--allow example.com --secret KEY=example.com").env("KEY", CANARY).start(&script);
    inside.wait_for_stdout("ready");
    ralph("ps").run().ok().shows(": *** ***").leaks_nothing().lacks("ghp_");
    inside.finish().ok().notes(&["refused ***.example.org"]).lacks("0f0f");
    mocks::saw(CANARY);
    host(&format!("cat {}", latest().1)).leaks_nothing().lacks(&token).lacks("hunter2").lacks("0f0f");
    logged(json!({"event": "request", "method": "GET", "path": "/***/x", "status": 200, "secrets": ["KEY"]}));
}

fn a_log_rotates_at_10_mb_and_is_read_as_one() {
    let mut inside = running(ralph("-q"));
    let (_, path) = latest();
    let reader = follow();
    reader.wait_for_stdout("exec sh");
    let part = |number| if number == 0 { path.clone() } else { path.replace(".jsonl", &format!(".{number}.jsonl")) };
    for number in 0..12 {
        // A line of padding leaves room for one more record.
        host(&format!("truncate -s 9999990 {0}; echo >>{0}", part(number)));
        inside.sh(&format!("curl -s http://last{number}.test")).ok();
        assert!(!exists(&part(number + 1)));
        inside.sh(&format!("curl -s http://first{}.test", number + 1)).ok();
        assert!(read(&part(number + 1)).contains("host\":\"first"));
        reader.wait_for_stdout(&format!("host=first{}.test", number + 1));
    }
    inside.finish();
    assert_eq!(reader.finish().ok().stdout.matches("verdict=refused").count(), 24);
    assert_eq!((0..14).filter(|&number| exists(&part(number))).collect::<Vec<_>>(), [0, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    let whole = ralph("log").run().ok().notes(&["lines are missing"]).lacks("last3.test").stdout;
    let places =
        ["exec sh", "last0.", "first4.", "last9.", "first10.", "status=0"].map(|text| whole.find(text).unwrap());
    assert!(places.is_sorted());
}
