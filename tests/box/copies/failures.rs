//! A kill, a full disk or an edit by the user, at a random moment, loses nothing on either side.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;
use crate::support::small_disk::{Room, SmallDisk};

pub const TESTS: &[Group] = tests! {
    [Git] => {
        a_copy_that_is_killed_while_it_is_made_or_dropped_is_whole_or_gone,
        an_apply_that_is_killed_is_finished_by_the_next,
        what_the_user_saves_while_a_copy_is_made_or_applied_stays,
        on_a_full_disk_a_copy_is_not_half_made_and_not_half_applied,
    }
};

const WORK: &str =
    "for f in src/*; do echo agent >>$f; done; git commit -qam one; rm src/x?a; echo new >new; echo more >>README";

/// Starts afresh, with a project of 100 files.
fn new_project() {
    [PROJECT, "~/.local/state"].into_iter().for_each(empty);
    host("mkdir src; cd src; seq 1000 | split -l10");
    commit_project();
}

/// The project's files, the subjects of its commits, and its status.
fn outcome() -> String {
    host("grep -r '' . --exclude-dir=.git | sort; git log --format=%s; git status -s; git fsck --no-dangling").stdout
}

/// Runs `launch` to its end, and returns how long that took.
fn timed(launch: &Launch) -> Duration {
    let start = Instant::now();
    launch.run().ok();
    start.elapsed()
}

/// Kills `launch` at a random moment of the time that it takes.
fn kill_within(launch: &Launch, time: Duration, seed: u64) {
    eprintln!("seed {seed}; to repeat it: {SEEDS}={seed}..{}", seed + 1);
    let delay = time.mul_f64(0.001 + Rng::with_seed(seed).f64()).as_secs_f64();
    launch.clone().under_shell(&format!(r#""$@" & sleep {delay}; kill -9 $! 2>/dev/null; wait"#)).run();
    eventually("the end of its boxes", || count_launchers() == 0);
}

fn a_copy_that_is_killed_while_it_is_made_or_dropped_is_whole_or_gone() {
    new_project();
    let (make, drop, before) = (ralph("--copy true"), copy("drop --force"), project_state());
    let (making, dropping) = (timed(&make), timed(&drop));
    for seed in seeds(0..8) {
        kill_within(&make, making, seed);
        in_copy(STATE).prints(before.trim()).notes(&["no changes"]);
        kill_within(&drop, dropping, seed);
        in_copy(STATE).prints(before.trim());
        drop.run().ok();
    }
    assert_eq!(project_state(), before);
}

fn an_apply_that_is_killed_is_finished_by_the_next() {
    let prepare = || {
        new_project();
        in_copy(WORK);
        host("sed -i s/^11$/user/ src/xab; git commit -qam mine; sed -i s/^21$/user/ src/xac");
    };
    prepare();
    let (time, expected) = (timed(&copy("apply")), outcome());
    for seed in seeds(0..10) {
        prepare();
        kill_within(&copy("apply"), time, seed);
        // A git that is killed leaves its locks, and the next one names them.
        host("find .git -name '*.lock' -delete");
        if copy("list").run().ok().stdout.contains("default") {
            apply();
        }
        assert_eq!(outcome(), expected, "seed {seed}");
    }
}

/// Runs `act` while the user keeps saving `files`, in both of the usual ways. Asserts that no save is lost.
fn while_the_user_saves(files: &[&str], seed: u64, act: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut random, mut saved) = (Rng::with_seed(seed), Vec::new());
            while !is_over.load(Ordering::Relaxed) {
                let (file, line) = (files[random.usize(..files.len())], format!("save-{}\n", saved.len()));
                // An editor saves what it has in memory, so the earlier saves must be there because nothing removed them.
                let text = line.clone() + &std::fs::read_to_string(file).unwrap();
                if random.bool() {
                    write(file, &text);
                } else {
                    write(".git/saving", &text);
                    std::fs::rename(".git/saving", file).unwrap();
                }
                saved.push((file, line));
                thread::sleep(Duration::from_millis(random.u64(..120)));
            }
            saved
                .iter()
                .for_each(|(file, line)| assert!(read(file).contains(line), "seed {seed}: {line} is not in {file}"));
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(act));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

fn what_the_user_saves_while_a_copy_is_made_or_applied_stays() {
    let files = ["src/xab", "src/xbc", "src/xdv"];
    for seed in seeds(0..4) {
        new_project();
        while_the_user_saves(&files, seed, || _ = in_copy("echo other >other"));
        let saves = files.map(read);
        apply();
        assert_eq!(files.map(read), saves);

        host("git add -A; git commit -qm saves");
        in_copy(WORK);
        let mut is_applied = false;
        while_the_user_saves(&files, seed, || is_applied = copy("apply").run().status.success());
        // It is all or nothing.
        assert_eq!(read("src/xad").contains("agent"), is_applied, "seed {seed}");
        if !is_applied {
            apply();
        }
        host("grep -L agent src/*; cat new").prints("new");
    }
}

fn on_a_full_disk_a_copy_is_not_half_made_and_not_half_applied() {
    let disk = SmallDisk::mount_at(PROJECT);
    let on_disk = |script: &str| disk.holds(ralph("")).under_shell(script).run().ok().stdout;
    on_disk("git init -q; seq 20000 >a; echo b >b; git add -A; git commit -qm first; echo filler >.git/info/exclude");
    disk.holds(ralph("--copy")).sh("seq 2 20000 >a; git commit -qam one; seq 9999 >new; rm b").ok();
    let state = "cksum a b new 2>&1; ls -A | grep -v filler; git log --format=%s; git ls-files --stage";
    let before = on_disk(state);
    let needed = (0..).map(|step| step * 6).find(|&blocks| {
        disk.leave(Room::Blocks(blocks));
        let run = disk.holds(copy("apply")).run();
        disk.free();
        assert!(run.status.success() || (run.stderr.contains("space") && on_disk(state) == before), "{blocks} blocks");
        run.status.success()
    });
    assert!(needed > Some(0));
    assert!(on_disk("git log -1 --format=%s; git status -s").contains("one\n D b\n?? new"));

    new_project();
    let state_disk = SmallDisk::mount();
    for blocks in [0, 10, 60, 120] {
        state_disk.leave(Room::Blocks(blocks));
        state_disk.holds(ralph("--copy")).exec(&["echo", "ran"]).exits(125).mentions(&["space"]);
        state_disk.free();
        state_disk.holds(copy("list")).run().prints("This project has no copies");
    }
    state_disk.holds(ralph("--copy")).sh("git status -s").prints("");
}
