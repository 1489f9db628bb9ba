//! `ralph-box doctor`: reports which kernel features are available, and tests each core promise in a real box.

mod apparmor;
mod checks;
mod fix;
mod fixture;
mod probes;
mod tools;

use std::io::{self, Write};

use policy::Isolation;
use sandbox::Kind;
use serde::Serialize;

use self::fixture::Fixture;

/// Reports what this machine supports, and tests each core promise in a real box.
#[derive(clap::Parser)]
#[command(name = "ralph-box doctor")]
pub struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The isolation to test
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    isolation: Isolation,
    /// Also try git, zsh, Node, mktemp and the installed agents in a box, as is always done on macOS
    #[arg(long)]
    tools: bool,
    /// Where AppArmor forbids namespaces, show the profile that allows them to this binary, and install it with sudo
    #[arg(long, conflicts_with_all = ["json", "isolation", "tools", "apparmor"])]
    fix: bool,
    /// Only print the AppArmor profile that lets this binary use namespaces
    #[arg(long, conflicts_with_all = ["json", "isolation", "tools"])]
    apparmor: bool,
    /// Run one probe. The self-test passes this flag to the processes that it starts.
    #[arg(long, hide = true, num_args = 2)]
    probe: Vec<std::ffi::OsString>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot set up the self-test: {0}; check that you can write the temp folder and listen on the loopback")]
    Fixture(#[from] io::Error),
    #[error("this binary's path can't be written in an AppArmor profile; move it to a path without control characters")]
    OddPath,
    #[error("`doctor --fix` has to test your own account; run it without sudo, which it calls itself")]
    UnderSudo,
    #[error("a box can write {0}, and could put another program there; install ralph-box outside your projects first")]
    WritableBinary(String),
    #[error("this machine has no {0}; have its administrator install the profile that `doctor --apparmor` prints")]
    Lacks(&'static str),
    #[error("{program} failed ({how}); without sudo, have an administrator install what `doctor --apparmor` prints")]
    Step { program: String, how: String },
}

/// The result of the self-test. Its fields are the keys of `--json`.
#[derive(Serialize)]
struct Report {
    version: u32,
    /// The backend that was tested, or `None` if no box starts.
    backend: Option<Kind>,
    layers: Vec<Feature>,
    promises: Vec<Promise>,
    tools: Vec<tools::Tool>,
    /// Whether every promise holds.
    ok: bool,
}

/// A kernel feature that a backend needs.
#[derive(Serialize)]
struct Feature {
    name: &'static str,
    available: bool,
    /// The feature's version, or why it is missing and how to fix that.
    detail: String,
}

#[derive(Serialize)]
struct Promise {
    id: &'static str,
    promise: &'static str,
    /// Whether the check passed.
    held: bool,
    /// What the check tried if it passed, and otherwise what went wrong.
    detail: String,
    fix: Option<String>,
}

/// Returns the exit status.
pub fn run(arguments: &Arguments) -> Result<u8, super::Error> {
    if let [name, target] = arguments.probe.as_slice() {
        return Ok(probes::run(name, target));
    }
    let binary = std::env::current_exe().map_err(Error::Fixture)?;
    if arguments.fix {
        let host_env = super::outside("doctor --fix")?;
        return fix::run(&Fixture::new(binary.clone()).map_err(Error::Fixture)?, &binary, &host_env);
    }
    let (text, ok) = if arguments.apparmor {
        (apparmor::apparmor_profile("ralph-box", &binary).ok_or(Error::OddPath)?, true)
    } else {
        let report = run_checks(&Fixture::new(binary).map_err(Error::Fixture)?, arguments);
        let ok = report.ok && !(arguments.tools && report.tools.iter().any(|tool| tool.works == Some(false)));
        (if arguments.json { format!("{:#}\n", serde_json::json!(report)) } else { report.table() }, ok)
    };
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(u8::from(!ok))
}

fn run_checks(fixture: &Fixture, arguments: &Arguments) -> Report {
    let (layers, backend) = detect_features(fixture, arguments.isolation);
    let run_check = |check: &checks::Check| {
        let outcome = backend.clone().and_then(|(_, isolation)| (check.run)(fixture, isolation));
        let (detail, fix) = match &outcome {
            Ok(()) => (check.tries, None),
            Err(problem) => {
                // The launcher's messages have the form "cause; fix".
                problem.split_once("; ").map_or((problem.as_str(), Some(check.fix)), |(cause, fix)| (cause, Some(fix)))
            }
        };
        Promise {
            id: check.id,
            promise: check.promise,
            held: outcome.is_ok(),
            detail: detail.into(),
            fix: fix.map(str::to_owned),
        }
    };
    let promises: Vec<Promise> = checks::ALL.iter().map(run_check).collect();
    let with_tools = backend.as_ref().ok().filter(|_| arguments.tools || cfg!(target_os = "macos"));
    Report {
        version: 1,
        tools: with_tools.map(|(_, isolation)| tools::try_all(fixture, isolation)).unwrap_or_default(),
        backend: backend.ok().map(|(kind, _)| kind),
        layers,
        ok: promises.iter().all(|promise| promise.held),
        promises,
    }
}

/// The backend to test and the value of `--isolation` that selects it, or the reason why no box starts.
type BackendChoice = Result<(Kind, &'static str), String>;

#[cfg(target_os = "linux")]
fn detect_features(fixture: &Fixture, wanted: Isolation) -> (Vec<Feature>, BackendChoice) {
    let [full, landlock] =
        [(Kind::Full, "full"), (Kind::Landlock, "landlock")].map(|choice| fixture.try_start(choice.1).map(|()| choice));
    let abi = sys::landlock_abi();
    let layers = vec![
        Feature::from_start("namespaces", &full),
        Feature {
            name: "Landlock",
            available: abi > 0,
            detail: if abi > 0 { format!("ABI {abi}") } else { "not in this kernel, or not enabled".into() },
        },
        Feature { name: "seccomp", available: full.is_ok() || landlock.is_ok(), detail: String::new() },
        Feature::from_start("seccomp notification", &landlock),
    ];
    let choice = match wanted {
        Isolation::Full => full,
        Isolation::Landlock => landlock,
        Isolation::Auto => full.or_else(|_| fixture.try_start("auto").and(landlock)),
    };
    (layers, choice)
}

#[cfg(target_os = "macos")]
fn detect_features(fixture: &Fixture, wanted: Isolation) -> (Vec<Feature>, BackendChoice) {
    let seatbelt = fixture.try_start("auto").map(|()| (Kind::Seatbelt, "auto"));
    let layers = vec![Feature::from_start("Seatbelt", &seatbelt)];
    (layers, if wanted == Isolation::Auto { seatbelt } else { Err(sandbox::Error::Unavailable.to_string()) })
}

impl Feature {
    fn from_start(name: &'static str, start: &BackendChoice) -> Self {
        Self { name, available: start.is_ok(), detail: start.clone().err().unwrap_or_default() }
    }
}

impl Report {
    fn table(&self) -> String {
        let backend = self.backend.map_or("none".into(), |kind| format!("{kind:?}").to_lowercase());
        let mut lines = vec![format!("Backend: {backend}"), String::new()];
        for Feature { name, available, detail } in &self.layers {
            lines.push(format!("{name:<21} {:<4} {detail}", if *available { "yes" } else { "no" }));
        }
        lines.push(String::new());
        for Promise { promise, held, detail, fix, .. } in &self.promises {
            lines.push(format!("{promise:<47} {:<7} {detail}", if *held { "passed" } else { "FAILED" }));
            lines.extend(fix.as_ref().map(|fix| format!("    fix: {fix}")));
        }
        lines.extend(self.tools.first().map(|_| String::new()));
        for tools::Tool { name, works, detail } in &self.tools {
            let verdict = works.map_or("skipped", |works| if works { "works" } else { "FAILED" });
            lines.push(format!("{name:<47} {verdict:<7} {detail}"));
        }
        lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }
}
