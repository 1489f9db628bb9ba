//! If the proxy or the launcher crashes, the box ends and the last sweep still runs. `scripts/test-release` also runs
//! these tests on the release build, in which every panic aborts.

use crate::proxy_process::proxy_pid;
use crate::support::mocks::HELLO;
use crate::support::tmux::Terminal;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Git, Curl, Hosts] => {
        a_crash_of_the_proxy_ends_the_box_and_the_last_sweep_runs,
    }
    [Curl, Hosts, Strace] => {
        a_proxy_that_cannot_start_ends_the_box_and_passes_nothing,
    }
    [Git] => {
        a_crash_of_a_scan_ends_the_box_and_the_last_sweep_runs,
        after_a_crash_the_host_has_its_own_guarded_files,
        a_crash_displaces_nothing_that_was_there_and_waits_for_no_other_child,
    }
    [Tmux] => {
        after_a_crash_the_terminal_is_not_left_raw,
    }
};

fn a_crash_of_the_proxy_ends_the_box_and_the_last_sweep_runs() {
    commit_project();
    let mut inside = ralph("--allow example.com").session();
    inside.sh("curl -fsS https://example.com; sleep 1000 >/dev/null 2>&1 &").prints(HELLO);
    // A stopped launcher can deal with the file only after the crash.
    inside.running.signal(Signal::STOP);
    inside.sh("echo boxed >.envrc").ok();
    host(&format!("kill -ABRT {}", proxy_pid()));
    inside.running.signal(Signal::CONT);
    inside.running.wait_for_notice(&["ended the box", "proxy failed"]);
    inside.running.finish().exits(125).holds(".envrc");
    assert_eq!((count_processes("sleep 1000"), exists(".envrc")), (0, false));
    boxed("true").ok();
}

fn a_proxy_that_cannot_start_ends_the_box_and_passes_nothing() {
    let (launch, fetch) = (ralph("--allow example.com"), "curl -fsS https://example.com");
    // Only the proxy uses epoll, so this fault hits no other process.
    launch.clone().with_fault("epoll_create1:error=EMFILE").sh(fetch).exits(125).notes(&["proxy failed", "open files"]);
    mocks::saw_nothing();
    launch.sh(fetch).prints(HELLO);
}

/// The scan reaches `.envrc` first, and crashes because it has too little memory to read it.
fn a_crash_of_a_scan_ends_the_box_and_the_last_sweep_runs() {
    commit_project();
    let mut inside = ralph("").session();
    host(&format!("prlimit --pid {} --data=100000000", inside.running.pid()));
    inside.running.signal(Signal::STOP);
    inside.sh("truncate -s 200M .envrc; echo boxed >.mcp.json; sleep 1000 >/dev/null 2>&1 &").ok();
    inside.running.signal(Signal::CONT);
    inside.running.wait_for_stderr("memory allocation");
    inside.running.wait_for_notice(&["set aside", ".mcp.json"]);
    inside.running.finish().exits(125).mentions(&["ended the box", "crashed"]);
    assert_eq!((count_processes("sleep 1000"), exists(".envrc"), exists(".mcp.json")), (0, false, false));
    assert_eq!(read(".mcp.json.quarantined"), "boxed");
    boxed("true").ok().notes_nothing();
}

fn after_a_crash_the_host_has_its_own_guarded_files() {
    let paths = [".mcp.json", ".vscode/tasks.json"];
    paths.iter().for_each(|path| write(path, "mine\n"));
    commit_project();
    let mut inside = ralph("").session();
    inside.sh("rm .mcp.json").ok();
    inside.running.signal(Signal::STOP);
    inside.sh("echo boxed | tee .vscode/tasks.json >.git/hooks/pre-commit").ok();
    inside.running.signal(Signal::ABORT);
    inside.running.signal(Signal::CONT);
    inside.running.wait_for_notice(&["crashed"]);
    inside.running.finish().exits(125);
    assert_eq!((paths.map(read), exists(".git/hooks/pre-commit")), (["mine", "mine"].map(String::from), false));
    boxed("true").ok();
}

fn after_a_crash_the_terminal_is_not_left_raw() {
    let terminal = Terminal::open();
    let is_raw = || host(&format!("stty -a -F {}", terminal.device())).stdout.contains("-opost");
    terminal.launch(&ralph(""), "stty raw -echo; sleep 1000", "; touch ~/ended; sleep 1000");
    eventually("raw mode", is_raw);
    host("pkill -ABRT -o -x ralph-box");
    eventually("the launcher's end", || exists("~/ended"));
    assert!(!is_raw());
}

fn a_crash_displaces_nothing_that_was_there_and_waits_for_no_other_child() {
    write(".envrc", "mine\n");
    commit_project();
    let inside = ralph("--guards git").under_shell(r#"sleep 1000 >/dev/null 2>&1 & exec "$@""#).session();
    inside.running.signal(Signal::ABORT);
    inside.running.wait_for_notice(&["crashed"]);
    inside.running.finish().exits(125).lacks("set aside");
    assert_eq!(read(".envrc"), "mine");
    boxed("true").ok();
}
