//! Leaving a loop alone, and ending it from another terminal.

use super::*;
use crate::looping::{COUNT, with_script};
use crate::support::tmux::Terminal;

pub const TESTS: &[Group] = tests! {
    [Git, Tmux] => {
        a_detached_loop_outlives_its_terminal,
        keep_running_outlives_a_closed_terminal,
    }
    [Git] => {
        detach_reports_bad_input_and_a_missing_agent_itself,
        stop_after_iteration_lets_the_agent_finish,
        stop_all_ends_the_runs_of_every_project,
    }
};

const WAITS: &str = ": >waiting; until [ -e go ]; do sleep 0.05; done";

/// Closes the terminal once the agent runs, and then lets the agent finish.
#[track_caller]
fn assert_outlives(terminal: Terminal) {
    eventually("the agent", || exists("waiting"));
    drop(terminal);
    eventually("the shell's end", || count_processes("bash --norc --noprofile --noediting") == 0);
    write("go", "");
    eventually("the loop's end", || count_launchers() == 0);
    ralph("log --report").run().ok().shows("Done: the agent says so");
}

fn a_detached_loop_outlives_its_terminal() {
    let terminal = Terminal::open();
    terminal.launch(&looped("--detach"), &finishing(WAITS), ">~/id; echo status-$?");
    terminal.wait_for("status-0");
    assert_eq!(json_of("ps --json")["runs"][0]["run"], read("~/id"));
    looped("").refuses(&["a loop is running"]);
    assert_outlives(terminal);
}

fn keep_running_outlives_a_closed_terminal() {
    let terminal = Terminal::open();
    terminal.launch(&looped("--keep-running"), &finishing(WAITS), "&");
    assert_outlives(terminal);
}

fn detach_reports_bad_input_and_a_missing_agent_itself() {
    looped("--detach --plan missing.md").refuses(&["no such file"]);
    looped("--detach").exec(&["no-such-agent"]).exits(127).notes(&["no-such-agent: command not found"]);
    assert_eq!(json_of("ps --json")["runs"], json!([]));
}

fn stop_after_iteration_lets_the_agent_finish() {
    let script = format!("{COUNT}; {WAITS}; : >finished$n");
    let running = looped("").start(&script);
    ralph("stop --after-iteration").run().ok().shows("stops after its current iteration");
    ralph("ps").run().shows("ending after this iteration");
    write("go", "");
    running.finish().exits(130).shows("1 iteration,").notes(&["iteration 1", "not done yet"]);
    assert!(exists("finished1"));
    with_script(looped("--resume"), &finishing("")).ok().shows("2 iterations,");

    let plain = ralph("").session();
    ralph("stop --after-iteration").run().exits(1).shows("it is not a loop");
    plain.finish();
}

fn stop_all_ends_the_runs_of_every_project() {
    write("~/other/PROMPT.md", "Work.");
    let (here, there) = (ralph("").start("sleep 98765"), looped("").in_folder("~/other").start("sleep 98765"));
    assert_eq!(ralph("stop --all").run().ok().stdout.matches("Stopped").count(), 2);
    here.finish();
    there.finish().exits(130);
    assert_eq!(count_processes("sleep 98765"), 0);
}
