//! The box's private pseudo-terminal, tested through tmux.

use crate::support::tmux::Terminal;
use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [Curl, Tmux] => {
        a_refusal_waits_while_the_program_has_the_screen,
    }
    [Tmux] => {
        the_command_has_a_terminal_of_its_own,
        typed_lines_arrive_and_are_echoed_once,
        a_password_prompt_echoes_nothing,
        a_resize_is_signalled,
        ctrl_c_reaches_the_command_once_in_either_mode,
        ctrl_c_reaches_the_commands_children,
        the_terminal_is_raw_only_while_the_program_wants_it,
        ctrl_z_suspends_and_fg_resumes_in_either_mode,
        a_shell_inside_has_job_control,
        in_the_background_it_neither_reads_nor_sets_modes,
        each_stream_is_a_terminal_only_if_it_was_one,
        all_output_is_shown_before_the_end,
        closing_the_terminal_ends_the_box,
    }
};

const WAIT_FOR_STOP: &str = "until test -e stop; do sleep 0.02; done";
const SHOW_STATUS: &str = "; echo status=$?";

/// Opens a terminal and starts `script` in it. Also returns the modes from before.
fn run_in_terminal(script: &str, rest: &str) -> (Terminal, String) {
    let terminal = Terminal::open();
    let modes = terminal.modes();
    terminal.launch(&ralph(""), script, rest);
    (terminal, modes)
}

fn the_command_has_a_terminal_of_its_own() {
    let script = "test -t 0 -a -t 1 -a -t 2 && stty size >/dev/tty && stat -Lc %d:%i /dev/stdin >device";
    let (terminal, _) = run_in_terminal(script, SHOW_STATUS);
    terminal.wait_for("30 100\nstatus=0");
    let outer = host(&format!("stat -c %d:%i {}", terminal.device())).stdout;
    assert_ne!(read("device"), outer.trim());
}

fn typed_lines_arrive_and_are_echoed_once() {
    let (terminal, _) = run_in_terminal("echo ready; tr a-z A-Z", SHOW_STATUS);
    terminal.wait_for("ready");
    terminal.enter("typed words");
    terminal.wait_for("TYPED WORDS");
    terminal.press("C-d");
    terminal.wait_for("status=0");
    assert_eq!(terminal.screen().matches("typed words").count(), 1);
}

fn a_password_prompt_echoes_nothing() {
    let (terminal, _) = run_in_terminal("read -rsp ready word; echo length=${#word}", "");
    terminal.wait_for("ready");
    terminal.enter(CANARY);
    terminal.wait_for(&format!("length={}", CANARY.len()));
    assert!(!terminal.screen().contains(CANARY));
}

fn a_resize_is_signalled() {
    let script = format!("trap 'stty size' WINCH; echo ready; {WAIT_FOR_STOP}");
    let (terminal, _) = run_in_terminal(&script, "");
    terminal.wait_for("ready");
    terminal.resize(120, 40);
    terminal.wait_for("40 120");
}

fn ctrl_c_reaches_the_command_once_in_either_mode() {
    for modes in [":", "stty -icanon"] {
        let (terminal, _) = run_in_terminal(
            &format!(
                "{modes}; trap 'n=$((n + 1))' INT; echo ready
            until test -n \"$n\"; do sleep 0.02; done; sleep 0.2; exit $((40 + n))"
            ),
            SHOW_STATUS,
        );
        terminal.wait_for("ready");
        terminal.press("C-c");
        terminal.wait_for("status=41");
    }
}

fn ctrl_c_reaches_the_commands_children() {
    let (terminal, _) = run_in_terminal("sleep 98765; echo survived", "");
    eventually("the sleeper", || count_processes("sleep 98765") == 1);
    terminal.press("C-c");
    terminal.wait_for_prompt();
    terminal.enter("echo status=$?");
    terminal.wait_for("status=130");
}

fn the_terminal_is_raw_only_while_the_program_wants_it() {
    let script = format!("echo ready; {WAIT_FOR_STOP}; stty raw -echo; head -c1 | od -An -tx1; kill -9 $$");
    let (terminal, before) = run_in_terminal(&script, SHOW_STATUS);
    terminal.wait_for("ready");
    assert_eq!(terminal.modes(), before);
    write("stop", "");
    eventually("raw mode", || terminal.modes() != before);
    terminal.press("C-c");
    terminal.wait_for(" 03");
    terminal.wait_for("status=137");
    assert_eq!(terminal.modes(), before);
}

fn ctrl_z_suspends_and_fg_resumes_in_either_mode() {
    for modes in [":", "stty -echo"] {
        let (terminal, before) =
            run_in_terminal(&format!("{modes}; echo ready; read word; echo got=$word $(stty size)"), "");
        terminal.wait_for("ready");
        eventually("the program's modes", || modes == ":" || terminal.modes() != before);
        let during = terminal.modes();
        terminal.press("C-z");
        terminal.wait_for("Stopped");
        terminal.wait_for_prompt();
        assert_eq!(terminal.modes(), before);
        terminal.resize(110, 35);
        terminal.enter("fg");
        eventually("the resumption", || terminal.screen().ends_with("job.sh") && terminal.modes() == during);
        terminal.enter("more");
        terminal.wait_for("got=more 35 110");
    }
}

fn a_shell_inside_has_job_control() {
    let (terminal, _) = run_in_terminal("PS1='inner$ ' exec bash --norc -i", SHOW_STATUS);
    terminal.wait_for("inner$");
    terminal.enter("sleep 98765");
    eventually("the sleeper", || count_processes("sleep 98765") == 1);
    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("echo boxed=$RALPH_BOX; kill -9 %1; exec sh -c 'exit 5'");
    terminal.wait_for("boxed=1");
    terminal.wait_for("status=5");
}

fn in_the_background_it_neither_reads_nor_sets_modes() {
    let (terminal, before) = run_in_terminal("stty raw; echo ready; head -c1 >stolen", "&");
    terminal.wait_for("ready");
    terminal.enter("echo sum=$((1 + 2)) $(jobs)");
    terminal.wait_for("sum=3 [1]+ Running");
    assert_eq!(terminal.modes(), before);
    assert_eq!(read("stolen"), "");
    terminal.enter("fg");
    eventually("raw mode", || terminal.modes() != before);
    terminal.press("x");
    eventually("the key", || read("stolen") == "x");
}

fn each_stream_is_a_terminal_only_if_it_was_one() {
    let script = "for n in 0 1 2; do test -t $n && echo -n tty, || echo -n pipe,; done; echo";
    let (terminal, _) = run_in_terminal(script, "| cat");
    terminal.wait_for("tty,pipe,tty,");
    terminal.wait_for_prompt();
    terminal.launch(&ralph(""), script, "</dev/null");
    terminal.wait_for("pipe,tty,tty,");
}

fn all_output_is_shown_before_the_end() {
    let (terminal, _) = run_in_terminal("seq 50000", SHOW_STATUS);
    terminal.wait_for("49999\n50000\nstatus=0");
}

fn closing_the_terminal_ends_the_box() {
    let (terminal, _) = run_in_terminal("setsid sleep 98765 & wait", "");
    eventually("the sleeper", || count_processes("sleep 98765") == 1);
    drop(terminal);
    eventually("the box's end", || count_processes("sleep 98765") + count_launchers() == 0);
}

fn a_refusal_waits_while_the_program_has_the_screen() {
    let refusal = "refused example.org:443";
    for (take, give_back) in [("stty raw", ":"), (r"printf '\033[?1049h'", r"printf '\033[?1049l'")] {
        let script =
            format!("{take}; curl -fs https://example.org; sleep 0.2; echo ready; {WAIT_FOR_STOP}; {give_back}");
        let (terminal, _) = run_in_terminal(&script, "");
        terminal.wait_for("ready");
        assert!(!terminal.screen().contains(refusal));
        write("stop", "");
        terminal.wait_for(refusal);
        host("rm stop");
    }
    let (terminal, _) = run_in_terminal(&format!("curl -fs https://example.org; {WAIT_FOR_STOP}"), "");
    terminal.wait_for(refusal);
}
