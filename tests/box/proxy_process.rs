//! The proxy runs in a confined process of its own.

use std::fs;

use crate::support::mocks::HELLO;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Hosts] => {
        the_proxy_starts_at_the_first_connection_and_ends_with_the_launcher,
    }
    [Curl, Hosts, Python] => {
        the_proxy_cannot_read_the_home_or_the_project_write_a_file_or_run_a_program,
    }
};

const FETCH: &str = "curl -fsS https://example.com";
const PROXY: &str = "ralph-box --proxy-process";

pub fn proxy_pid() -> u32 {
    host("pgrep -x ralph-box-proxy").stdout.trim().parse().unwrap()
}

fn the_proxy_starts_at_the_first_connection_and_ends_with_the_launcher() {
    let mut inside = ralph("--allow example.com").under_shell(r#"exec "$@" 7>>~/notes"#).session();
    assert_eq!(count_processes(PROXY), 0);
    inside.sh(FETCH).prints(HELLO);
    assert_eq!(count_processes(PROXY), 1);
    let status = fs::read_to_string(format!("/proc/{}/status", proxy_pid())).unwrap();
    for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000", "Threads:\t1"] {
        assert!(status.contains(line), "{line} in {status}");
    }
    // Only root may list them.
    for descriptor in fs::read_dir(format!("/proc/{}/fd", proxy_pid())).into_iter().flatten() {
        let file = fs::read_link(descriptor.unwrap().path()).unwrap_or_default();
        assert!(!file.is_absolute() || file.ends_with("null"), "the proxy holds {}", file.display());
    }
    inside.running.signal(Signal::KILL);
    inside.running.finish();
    eventually("the proxy's end", || count_processes(PROXY) == 0);
}

/// Uses ptrace to make the running proxy try each system call. An unconfined `sleep` is the control.
fn the_proxy_cannot_read_the_home_or_the_project_write_a_file_or_run_a_program() {
    plant(&["~/notes", "readme"]);
    write("~/make_calls.py", include_str!("fixtures/make_calls.py"));
    let make_calls =
        |pid: &str| host(&format!("python3 ~/make_calls.py {pid} {HOME}/notes {PROJECT}/readme {PROJECT}/new"));
    let mut inside = ralph("--allow example.com").session();
    inside.sh(FETCH).prints(HELLO);
    // The proxy holds the secrets, so it lets only root trace it at all.
    let refusal = if rustix::process::geteuid().is_root() { "EPERM EPERM EPERM EPERM" } else { "cannot attach" };
    make_calls(&proxy_pid().to_string()).prints(refusal);
    assert!(!exists("new"));
    inside.sh(FETCH).prints(HELLO);
    make_calls("child").prints("done done done done");
    assert!(exists("new"));
}
