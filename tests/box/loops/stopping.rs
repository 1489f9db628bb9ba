//! Stalls, outages, empty accounts and prices.

use super::*;
use crate::budgets::{as_claude, finishes};
use crate::looping::{COUNT, with_script};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        the_loops_own_output_and_a_siblings_commits_are_no_progress,
        undo_says_nothing_of_a_siblings_commits,
        a_limit_that_outlasts_the_default_time_is_waited_for,
        an_empty_account_stops_at_once,
        a_stalled_reader_holds_up_neither_the_budget_nor_stop,
    }
    [Git, Curl, Hosts] => {
        an_outage_is_waited_for_and_is_no_failure,
        a_price_gives_a_cost_to_an_agent_that_reports_none_or_zero,
        a_turn_that_is_killed_costs_what_the_earlier_ones_did,
        work_that_the_last_tokens_finish_is_still_checked,
        a_plain_run_is_ended_at_its_budget_of_tokens,
        a_reply_that_the_box_abandons_is_counted,
    }
};

const ASK: &str = r#"curl -fso /dev/null https://api.anthropic.com/v1/messages -d '{"model":"m","messages":[]}'"#;

fn with_sibling() {
    write("PROMPT.md", "Work.\n");
    commit_project();
    host("git worktree add -q ../sibling");
}

fn the_loops_own_output_and_a_siblings_commits_are_no_progress() {
    with_sibling();
    let launch = || looped("--max-stalls 2 --max-iterations 3");
    for redirected in [r#""$@" 2>&1 | tee out.txt"#, r#""$@" >nohup.out 2>&1; cat nohup.out"#] {
        with_script(launch().under_shell(redirected), "date +%N").shows("2 iterations in a row changed nothing");
    }
    let commits = r#"(cd ../sibling; while git commit -qm more --allow-empty; do sleep 0.1; done) & "$@"; kill $!"#;
    with_script(launch().under_shell(commits), "sleep 0.5").shows("2 iterations in a row changed nothing");
    for work in ["date +%N >out.txt", "git commit -qm own --allow-empty", "git branch b$(date +%N)"] {
        with_script(launch().under_shell(r#"exec "$@" 3<out.txt"#), work).exits(2);
    }
}

fn undo_says_nothing_of_a_siblings_commits() {
    with_sibling();
    host("git -C ../sibling commit -qm second --allow-empty");
    ralph("--checkpoint").sh(": >new").ok();
    host("git -C ../sibling commit -qm third --allow-empty");
    ralph("diff").run().ok().lacks("update-ref");
    ralph("undo").run().ok().lacks("update-ref");
    host("git log --format=%s -1 sibling").prints("third");
    // A branch that has lost commits is still named.
    ralph("--checkpoint").sh("true").ok();
    host("git update-ref refs/heads/sibling sibling~1");
    ralph("undo").run().ok().shows("git update-ref refs/heads/sibling");
}

fn a_limit_that_outlasts_the_default_time_is_waited_for() {
    let info = r#"{"status":"rejected","resetsAt":'$(($(date +%s) + 16020))'}"#;
    let script = format!(r#"echo '{{"type":"rate_limit_event","rate_limit_info":{info}}}'; result '"is_error":true'"#);
    let running = std::thread::spawn(move || as_claude("", &script));
    eventually("the wait", || ralph("ps").run().stdout.contains(": rate limit"));
    ralph("ps").run().shows("waiting 4h2");
    ralph("stop").run().ok();
    running.join().unwrap().exits(130).shows("0 iterations");
}

fn an_empty_account_stops_at_once() {
    let script = r#"echo '{"type":"assistant","error":"billing_error"}'; result '"is_error":true,"result":"Too low"'"#;
    as_claude("", script).exits(1).shows("the account has no credit (Too low)").shows("0 iterations");
    assert_eq!(json_of("log --report --json")["summary"]["reason"], "login");
    as_claude("", &finishes()).ok();
}

fn a_stalled_reader_holds_up_neither_the_budget_nor_stop() {
    let script =
        format!(r#"("$@"; echo $? >{OUTSIDE}/status) 2>&1 | until [ -e {OUTSIDE}/status ]; do sleep 0.1; done"#);
    let notify = format!("cat >{OUTSIDE}/report");
    let running =
        std::thread::spawn(move || looped("--max-time 2s --notify").flag(&notify).under_shell(&script).exec(&["yes"]));
    eventually("the report", || exists(&format!("{OUTSIDE}/report")));
    assert_eq!(count_processes("yes"), 0);
    ralph("stop").run().ok().shows("Stopped");
    running.join().unwrap();
    assert_eq!(read(&format!("{OUTSIDE}/status")), "2");
}

fn an_outage_is_waited_for_and_is_no_failure() {
    write(&format!("{OUTSIDE}/failure"), "529");
    let launch = looped("--allow api.anthropic.com --max-failures 1 --max-iterations 1");
    with_script(launch, &format!("{ASK} && echo '{DONE}'"))
        .ok()
        .notes(&["API is down: waiting 5s"])
        .shows("1 iteration,");
}

fn a_price_gives_a_cost_to_an_agent_that_reports_none_or_zero() {
    // Each reply has 1,500 tokens of input, 9,000 from the cache and 85 of output, and so costs $0.325.
    let flags = "--allow api.anthropic.com --price input=100,cached=10,output=1000 --max-cost 0.9";
    let run = with_script(looped(flags), &format!("{COUNT}; : >file$n; {ASK}"));
    run.exits(2).shows("$0.90 is spent").shows("3 iterations,").shows("31755 tokens, $0.9");
    with_script(looped(flags), &format!("{ASK}; {ASK}; {ASK}; sleep 600")).exits(2).shows("1 iteration,");
    let reporting = |cost| format!(r#": >other$n; {ASK}; result '"total_cost_usd":{cost}'"#);
    as_claude(flags, &reporting("0")).exits(2).shows("3 iterations,");
    as_claude(flags, &reporting("0.5")).exits(2).shows("2 iterations,").shows("$1.00");
    as_claude("--max-cost 1", &reporting("0")).exits(2).shows("reported no cost").shows("1 iteration,");
}

fn a_turn_that_is_killed_costs_what_the_earlier_ones_did() {
    let script = format!(r#"{ASK}; [ $n = 1 ] || exit 1; result '"total_cost_usd":1'"#);
    as_claude("--max-cost 2", &script).exits(2).shows("2 iterations,").shows("21170 tokens, $2.00");
}

fn work_that_the_last_tokens_finish_is_still_checked() {
    let launch = |check: &str| looped("--max-tokens 10k --allow api.anthropic.com --check").flag(check);
    with_script(launch("sleep 3"), &finishing(ASK)).ok().shows("the check passes");
    with_script(launch(&format!("trap 'exit 0' TERM; {ASK}; sleep 600")), &finishing(""))
        .exits(2)
        .shows("ran out of tokens");
}

fn a_plain_run_is_ended_at_its_budget_of_tokens() {
    let launch = ralph("--max-tokens 30k --allow api.anthropic.com");
    launch.sh(&format!("while :; do {ASK} || sleep 1; done")).exits(124).notes(&["30000 tokens is spent", "31755"]);
    assert_eq!(mocks::log().matches("request POST").count(), 3);
    launch.sh(&format!("{ASK}; exit 3")).exits(3).notes(&["used 10585 of 30000 tokens"]);
    ralph("--max-tokens 30k").refuses(&["`models`"]);
}

fn a_reply_that_the_box_abandons_is_counted() {
    let ask = "head -c 40000 /dev/zero | curl -sm 1 'https://api.anthropic.com/v1/messages?slowly' --data-binary @- || sleep 1";
    ralph("--max-tokens 1m --allow api.anthropic.com").sh(ask).ok().notes(&["used 10000 of"]);
}
