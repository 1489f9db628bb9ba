//! What stops a loop, and what does not.

use std::time::{Duration, Instant};

use crate::looping::{COUNT, DONE, looped, with_script};
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git] => {
        failures_and_stalls_count_only_in_a_row,
        time_limits_end_the_agent_and_spare_a_quiet_one,
        the_shorter_of_timeout_and_iteration_timeout_ends_the_agent,
        wiping_the_project_and_the_home_changes_no_counter,
        the_cost_that_the_agent_reports_is_capped,
        a_reported_rate_limit_is_waited_out_and_costs_no_iteration,
        a_failed_login_stops_at_once,
        a_lingering_agent_is_ended_and_its_result_kept,
        a_tools_output_is_neither_an_answer_nor_a_limit,
        memory_stays_flat_however_much_is_printed,
    }
    [Git, Python] => {
        the_loop_has_limits_and_survives_running_out_of_memory,
    }
    [Git, Curl, Hosts] => {
        tokens_are_counted_at_the_proxy_and_stop_an_iteration,
        a_429_at_the_proxy_is_waited_out_and_a_401_stops,
        a_refused_refresh_stops_the_loop_as_a_failed_login,
        every_stop_names_the_refused_hosts_with_their_flags,
        refusals_do_not_stop_a_loop_that_makes_progress,
    }
};

/// A loop of a script that passes as claude. It may call `result`, with the fields of its last event.
pub fn as_claude(flags: &str, script: &str) -> Outcome {
    let result = r#"result() { echo "{\"type\":\"result\",\"subtype\":\"success\",$1}"; }"#;
    write_program("~/bin/claude", &format!("{result}\n{COUNT}\n{script}"));
    host("rm -f ~/.local/state/ralph-box/projects/*/home/turns");
    looped(flags).env("PATH", &format!("{HOME}/bin:/usr/bin:/bin")).exec(&["claude"])
}

pub fn finishes() -> String {
    format!(r#"result '"is_error":false,"result":"{DONE}"'"#)
}

fn failures_and_stalls_count_only_in_a_row() {
    let run = with_script(looped("--max-failures 2 --max-stalls 2"), &format!("{COUNT}; [ $n = 2 ]"));
    run.exits(1).shows("2 iterations in a row failed; in the last, the agent exited with 1").shows("4 iterations,");
    let run = with_script(looped(""), &format!("{COUNT}; [ $n != 7 ] || : >change"));
    run.exits(1).shows("3 iterations in a row changed nothing").shows("6 iterations,");
}

fn time_limits_end_the_agent_and_spare_a_quiet_one() {
    let run = with_script(looped("--iteration-timeout 1s --max-failures 1"), "echo rate limit 429; sleep 600");
    run.exits(1).shows("the agent timed out").lacks("waiting");
    with_script(looped("--max-time 2s"), "sleep 600").exits(2).shows("--max-time");
    with_script(looped("--max-time 2s --resume"), "echo ran").exits(2).lacks("ran\n");
    with_script(looped("--iteration-timeout 1h"), &format!("sleep 6; echo '{DONE}'")).ok();
}

fn the_shorter_of_timeout_and_iteration_timeout_ends_the_agent() {
    for (flags, file) in [("--timeout 2s --iteration-timeout 1h", "a"), ("--timeout 1h --iteration-timeout 2s", "b")] {
        let run = with_script(looped(&format!("{flags} --max-failures 1")), &format!(": >{file}; sleep 600"));
        run.exits(1).shows("the agent timed out").shows("1 file changed");
    }
}

fn wiping_the_project_and_the_home_changes_no_counter() {
    write("PROMPT.md", "Tidy up.");
    commit_project();
    let wipe = "find . ~ -mindepth 1 -delete 2>/dev/null; date +%N >left";
    with_script(looped("--max-iterations 3"), wipe).exits(2).shows("3 iterations,").shows("deleted files: README");
    ralph("undo").run().ok();
    host("git status --short; git log --format=%s; cat README").prints("first\nfirst");
}

fn the_cost_that_the_agent_reports_is_capped() {
    let spends = r#"echo "$@"; : >file$n; result '"total_cost_usd":1'"#;
    let run = as_claude("--max-cost 3", spends).exits(2).shows("3 iterations,").shows("$3.00 is spent");
    let run = run.shows("--max-budget-usd=1.0000").notes(&["iteration 2", "$1.00"]);
    run.shows("--dangerously-skip-permissions").shows("--print --output-format stream-json --verbose");
    as_claude("--max-cost 3", r#"result '"result":""'"#).exits(2).shows("reported no cost").shows("1 iteration,");
}

fn a_reported_rate_limit_is_waited_out_and_costs_no_iteration() {
    let limited = |seconds: u32| {
        let info = format!(r#"{{"status":"rejected","resetsAt":'$(($(date +%s) + {seconds}))'}}"#);
        format!(
            r#"[ $n = 1 ] || {{ {}; exit; }}
            echo '{{"type":"rate_limit_event","rate_limit_info":{info}}}'; result '"is_error":true'"#,
            finishes()
        )
    };
    let start = Instant::now();
    as_claude("--max-iterations 1 --max-failures 1", &limited(4)).ok().notes(&["rate limit: waiting"]);
    assert!(start.elapsed() >= Duration::from_secs(3));
    as_claude("--max-time 4h", &limited(18_000)).exits(2).shows("past --max-time").shows("0 iterations");
}

fn a_failed_login_stops_at_once() {
    let fails = |status| format!(r#"result '"is_error":true,"api_error_status":{status},"result":"No"'; exit 1"#);
    as_claude("--max-failures 2", &fails(401)).exits(1).shows("login failed (No)").shows("0 iterations");
    as_claude("--max-failures 2", &fails(400)).exits(1).shows("2 iterations in a row failed");
}

fn a_lingering_agent_is_ended_and_its_result_kept() {
    as_claude("", &format!("{}; trap '' TERM; sleep 98765", finishes())).ok();
    assert_eq!(count_processes("sleep 98765"), 0);
}

fn a_tools_output_is_neither_an_answer_nor_a_limit() {
    let script = format!(
        r#"result '"result":"429: rate limit exceeded"'
        echo '{{"type":"user","message":{{"content":"{DONE}"}}}}'; echo '{DONE}'"#
    );
    as_claude("--max-iterations 2", &script).exits(2).shows("2 iterations,").lacks("waiting").lacks("\"type\"");
}

/// `scripts/bench soak` does the same with 1,000 iterations and 1 GB.
fn memory_stays_flat_however_much_is_printed() {
    let peak = |bytes: u32| -> u64 {
        let script = format!("head -c {bytes} /dev/zero | tr '\\0' a; yes $(seq -s, 300) | head -c {bytes}");
        host("rm -f printed");
        let running = looped("-q").spawn(&["sh", "-c", &format!("{script}; : >printed; sleep 98765")]);
        eventually("the output's end", || exists("printed"));
        // These are the loop's process and its worker.
        let both = format!("{0} $(cat /proc/{0}/task/{0}/children)", running.pid());
        let peaks = host(&format!("for pid in {both}; do awk '/VmHWM/ {{print $2}}' /proc/$pid/status; done")).stdout;
        running.signal(Signal::TERM);
        running.finish().exits(130);
        assert_eq!(peaks.lines().count(), 2);
        peaks.lines().map(|kilobytes| kilobytes.parse::<u64>().unwrap()).sum()
    };
    let (small, large) = (peak(5_000_000), peak(25_000_000));
    assert!(large < small + 10_000, "{small} kB, then {large} kB");
}

fn the_loop_has_limits_and_survives_running_out_of_memory() {
    with_script(looped("--max-iterations 2"), "true").exits(2).notes(&["limits: memory ", "cpus ", "pids 4096"]);
    let grows = "python3 -c 'import time; a = b\"a\" * (400 << 20); time.sleep(600)'";
    let run = with_script(looped("--memory 100m"), &format!("{COUNT}; [ $n = 2 ] || {grows}; echo '{DONE}'"));
    run.ok().notes(&["iteration 1", "ran out of memory"]).shows("2 iterations,");
}

fn tokens_are_counted_at_the_proxy_and_stop_an_iteration() {
    let calls = [
        ("api.anthropic.com/v1/messages", r#"{"model":"m","messages":[]}"#),
        ("api.openai.com/v1/responses", "{}"),
        ("api.openai.com/v1/chat/completions", r#"{"model":"m","messages":[]}"#),
        ("generativelanguage.googleapis.com/v1beta/m:streamGenerateContent", r#"{"contents":[]}"#),
    ];
    for (url, body) in calls {
        let allow = format!("--allow {}", url.split('/').next().unwrap());
        let script = format!("while curl -fso /dev/null https://{url} -d '{body}'; do :; done; sleep 600");
        let before = mocks::log().matches("request POST").count();
        let run = with_script(looped(&format!("--max-tokens 30000 {allow}")), &script);
        // Each reply has 10,585.
        run.exits(2).shows("30000 tokens is spent").notes(&["iteration 1", "31755 tokens", "out of tokens"]);
        assert_eq!(mocks::log().matches("request POST").count(), before + 3);
    }
    let check = looped("--max-tokens 9 --allow api.openai.com --check")
        .flag("curl -s https://api.openai.com/v1/responses -d {}; false");
    with_script(check, &format!("echo '{DONE}'")).exits(2).shows("10585 tokens");
    with_script(looped("--max-tokens 9 --allow api.openai.com"), "true").exits(2).shows("can't be enforced");
}

fn a_429_at_the_proxy_is_waited_out_and_a_401_stops() {
    let launch = || looped("--allow api.anthropic.com --max-iterations 1");
    let ask = format!(
        r#"curl -fsS https://api.anthropic.com/v1/messages -d '{{"model":"m","messages":[]}}' && echo '{DONE}'; true"#
    );
    write(&format!("{OUTSIDE}/failure"), "429");
    with_script(launch(), &ask).ok().notes(&["rate limit: waiting"]).shows("1 iteration,");
    write(&format!("{OUTSIDE}/failure"), "401");
    with_script(launch(), &ask).exits(1).shows("login failed");
    // The agent's own second try has passed.
    write(&format!("{OUTSIDE}/failure"), "429");
    with_script(launch(), &format!("{{ {ask}; {ask}; }} >/dev/null")).exits(2).lacks("waiting");
}

fn every_stop_names_the_refused_hosts_with_their_flags() {
    let refused = "\n  refused example.com:443; to allow it: --allow example.com\n";
    for (flags, otherwise, status, reason) in [
        ("--max-stalls 2", "true", 1, "2 iterations in a row changed nothing"),
        ("--max-failures 2", "false", 1, "2 iterations in a row failed"),
        ("--max-iterations 2", "echo >>notes", 2, "2 iterations is spent"),
    ] {
        let script = format!("curl -fs https://example.com && echo '{DONE}' || {otherwise}");
        let run = with_script(looped(&format!("-q {flags}")), &script).exits(status).shows(reason);
        assert_eq!(run.stdout.matches(refused).count(), 1);
        with_script(looped(&format!("{flags} --allow example.com")), &script).ok().shows("0 network refusals");
    }
    let many = "for n in $(seq 12); do curl -s https://host$n.test; done; curl -s https://example.com";
    let run = with_script(looped("-q --max-iterations 1"), many).exits(2).shows(refused).shows("13 network refusals");
    run.shows("--allow host4.test").lacks("--allow host3.test");
}

fn refusals_do_not_stop_a_loop_that_makes_progress() {
    let script = format!("{COUNT}; curl -s https://example.com; : >file$n; [ $n != 3 ] || echo '{DONE}'");
    let launch = looped("--max-stalls 1 --max-failures 1 --notify").flag(&format!("cat >{OUTSIDE}/report"));
    with_script(launch, &script).ok().shows("3 iterations,").shows("3 network refusals");
    let report = read(&format!("{OUTSIDE}/report"));
    assert!(report.contains(r#""refused":["refused example.com:443; to allow it: --allow example.com"]"#), "{report}");
    mocks::saw_nothing();
}

fn a_refused_refresh_stops_the_loop_as_a_failed_login() {
    let claude = [
        r#"echo '{"type":"assistant","error":"authentication_failed"}'; echo '{"type":"result","is_error":true}'; exit 1"#,
        "platform.claude.com",
        "v1/oauth/token",
    ];
    let gemini = ["exit 41", "auth.openai.com", "oauth/token"];
    // It goes on with its old token, which the model refuses.
    let other = ["curl -fs https://api.anthropic.com/v1/messages -d '<fail>401</fail>'; exit 0", claude[1], claude[2]];
    for (agent, [gives_up, server, path]) in [("claude", claude), ("gemini", gemini), ("other", other)] {
        let script =
            format!(r#"curl -fs https://{server}/{path} -d "$TOKEN" -o new || {{ {gives_up}; }}; echo '{DONE}'"#);
        write_program(&format!("~/bin/{agent}"), &script);
        let run = |flags: &str, token: &str| {
            let flags = format!("--allow {server} --allow api.anthropic.com --env TOKEN={token} {flags} --notify");
            let launch = looped(&flags).flag(&format!("cat >{OUTSIDE}/report"));
            launch.env("PATH", &format!("{HOME}/bin:/usr/bin:/bin")).exec(&[agent])
        };
        run("", "<fail>401</fail>").exits(1).shows("login failed").shows("0 iterations");
        assert!(read(&format!("{OUTSIDE}/report")).contains(r#""reason":"login""#));
        let blocked = run(&format!("--block {server}"), "good").exits(1).shows("login failed");
        blocked.shows("0 iterations").shows(&format!("leave out --block {server}"));
        assert!(!exists("new"));
        run("--resume", "good").ok().shows("1 iteration,");
        host("grep made-up-new-refresh new; rm new");
    }
    with_script(looped("--max-failures 1"), "exit 41").exits(1).shows("exited with 41").lacks("login");
}
