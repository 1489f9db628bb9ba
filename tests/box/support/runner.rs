//! Turns the lists of tests into libtest-mimic trials. Each trial runs this binary again, in new namespaces.
//!
//! ```text
//! runner          outside: picks tests, collects their output
//!  `- --init      pid 1 of new namespaces: builds the world, reaps, times out
//!      `- --body  the test, in its role
//! ```

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Failed, Trial};

use super::needs::{self, Need, SYSTEM_PATH};
use super::{SEEDS, SLOWDOWN, SWEEP, backend, world};

/// The tests of one module that have the same needs. The `tests!` macro makes these.
pub struct Group {
    pub module: &'static str,
    pub needs: &'static [Need],
    pub is_full_only: bool,
    pub tests: &'static [(&'static str, fn())],
}

/// Some backends, and the topics that are written for them.
pub type Topics = (&'static [&'static str], &'static [&'static [Group]]);

/// How often each test runs. matrix.rs fills this in and gives the reasons.
pub struct Matrix {
    /// These run on each of their backends, in both roles.
    pub confinement: &'static [Topics],
    /// These run on the first of their backends, as the ordinary user.
    pub features: &'static [Topics],
    /// Tests in `features`, as `TOPIC::NAME`, that run as those in `confinement` do.
    pub also_confinement: &'static [&'static str],
    /// Tests in `features`, as `TOPIC::NAME`, that run on both backends, as the ordinary user.
    pub also_under_landlock: &'static [&'static str],
}

struct Test {
    name: String,
    needs: &'static [Need],
    backends: &'static [&'static str],
    roles: &'static [&'static str],
    body: fn(),
}

const ROLES: &[&str] = &["root", "user"];

impl Matrix {
    fn tests(&self) -> Vec<Test> {
        let mut features = in_every_combination(self.features);
        // A renamed test must not lose its extra runs unnoticed.
        for name in self.also_confinement.iter().chain(self.also_under_landlock) {
            assert!(features.iter().any(|test| test.name == *name), "matrix.rs: no test in FEATURES is called {name}");
        }
        for test in features.iter_mut().filter(|test| !self.also_confinement.contains(&&*test.name)) {
            test.roles = &["user"];
            if !self.also_under_landlock.contains(&&*test.name) {
                test.backends = &test.backends[..1];
            }
        }
        in_every_combination(self.confinement).into_iter().chain(features).collect()
    }
}

fn in_every_combination(parts: &[Topics]) -> Vec<Test> {
    let mut tests = Vec::new();
    for &(backends, topics) in parts {
        for group in topics.iter().copied().flatten() {
            let topic = group.module.split_once("::platform::").unwrap().1;
            tests.extend(group.tests.iter().map(|&(name, body)| Test {
                name: format!("{topic}::{name}"),
                needs: group.needs,
                backends: if group.is_full_only { &["full"] } else { backends },
                roles: ROLES,
                body,
            }));
        }
    }
    tests
}

pub fn main(matrix: &Matrix) -> ExitCode {
    let tests = matrix.tests();
    let named = |name: &str| tests.iter().find(|test| test.name == name).unwrap();
    let args: Vec<String> = env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--init", name, backend, role, binary] => world::init(name, named(name).needs, backend, role, binary),
        ["--body", name, backend] => {
            backend::choose(backend);
            world::move_in();
            (named(name).body)();
            ExitCode::SUCCESS
        }
        _ => run_all(&tests),
    }
}

fn run_all(tests: &[Test]) -> ExitCode {
    let mut args = Arguments::from_args();
    // Tests spend much of their time waiting.
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get() * 2);
    args.test_threads.get_or_insert(threads);
    let may_skip = env::var_os("CI").is_none_or(|value| value.is_empty());
    let show = args.nocapture;
    let unfit = why_no_namespaces();
    let mut skipped = BTreeMap::<String, Vec<String>>::new();
    let mut trials = Vec::new();
    for &role in ROLES {
        let in_role = tests.iter().filter(|test| test.roles.contains(&role));
        for (test, &backend) in in_role.flat_map(|test| test.backends.iter().map(move |name| (test, name))) {
            let obstacle = unfit.clone().or_else(|| {
                let program = test.needs.iter().find_map(|need| need.missing_program())?;
                Some(format!("{program} is not installed"))
            });
            let (name, failure) = (test.name.clone(), obstacle.clone());
            let trial = Trial::test(format!("{backend}::{role}::{name}"), move || match failure {
                Some(why) => Err(why.into()),
                None => run_one(&name, backend, role, show),
            });
            let skip = obstacle.filter(|_| may_skip && !args.is_filtered_out(&trial));
            let trial = trial.with_ignored_flag(skip.is_some());
            if let Some(why) = skip {
                skipped.entry(why).or_default().push(trial.name().into());
            }
            trials.push(trial);
        }
    }
    let conclusion = libtest_mimic::run(&args, trials);
    if !args.list {
        for (why, names) in skipped {
            println!("skipped, because {why} (scripts/test installs the tools):");
            println!("    {}\n", names.join("\n    "));
        }
    }
    conclusion.exit_code()
}

fn is_real_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn in_new_namespaces() -> Command {
    let mut command = Command::new("env");
    command.env_clear().env("PATH", SYSTEM_PATH);
    command.envs([SLOWDOWN, SEEDS, SWEEP].into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    // If the suite was started with `nohup` or `&`, the tests would otherwise inherit its ignored signals.
    command.args(["--default-signal", "unshare"]);
    if !is_real_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--pid", "--mount", "--ipc", "--uts"]);
    command.args(["--fork", "--kill-child", "--mount-proc"]);
    command.stdin(Stdio::null());
    command
}

fn why_no_namespaces() -> Option<String> {
    if let Some(program) = needs::first_missing(&["env", "unshare", "setpriv", "ip"]) {
        return Some(format!("{program} is not installed"));
    }
    let probe = in_new_namespaces().arg("true").output().unwrap();
    let complaint = String::from_utf8_lossy(&probe.stderr);
    (!probe.status.success()).then(|| format!("namespaces are refused: {}", complaint.trim()))
}

fn run_one(name: &str, backend: &str, role: &str, show: bool) -> Result<(), Failed> {
    let binary = env::var_os("RALPH_BOX_BIN").map_or(PathBuf::from(env!("CARGO_BIN_EXE_ralph-box")), PathBuf::from);
    let role = match role {
        "user" if !is_real_root() => "mapped-user",
        role => role,
    };
    let mut log = tempfile::tempfile()?;
    let status = in_new_namespaces()
        .arg(env::current_exe()?)
        .args(["--init", name, backend, role])
        .arg(fs::canonicalize(binary)?)
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()?;
    let mut transcript = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut transcript)?;
    let transcript = String::from_utf8_lossy(&transcript);
    if !status.success() {
        return Err(transcript.into());
    }
    if show {
        eprint!("{transcript}");
    }
    Ok(())
}
