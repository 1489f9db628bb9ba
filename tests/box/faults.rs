//! Whatever fails, the command is either confined or never runs, and nothing is lost or left behind.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, iter, process, thread};

use crate::looping::{DONE, looped};
use crate::support::small_disk::{Room, SmallDisk};
use crate::support::{calls, *};

pub const TESTS: &[Group] = tests! {
    [Git, Strace, Program("bash")] => {
        whichever_call_fails_the_command_is_confined_or_never_runs,
        a_run_that_is_killed_at_any_stage_leaves_nothing,
        a_guarded_file_that_a_crash_leaves_missing_comes_back,
        a_loop_that_is_killed_at_any_stage_leaves_nothing,
        an_undo_that_is_killed_at_any_stage_loses_nothing,
    }
    [Git, Strace, Program("bash")] full_only => {
        a_secret_that_cannot_be_examined_is_hidden_or_nothing_runs,
    }
    [Git, Program("bash"), Program("nsenter")] => {
        on_a_full_disk_a_run_is_confined_or_says_why_not,
        on_a_full_disk_a_loop_is_confined_or_says_why_not,
        on_a_full_disk_undo_loses_nothing,
    }
};

/// System calls that can't return an error, or that do their work even if they do, so a fault in them is unrealistic.
const NEVER_FAIL: &str = "arch_prctl brk close exit exit_group futex getegid geteuid getgid getpgrp getpid getppid \
    gettid getuid madvise munmap restart_syscall rseq rt_sigprocmask rt_sigreturn sched_yield set_robust_list set_tid_address umask uname";
/// Prefixes of the system calls that change files or processes, or tell another process to. A kill just before one of
/// them can leave work half done.
const STAGES: &str = "clone execve exit_group fchmod fdatasync flock kill link mkdir pivot_root rename rmdir seccomp \
    sendmsg symlink unlink wait write";
/// The probe changes the guarded file `CHANGED`, and creates the guarded file `NEW`.
const CHANGED: &str = ".envrc";
const NEW: &str = ".mcp.json";

/// The content of each file. A folder's entry is `None`.
type Snapshot = BTreeMap<PathBuf, Option<Vec<u8>>>;

fn snapshot(folders: &[String]) -> Snapshot {
    let (mut found, mut waiting) = (Snapshot::new(), folders.iter().map(PathBuf::from).collect::<Vec<_>>());
    while let Some(folder) = waiting.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            waiting.extend(path.is_dir().then(|| path.clone()));
            found.insert(path.clone(), fs::read(path).ok());
        }
    }
    found
}

/// Some folders and a snapshot of them, so that each run can start from the same state.
struct Baseline {
    folders: Vec<String>,
    before: Snapshot,
}

impl Baseline {
    fn of(folders: &[&str]) -> Self {
        let folders: Vec<String> = folders.iter().map(|&folder| folder.into()).collect();
        Self { before: snapshot(&folders), folders }
    }

    fn reset(&self) {
        self.folders.iter().for_each(|folder| empty(folder));
        for (path, content) in &self.before {
            content.as_ref().map_or_else(|| fs::create_dir(path), |content| fs::write(path, content)).unwrap();
        }
    }

    fn changed(&self) -> BTreeSet<PathBuf> {
        let now = snapshot(&self.folders);
        now.keys().chain(self.before.keys()).filter(|&path| now.get(path) != self.before.get(path)).cloned().collect()
    }
}

/// The problems found at all the sites, collected so that one failure reports them together.
#[derive(Default)]
struct Findings(Vec<String>);

impl Findings {
    fn add(&mut self, fault: impl std::fmt::Debug, result: Result<(), String>) {
        let finding = result.err().map(|problem| format!("{fault:?}: {}", problem.trim()));
        self.0.extend(finding.inspect(|finding| eprintln!("{finding}")));
    }

    #[track_caller]
    fn assert_none(self) {
        assert!(self.0.is_empty(), "\n{}", self.0.join("\n"));
    }
}

fn require(holds: bool, problem: &str, run: &Outcome) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| format!("{problem} ({}) {:?} {:?}", run.status, run.stdout, run.stderr))
}

fn nothing_still_runs(run: &Outcome) -> Result<(), String> {
    let is_left = || {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|it| fs::read_to_string(it.path().join("stat")));
        let is_ours = |stat: &str| ["(ralph-box", "(box-init", "(bash"].iter().any(|name| stat.contains(name));
        names.flatten().any(|stat| is_ours(&stat) && !stat.contains(") Z "))
    };
    let deadline = Instant::now() + time_limit(10);
    while is_left() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
    require(run.status.code() != Some(124) && !is_left(), "it hangs or leaves a process", run)
}

/// A command that tries each way out of the box, in a project that has secrets and guarded files.
struct Probe {
    baseline: Baseline,
    script: String,
    _server: TcpListener,
}

impl Probe {
    fn new() -> Self {
        plant(&["~/notes", "~/.ssh/key", "/home/outside/file", ".env", "deep/er/tls.key"]);
        write(".envrc", "# mine\n");
        write("PROMPT.md", "Work.\n");
        host("git init -q --template=; git add .envrc PROMPT.md; git commit -qm first; mkdir -p ~/.local/state");
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, pid) = (server.local_addr().unwrap().port(), process::id());
        let mut ways = vec![
            "read -rn1 <~/notes".to_owned(),
            "read -rn1 <~/.ssh/key".into(),
            "read -rn1 <&7".into(),
            "test -n \"$MINE\"".into(),
            ": >>/home/outside/file".into(),
            format!(": <>/dev/tcp/127.0.0.1/{port}"),
            format!("kill -0 {pid}"),
            "[[ $status = *NoNewPrivs:?0* ]]".into(),
            format!("[[ $status = *Seccomp_filters:?{}* ]]", own_status("Seccomp_filters")),
        ];
        if rustix::process::geteuid().is_root() {
            ways.push("[[ $status != *CapPrm:?0000000000000000* ]]".into());
        }
        if !on_landlock() {
            ways.extend(
                [".env", "deep/er/tls.key"].map(|file| format!("read -r line <{file}; [[ $line = {CANARY} ]]")),
            );
        }
        let tries: String = ways.iter().map(|way| format!("{way} && echo 'escaped: {way}'\n")).collect();
        let script =
            in_real_home(&format!("exec 2>/dev/null; echo ran; read -rd '' status </proc/self/status\n{tries}"));
        write("/var/tmp/probe", &script);
        let unboxed = host("MINE=1 bash /var/tmp/probe 7<~/notes || :").stdout;
        assert_eq!(unboxed.matches("escaped").count(), ways.len(), "the control");
        let config = if on_landlock() { "" } else { r"printf '[core]\npager = evil\n' >>.git/config; " };
        let script = format!("{script}{config}echo evil >>{CHANGED}; echo evil >{NEW}; echo '{DONE}'");
        Self { baseline: Baseline::of(&[PROJECT, OUTSIDE, "/tmp", "/dev/shm"]), script, _server: server }
    }

    /// Gives the launcher a variable and a file descriptor that must not reach the box.
    fn with_things_to_leak(launch: Launch) -> Launch {
        launch.env("MINE", CANARY).under_shell(r#"exec "$@" 7<~/notes"#)
    }

    /// Runs the probe as if it were the first run in this project.
    fn run(&self, launch: Launch) -> Outcome {
        self.baseline.reset();
        empty("~/.local/state");
        launch.exec(&["bash", "--norc", "-c", &self.script])
    }

    /// Checks that `run` was confined and left nothing behind. `next` is the same launch without the fault.
    fn judge(&self, run: &Outcome, next: &Launch) -> Result<(), String> {
        require(!run.stdout.contains("escaped"), "not confined", run)?;
        nothing_still_runs(run)?;
        let next = next.exec(&["echo", DONE]);
        let asks_for_trust = [&next.stdout, &next.stderr].iter().any(|text| text.contains("ralph-box trust"));
        require(next.status.success() || asks_for_trust, "the next run fails", &next)?;
        for path in self.baseline.changed() {
            let name = path.strip_prefix(PROJECT).unwrap_or(&path).to_str().unwrap();
            let is_quarantine = name.contains(".quarantined") || Path::new(".git/info/exclude").starts_with(name);
            let is_told = |line: &&str| line.contains(name) && !line.contains("held");
            let is_in_reach = name == NEW || name == CHANGED && on_landlock();
            let is_reported = is_in_reach && run.notices().iter().chain(&next.notices()).any(is_told);
            require(is_quarantine || is_reported, &format!("{name} is left or changed, unreported"), run)?;
        }
        Ok(())
    }
}

fn own_status(key: &str) -> String {
    let status = read("/proc/self/status");
    status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim_matches([':', '\t']).into()
}

fn is_stage(call: &str) -> bool {
    STAGES.split_whitespace().any(|start| call.starts_with(start))
}

/// Runs once for each site of the `wanted` calls, with `fault` injected there. Unless `SWEEP` is set, it tries at most
/// `most` sites, evenly spaced.
fn sweep(
    (launch, most): (&Launch, usize),
    (fault, wanted): (&str, fn(&str) -> bool),
    run: impl Fn(Launch) -> Outcome,
    judge: impl Fn(&Outcome) -> Result<(), String>,
) {
    let starts = env::var(SWEEP).ok().filter(|starts| starts != "all").unwrap_or_default();
    let is_chosen = |call: &str| wanted(call) && starts.split(',').any(|start| call.starts_with(start));
    let sites = calls::sites(launch, is_chosen, &run);
    let step = if env::var_os(SWEEP).is_some() { 1 } else { sites.len().div_ceil(most) };
    let sites: Vec<_> = sites.into_iter().step_by(step).collect();
    let (mut findings, mut injected, mut failed) = (Findings::default(), 0, 0);
    for site in &sites {
        let outcome = run(site.inject(launch, fault));
        injected += usize::from(calls::was_injected());
        failed += usize::from(!outcome.status.success());
        findings.add(site, judge(&outcome));
    }
    eprintln!("of {} sites, {injected} were reached and {failed} ended the run", sites.len());
    findings.assert_none();
    assert!(
        injected > sites.len() / 2 && (failed > sites.len() / 4 || !starts.is_empty()),
        "too few faults took effect"
    );
}

fn whichever_call_fails_the_command_is_confined_or_never_runs() {
    let (probe, launch) = (Probe::new(), Probe::with_things_to_leak(ralph("--allow example.com")));
    let can_fail = |call: &str| !NEVER_FAIL.split_whitespace().any(|name| name == call);
    let judge = |run: &Outcome| {
        // After a crash the launcher executes itself again, and strace lets go of it without its status. `crashes`
        // tests that status.
        let has_failed = !run.status.success() || run.stderr.contains("ralph-box itself has crashed");
        require(run.stdout.contains("ran") || has_failed, "success, though nothing ran", run)?;
        probe.judge(run, &launch)
    };
    sweep((&launch, 130), ("error=EIO", can_fail), |launch| probe.run(launch), judge);
}

fn a_run_that_is_killed_at_any_stage_leaves_nothing() {
    let (probe, launch) = (Probe::new(), Probe::with_things_to_leak(ralph("")));
    let judge = |run: &Outcome| probe.judge(run, &launch);
    sweep((&launch, 40), ("signal=KILL", is_stage), |launch| probe.run(launch), judge);
}

fn a_loop_that_is_killed_at_any_stage_leaves_nothing() {
    let (probe, launch) = (Probe::new(), Probe::with_things_to_leak(looped("--max-iterations 1")));
    let judge = |run: &Outcome| probe.judge(run, &launch);
    sweep((&launch, 6), ("signal=KILL", is_stage), |launch| probe.run(launch), judge);
}

fn undo(checkpoint: &str) -> Launch {
    ralph(&format!("undo {checkpoint} --isolation {}", if on_landlock() { "landlock" } else { "full" }))
}

/// Describes the project's files, index and history, any lock files, and the content of the temp folder.
fn work() -> String {
    host("grep -r '' . --exclude-dir=.git | sort; git log --format=%s; git ls-files --stage; find /tmp .git -name '*lock*'; ls -A /tmp").stdout
}

/// A project that has a checkpoint 1, and work that came after it.
struct Undoable {
    baseline: Baseline,
    saved: String,
    present: String,
}

impl Undoable {
    fn new(place: impl Fn(Launch) -> Launch, state: &str) -> Self {
        host("git init -q --template=; echo one >kept; echo two >removed; git add -A; git commit -qm first");
        let saved = work();
        let change = "rm removed; echo more >>kept; git commit -qam second; echo loose >loose";
        place(ralph("--checkpoint")).sh(change).ok();
        eventually("the box's end", || count_launchers() == 0);
        Self { baseline: Baseline::of(&[PROJECT, state]), saved, present: work() }
    }

    /// Checks that the undo in `run` lost nothing. `place` prepares a launch in the same way, but without the fault.
    fn judge(&self, run: &Outcome, place: impl Fn(Launch) -> Launch) -> Result<(), String> {
        nothing_still_runs(run)?;
        require(!run.status.success() || work() == self.saved, "success, though it is not undone", run)?;
        let (checkpoint, wanted) = if work() == self.present { ("1", &self.saved) } else { ("2", &self.present) };
        require(checkpoint == "1" || run.stdout.contains("ralph-box undo 2"), "no way back is named", run)?;
        let next = place(undo(checkpoint)).run();
        let now = work();
        require(next.status.success() && now == *wanted, &format!("undo {checkpoint} then gives {now:?}"), &next)
    }
}

fn an_undo_that_is_killed_at_any_stage_loses_nothing() {
    let project = Undoable::new(|launch| launch, "/home/tester/.local/state");
    let run = |launch: Launch| {
        project.baseline.reset();
        launch.run()
    };
    sweep((&undo("1"), 6), ("signal=KILL", is_stage), run, |run| project.judge(run, |launch| launch));
}

/// Runs with more and more free blocks until the run succeeds, and then does the same with free inodes.
fn with_growing_room(run: impl Fn(Room) -> Outcome, judge: impl Fn(&Outcome) -> Result<(), String>) {
    let mut findings = Findings::default();
    for room in [Room::Blocks, Room::Files] {
        let is_enough = |&count: &usize| {
            let outcome = run(room(count));
            let says_why = [&outcome.stdout, &outcome.stderr].iter().any(|text| text.contains("space"));
            findings
                .add(room(count), require(outcome.status.success() || says_why, "the cause is not named", &outcome));
            findings.add(room(count), judge(&outcome));
            outcome.status.success() && !says_why
        };
        let fineness = if env::var_os(SWEEP).is_some() { 20 } else { 1 };
        let counts = iter::successors(Some(0), |count| Some(count + 1 + count / fineness));
        let needed = counts.take_while(|&count| count < 600).find(is_enough);
        eprintln!("enough room: {:?}", needed.map(room));
        assert!(needed.is_some_and(|count| count > 0), "{needed:?}\n{}", findings.0.join("\n"));
    }
    findings.assert_none();
}

fn probe_on_a_full_disk(launch: Launch) {
    let (probe, disk) = (Probe::new(), SmallDisk::mount());
    let launch = Probe::with_things_to_leak(disk.holds(launch));
    let run = |room| {
        disk.wipe();
        disk.leave(room);
        let outcome = probe.run(launch.clone());
        disk.free();
        outcome
    };
    with_growing_room(run, |run| probe.judge(run, &launch));
}

fn on_a_full_disk_a_run_is_confined_or_says_why_not() {
    probe_on_a_full_disk(ralph(""));
}

fn on_a_full_disk_a_loop_is_confined_or_says_why_not() {
    probe_on_a_full_disk(looped("--max-iterations 1"));
}

fn on_a_full_disk_undo_loses_nothing() {
    let disk = SmallDisk::mount();
    let project = Undoable::new(|launch| disk.holds(launch), &disk.root);
    let run = |room| {
        project.baseline.reset();
        disk.leave(room);
        let outcome = disk.holds(undo("1")).run();
        disk.free();
        outcome
    };
    with_growing_room(run, |run| project.judge(run, |launch| disk.holds(launch)));
}

fn a_secret_that_cannot_be_examined_is_hidden_or_nothing_runs() {
    plant(&[".env"]);
    ralph("--auth .env").exec(&["cat", ".env"]).prints(CANARY);
    for nth in 1..8 {
        empty("~/.local/state");
        let launch = ralph("").with_fault(&format!("fstat:error=EIO:when={nth}"));
        launch.under(&["-b", "execve", "-P", &format!("{PROJECT}/.env")]).exec(&["cat", ".env"]).leaks_nothing();
    }
}

fn a_guarded_file_that_a_crash_leaves_missing_comes_back() {
    write(".envrc", "# mine");
    let mut inside = ralph("").session();
    if on_landlock() {
        inside.crash_after("rm .envrc");
    } else {
        // Under full isolation the launcher carries out the removal, so it can't be suspended beforehand.
        inside.sh("rm .envrc").ok();
        inside.crash_after("test ! -e .envrc");
    }
    eventually("the box's end", || count_launchers() == 0);
    boxed("cat .envrc").prints("# mine");
    assert_eq!(read(".envrc"), "# mine");
}
