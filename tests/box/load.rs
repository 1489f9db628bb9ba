//! The proxy under load, and with bad input.

use std::fs;

use crate::credentials::with_key;
use crate::network::wire;
use crate::support::mocks::HELLO;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts] => {
        abandoned_connections_give_up_their_slots_when_the_table_is_full,
    }
    [Hosts] full_only => {
        a_connection_whose_client_is_gone_is_closed,
    }
    [Hosts] => {
        two_thousand_connections_are_open_at_once,
        a_burst_of_connections_waits_for_the_proxy_to_start,
        oversized_headers_and_conflicting_lengths_are_answered_and_not_passed_on,
        stalled_clients_are_dropped_while_others_go_on,
    }
    [Curl, Hosts] => {
        a_gigabyte_passes_each_way_in_constant_memory,
        a_flood_of_refusals_prints_a_bounded_number_of_lines,
    }
};

/// The largest peak resident memory of any running ralph-box process, in KiB.
fn peak_memory() -> u64 {
    let states =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read_to_string(entry.path().join("status")));
    let peak = |state: String| state.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok();
    let peak = states.filter(|state| state.starts_with("Name:\tralph-box")).filter_map(peak).max().unwrap();
    eprintln!("the launcher's peak: {peak} KiB");
    peak
}

fn session(launch: Launch) -> Session {
    write("wire.py", include_str!("fixtures/wire.py"));
    launch.session()
}

fn two_thousand_connections_are_open_at_once() {
    let mut inside = session(ralph("--allow example.com:7000").under_shell(r#"ulimit -Sn 1024; exec "$@""#));
    inside.sh("ulimit -Sn").prints("1024");
    let before = peak_memory();
    inside.sh("python3 wire.py crowd example.com:7000 2000").prints("2000");
    assert!(peak_memory() - before < 2000 * 160);
    inside.finish().notes_nothing();
}

fn a_burst_of_connections_waits_for_the_proxy_to_start() {
    let mut inside = session(ralph(""));
    inside.running.signal(Signal::STOP);
    inside.sh("python3 wire.py burst 300").prints("300");
    inside.running.signal(Signal::CONT);
    inside.finish();
}

fn a_gigabyte_passes_each_way_in_constant_memory() {
    const GIGABYTE: u64 = 1 << 30;
    let mut inside = with_key("--allow example.org").session();
    let curl = r#"curl -fsS -H "X-Key: $KEY""#;
    inside.sh(&format!("{curl} https://example.com")).prints(HELLO);
    let before = peak_memory();
    // The last two routes are slow in a debug build, so they send less. It is still well over the memory bound below.
    for (route, size) in [
        ("--proxytunnel http://example.org", GIGABYTE),
        ("https://example.com", GIGABYTE / 16),
        ("http://example.org", GIGABYTE / 16),
    ] {
        inside.sh(&format!("truncate -s {size} big; {curl} -X POST -T big {route}/sink")).prints(&size.to_string());
        inside.sh(&format!("{curl} -o /dev/null -w %{{size_download}} {route}/zeros?{size}")).prints(&size.to_string());
    }
    assert!(peak_memory() < before + (8 << 10));
}

fn oversized_headers_and_conflicting_lengths_are_answered_and_not_passed_on() {
    for route in ["plain", "intercepted"] {
        wire(&with_key(""), &format!("malformed {route} example.com")).prints("431\n431\n400\n200\n200\n200");
    }
    // Chunked encoding overrides Content-Length (RFC 9112), so the proxy must not pass that header on.
    mocks::never_saw("header content-length: 5");
    assert_eq!(["request ", "echo b'ok'"].map(|event| mocks::log().matches(event).count()), [6, 6]);
}

fn stalled_clients_are_dropped_while_others_go_on() {
    wire(&ralph("--allow example.com"), "stall example.com").prints(&format!("200 {HELLO}\nall closed"));
}

fn a_flood_of_refusals_prints_a_bounded_number_of_lines() {
    let mut inside = session(ralph("--allow example.com"));
    let before = peak_memory();
    inside.sh("python3 wire.py flood 3000 & sleep 0.2; curl -fsS https://example.com; wait $!").prints(HELLO);
    assert!(peak_memory() < before + (8 << 10));
    assert_eq!(inside.finish().notes(&["more connections were refused"]).notices().len(), 101);
    mocks::never_saw("example.org");
}

fn abandoned_connections_give_up_their_slots_when_the_table_is_full() {
    write("abandon.py", include_str!("fixtures/abandon.py"));
    let launch = ralph("--allow example.com --allow example.com:7001").under(&["prlimit", "--nofile=1024"]);
    launch.sh("python3 abandon.py 100").ok().notes_nothing();
    let run = launch.sh("python3 abandon.py 300; curl -fsS https://example.com").prints(mocks::HELLO);
    run.notes(&["204 connections", "ended those"]);
}

fn a_connection_whose_client_is_gone_is_closed() {
    write("abandon.py", include_str!("fixtures/abandon.py"));
    let mut inside = ralph("--allow example.com:7001").session();
    inside.sh("python3 abandon.py 3").ok();
    let closed = || ralph("log --json").run().stdout.matches(r#""closed""#).count();
    assert_eq!(closed(), 0);
    // One sweep turns the probes on, the first probe is as long after that, and the next sweep sees its answer.
    std::thread::sleep(std::time::Duration::from_secs(12));
    eventually("the connections' ends", || closed() == 3);
}
