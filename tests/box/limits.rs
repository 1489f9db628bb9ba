//! Resource limits on a machine that offers no cgroup. scripts/kernels/cgroups tests them with cgroups.

use std::time::{Duration, Instant};

use crate::support::*;

pub const TESTS: &[Group] = tests! {
    [] => {
        a_timeout_ends_the_box_with_124,
        a_command_that_ignores_the_request_to_end_is_killed,
        too_many_processes_are_refused_or_end_the_box,
        the_box_keeps_to_its_processors,
        a_zero_or_unreadable_limit_is_refused,
    }
    [Python] => {
        out_of_memory_ends_the_box_with_137,
        memory_that_is_shared_or_only_reserved_counts_once_or_not_at_all,
    }
};

fn a_timeout_ends_the_box_with_124() {
    let run = ralph("-q --timeout 1s").sh("trap 'echo asked; exit' TERM; setsid sleep 98765 & wait");
    run.exits(124).shows("asked").notes(&["time was up (1s)", "--timeout"]);
    assert_eq!(count_processes("sleep 98765"), 0);
    ralph("--timeout 1h").sh("sleep 0.1; exit 3").exits(3).notes_nothing();
}

fn a_command_that_ignores_the_request_to_end_is_killed() {
    let start = Instant::now();
    ralph("--timeout 1s").sh("trap '' TERM; sleep 600").exits(124);
    assert!(start.elapsed() > Duration::from_secs(5));
}

fn too_many_processes_are_refused_or_end_the_box() {
    let spawn = |count| format!("for i in $(seq {count}); do sleep 2 & done; wait; echo done");
    let run = ralph("--pids 20").sh(&spawn(40)).lacks("done");
    if on_landlock() || host("id -u").stdout.trim() == "0" {
        run.exits(137).notes(&["pids 20 (watched"]).notes(&["too many processes (20)", "--pids"]);
    } else {
        run.fails().notes(&["pids 20 (RLIMIT_NPROC)"]);
    }
    ralph("--pids 20").sh(&spawn(15)).prints("done");
}

fn the_box_keeps_to_its_processors() {
    ralph("--cpus 1").sh("taskset ffff nproc 2>/dev/null || nproc").prints("1").notes(&["cpus 1 (affinity)"]);
    ralph("--cpus 0.5").sh("nproc").prints("1").notes(&["cpus 0.5 (affinity, so rounded up)"]);
    ralph("--cpus 4096").sh("nproc").prints(host("nproc").stdout.trim());
}

fn a_zero_or_unreadable_limit_is_refused() {
    for flags in [
        "--memory 0",
        "--memory 8",
        "--memory lots",
        "--cpus 0",
        "--cpus nan",
        "--pids 0",
        "--timeout 0s",
        "--timeout 5",
    ] {
        ralph(flags).refuses(&[flags.split(' ').next().unwrap()]);
    }
}

fn out_of_memory_ends_the_box_with_137() {
    let take = "import sys, time\nheld = b'x' * (int(sys.argv[1]) << 20)\ntime.sleep(int(sys.argv[2]))\nprint('done')";
    let run = ralph("-q --memory 100m").python(take, "200 60").exits(137).lacks("done");
    run.notes(&["memory 100m (watched"]).notes(&["out of memory (100m)", "--memory"]);
    ralph("--memory 100m").python(take, "50 1").prints("done");
    if !on_landlock() {
        ralph("--memory 100m").sh("head -c 200M /dev/zero >/tmp/file; sleep 60").exits(137);
    }
}

fn memory_that_is_shared_or_only_reserved_counts_once_or_not_at_all() {
    let program = "import mmap, os, time
reserved = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
held = b'x' * (40 << 20)
parent = all([os.fork() for _ in range(3)])
time.sleep(1)
print('done' if parent else '', end='')";
    ralph("--memory 150m").python(program, "").prints("done");
}
