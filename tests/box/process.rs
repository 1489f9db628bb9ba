//! ralph-box behaves like `env COMMAND`, and no process of the box outlives it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        arguments_arrive_unchanged,
        the_exit_status_is_the_commands_own,
        a_command_ended_by_a_signal_ends_the_launcher_by_that_signal,
        a_missing_command_is_127_and_one_that_cannot_run_is_126,
        pipes_carry_bytes_unchanged_and_streams_stay_apart,
        a_closed_pipe_ends_the_command,
        redirected_files_outside_the_grants_work_by_their_dev_names,
        a_file_given_as_input_cannot_be_reopened_for_writing,
        closed_standard_streams_do_no_harm,
        only_the_standard_descriptors_go_in,
        the_umask_and_signal_settings_are_the_callers,
        signals_are_forwarded_once,
        a_signal_ends_a_launch_that_waits_for_the_state,
        orphans_inside_are_reaped,
        no_process_is_left_when_the_command_ends,
        no_process_is_left_when_the_launcher_is_signalled,
        no_process_is_left_when_the_launcher_is_killed_during_set_up,
        no_process_is_left_when_init_is_killed,
        the_box_ends_with_the_launchers_parent,
        the_box_outlives_the_parent_under_nohup_or_keep_running,
        the_box_outlives_the_thread_that_started_the_launcher,
    }
};

const SLEEPER: &str = "sleep 98765";

/// Starts a sleeper that has a session of its own, has no parent, and ignores SIGTERM and SIGHUP.
const DAEMONISE: &str = "(trap '' TERM HUP; setsid sleep 98765 >/dev/null 2>&1 &)";

fn start_with_sleeper(launch: &Launch) -> Running {
    let running = launch.start(&format!("{DAEMONISE}; until test -e stop; do sleep 0.02; done; echo finished"));
    eventually("the sleeper", || count_processes(SLEEPER) == 1);
    running
}

/// Starts a box from a shell, and kills that shell.
fn orphan(launch: Launch) -> Running {
    let parent = start_with_sleeper(&launch);
    parent.signal(Signal::KILL);
    parent
}

fn arguments_arrive_unchanged() {
    let awkward: [&[u8]; 7] = [b"two words", b"", b"'\"", b"!$HOME*", b"a\nb", b"\xff\xfe", b"--allow"];
    let shell = ["sh", "-c", r#"printf '%s\0' "$@" >arguments"#, "sh"].map(OsStr::new);
    ralph("").exec(&[&shell[..], &awkward.map(OsStr::from_bytes)].concat()).ok();
    let expected = awkward.map(|argument| [argument, b"\0"].concat()).concat();
    assert_eq!(std::fs::read("arguments").unwrap(), expected);
}

fn the_exit_status_is_the_commands_own() {
    for code in [0, 1, 42, 125, 143, 255] {
        boxed(&format!("exit {code}")).exits(code).notes_nothing();
    }
}

fn a_command_ended_by_a_signal_ends_the_launcher_by_that_signal() {
    for signal in [Signal::TERM, Signal::INT, Signal::KILL, Signal::SEGV, Signal::PIPE] {
        let run = boxed(&format!("ulimit -c 0; kill -{} $$", signal.as_raw()));
        assert_eq!(run.status.signal(), Some(signal.as_raw()));
    }
}

fn a_missing_command_is_127_and_one_that_cannot_run_is_126() {
    write("plain", "text");
    for (command, code) in [("no-such-program", 127), ("./missing", 127), ("./plain", 126), ("/usr", 126)] {
        ralph("").exec(&[command]).exits(code).notes(&[command]);
    }
}

fn pipes_carry_bytes_unchanged_and_streams_stay_apart() {
    host("head -c 3000000 /dev/urandom >~/sent");
    let run = ralph("").under_shell(r#"cat ~/sent | "$@" | cmp - ~/sent"#).exec(&["sh", "-c", "cat; echo aside >&2"]);
    assert_eq!(run.prints("").stderr, "aside\n");
}

fn a_closed_pipe_ends_the_command() {
    let run = ralph("").under_shell(r#"("$@"; echo $? >&2) | head -1"#).exec(&["yes"]);
    assert_eq!(run.prints("y").stderr, "141\n");
}

fn redirected_files_outside_the_grants_work_by_their_dev_names() {
    write("~/in", "text\n");
    ralph("")
        .under_shell(r#""$@" <~/in >~/out 2>~/err"#)
        .exec(&["sh", "-ec", "cat /dev/stdin >/dev/stdout; echo aside >/dev/stderr"])
        .ok();
    assert_eq!([read("~/out"), read("~/err")], ["text", "aside"]);
}

fn a_file_given_as_input_cannot_be_reopened_for_writing() {
    write("~/in", "text");
    ralph("").under_shell(r#""$@" <~/in"#).sh("cat; echo x >/proc/self/fd/0").fails().shows("text");
    assert_eq!(read("~/in"), "text");
}

fn closed_standard_streams_do_no_harm() {
    ralph("").under_shell(r#""$@" <&- >&- 2>&-"#).exec(&["touch", "ran"]).ok();
    assert!(exists("ran"));
}

fn only_the_standard_descriptors_go_in() {
    plant(&["~/notes"]);
    ralph("").under_shell(r#""$@" 7<~/notes 8<~"#).sh("ls /proc/$$/fd; :").prints("0\n1\n2");
}

fn the_umask_and_signal_settings_are_the_callers() {
    let report = ["grep", "-E", "^(Umask|SigBlk|SigIgn)", "/proc/self/status"];
    let caller = "umask 027; trap '' USR1; exec";
    let outside = host(&format!("{caller} '{}'", report.join("' '"))).stdout;
    ralph("").under_shell(&format!(r#"{caller} "$@""#)).exec(&report).prints(outside.trim());
}

fn a_signal_ends_a_launch_that_waits_for_the_state() {
    boxed("true").ok();
    let lock = std::fs::File::open(stored_home().strip_suffix("/home").unwrap()).unwrap();
    lock.lock().unwrap();
    ralph("").under(&["timeout", "1"]).exec(&["touch", "ran"]).exits(124);
    drop(lock);
    eventually("the box's end", || count_launchers() == 0);
    assert!(!exists("ran"));
    ralph("").exec(&["touch", "ran"]).ok();
}

fn signals_are_forwarded_once() {
    for (name, signal) in [
        ("TERM", Signal::TERM),
        ("INT", Signal::INT),
        ("HUP", Signal::HUP),
        ("QUIT", Signal::QUIT),
        ("USR1", Signal::USR1),
        ("USR2", Signal::USR2),
    ] {
        let running = ralph("").start(&format!(
            "trap 'echo caught; left=3' {name}; left=-1; echo trapped
            until test $left = 0; do left=$((left - 1)); sleep 0.02 || :; done; exit 9"
        ));
        running.wait_for_stdout("trapped");
        running.signal(signal);
        assert_eq!(running.finish().exits(9).stdout.matches("caught").count(), 1);
    }
}

fn orphans_inside_are_reaped() {
    boxed("pid=$(sh -c 'true & echo $!'); while test -e /proc/$pid; do sleep 0.01; done").ok();
}

fn no_process_is_left_when_the_command_ends() {
    let running = start_with_sleeper(&ralph(""));
    write("stop", "");
    running.finish().ok();
    assert_eq!(count_processes(SLEEPER), 0);
    eventually("the launcher's own helpers to end", || count_launchers() == 0);
}

fn no_process_is_left_when_the_launcher_is_signalled() {
    for signal in [Signal::TERM, Signal::HUP, Signal::KILL] {
        let running = start_with_sleeper(&ralph(""));
        running.signal(signal);
        assert_eq!(running.finish().status.signal(), Some(signal.as_raw()));
        eventually("the box's end", || count_processes(SLEEPER) + count_launchers() == 0);
    }
}

fn no_process_is_left_when_the_launcher_is_killed_during_set_up() {
    for delay in 1..30 {
        let seconds = format!("0.{delay:03}");
        ralph("").under(&["timeout", "--foreground", "-sKILL", &seconds]).exec(&["sleep", "98765"]);
    }
    eventually("the boxes' end", || count_processes(SLEEPER) + count_launchers() == 0);
    boxed("true").ok();
}

fn no_process_is_left_when_init_is_killed() {
    let running = start_with_sleeper(&ralph(""));
    running.kill_init();
    running.finish().exits(125).notes(&["ended unexpectedly"]);
    assert_eq!(count_processes(SLEEPER), 0);
}

fn the_box_ends_with_the_launchers_parent() {
    // The orphaned launcher then becomes a child of this process, which can read its exit status.
    set_child_subreaper(Some(getpid())).unwrap();
    let launch = ralph("").under_shell(r#""$@"; :"#).under_shell(r#"echo $$ >~/pid; exec "$@""#);
    let run = orphan(launch).finish().notes(&["parent"]).lacks("finished");
    assert_eq!(run.stderr.lines().count(), 1);
    let launcher = Pid::from_raw(read("~/pid").parse().unwrap());
    let (_, status) = waitpid(launcher, WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.terminating_signal(), Some(Signal::HUP.as_raw()));
    assert_eq!(count_processes(SLEEPER), 0);
}

fn the_box_outlives_the_parent_under_nohup_or_keep_running() {
    for (flags, script) in [("", r#"nohup "$@"; :"#), ("--keep-running", r#""$@"; :"#)] {
        let running = orphan(ralph(flags).under_shell(script));
        // There is no event to wait for: the promise is that nothing happens.
        std::thread::sleep(std::time::Duration::from_millis(300));
        write("stop", "");
        running.finish().shows("finished").notes_nothing();
        host("rm stop");
    }
}

fn the_box_outlives_the_thread_that_started_the_launcher() {
    let mut inside = std::thread::spawn(|| ralph("").session()).join().unwrap();
    inside.sh("sleep 0.2").ok();
    inside.finish().notes_nothing();
}
