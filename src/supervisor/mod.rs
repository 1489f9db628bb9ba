//! One run, seen from outside: it starts the box, serves it until it ends, and tidies up.

mod events;
mod logins;
mod monitor;
mod parent;
mod record;
mod screen;
mod takeover;
mod terminal;
mod worker;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::Signal::SIGHUP;
use serde::{Deserialize, Serialize};

use self::events::{Seen, Supervisor};
use self::logins::Logins;
use self::monitor::{Covered, FileMonitor};
pub use self::parent::Parent;
pub use self::record::{Record, Role};
use self::takeover::Takeover;
use self::terminal::Relay;
pub use self::terminal::Terminal;
use crate::backend::{self, Ending, Excess, Kind, Look, Outline, Restraint, Started, Starting};
use crate::git::Repository;
use crate::guard::{self, Setup, Sweeper, Watcher};
use crate::policy::{Limits, Policy};
use crate::proxy::{Authority, Gate, Proxy, Traffic};
use crate::report::{self, Level, Reporter, ScreenBusy};
use crate::state::{self, Project, State};
use crate::sys;

const OUT_OF_WATCHES: &str = "out of inotify watches, so guarded files are checked only at intervals; \
    raise fs.inotify.max_user_instances and max_user_watches";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Backend(#[from] backend::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error(transparent)]
    Guard(#[from] guard::Error),
    #[error("cannot {step}: {cause}; check the limits on processes and open files")]
    Setup { step: &'static str, cause: io::Error },
    #[error("ended the box, because a guarded file could not be set aside; review it before you use the project")]
    Unguarded,
    #[error("cannot publish port {0}: {1}; choose one that is free, and above 1023")]
    Publish(u16, io::Error),
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}

pub struct Run<'a> {
    pub policy: Policy,
    pub outline: &'a Outline,
    pub starting: Starting,
    pub terminal: Option<Terminal>,
    pub kind: Kind,
    pub restraint: Restraint,
    pub authority: Option<Authority>,
    pub role: Role<'a>,
    /// Printed once the box is set up, so that a failed start is one line.
    pub warnings: Vec<String>,
    /// It has been watching since the policy was made.
    pub watcher: Watcher,
    pub state: &'a State,
    pub project: &'a Project,
    pub repository: Option<Repository>,
    pub level: Level,
    pub keep_running: bool,
}

/// How a run went.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub ending: Ending,
    pub excess: Option<Excess>,
    pub traffic: Traffic,
    pub looks: Vec<Look>,
}

pub fn run(run: Run<'_>) -> Result<Summary, Error> {
    let Run {
        mut policy,
        outline,
        mut starting,
        terminal,
        kind,
        restraint,
        authority,
        role,
        mut warnings,
        watcher,
        state,
        project,
        repository,
        level,
        keep_running,
    } = run;
    let watcher = Arc::new(watcher);
    // Without a network of its own, the box listens on the host's loopback itself.
    let published = policy.network.publish.iter().filter(|_| kind == Kind::Full);
    let publish =
        |&port: &u16| backend::listen((Ipv4Addr::LOCALHOST, port).into()).map_err(|cause| Error::Publish(port, cause));
    let published = published.map(publish).collect::<Result<Vec<_>, _>>()?;
    // A loop's box ends with the loop, whatever the loop outlives.
    let stays = (keep_running || sys::is_ignored(SIGHUP)) && matches!(role, Role::Whole | Role::Named(_));
    let is_step = matches!(role, Role::Step { .. });
    let parent = if stays { None } else { Parent::watch().map_err(failed("watch the parent process"))? };
    let covered = Covered::watch(&outline.covered, &policy, &watcher);
    let tenancy = project.enter(&policy.private, &outline.fixtures)?;
    starting.furnish()?;
    let record = Record::open(&policy, state, project, role)?;
    let mut sweeper = Sweeper::begin(Setup {
        files: std::mem::take(&mut policy.files),
        guards: std::mem::take(&mut policy.guards),
        undone: &outline.undone,
        covered: outline.covered.len(),
        repository,
        folder: &policy.folder,
        state,
        watcher: watcher.clone(),
        overmounts: starting.overmounts.take(),
    })?;
    warnings.extend(sweeper.take_warnings());
    if watcher.is_incomplete() && cfg!(target_os = "linux") {
        warnings.push(OUT_OF_WATCHES.into());
    }
    let claim = match state.begin_run(&sweeper.baseline()) {
        Ok(claim) => claim,
        Err(error) => {
            sweeper.finish();
            return Err(error.into());
        }
    };
    let saved = sweeper.save_originals(&claim.originals()).map_err(Error::Guard);
    let logins = Logins::begin(&policy, state, &watcher);
    let start = |()| {
        // Only now, so that a signal still ends any wait above, and the command with it.
        let takeover = Takeover::begin().map_err(failed("catch signals"))?;
        Ok((starting.finish()?, takeover))
    };
    let (Started { running, pty, sockets }, mut takeover) = match saved.and_then(start) {
        Ok(started) => started,
        Err(error) => {
            sweeper.finish();
            claim.close();
            logins.end(&tenancy);
            return Err(error);
        }
    };
    takeover.keep();
    warnings.retain(|_| matches!(role, Role::Whole | Role::Named(_) | Role::Step { is_first: true, .. }));
    warnings.iter().for_each(report::print);
    record.start(&policy, sweeper.files(), kind, &warnings);

    let running = Arc::new(running);
    let relay = terminal.zip(pty).map(|(terminal, pty)| terminal.relay(pty)).transpose();
    // Once the box runs, a failure can't return early: the box must be ended and swept first.
    let (relay, relayed) =
        relay.map_or_else(|cause| (None, Err(failed("relay the terminal")(cause))), |it| (it, Ok(())));
    let reporter = Arc::new(Reporter::new(
        level,
        relay.as_ref().map_or_else(|| Arc::new(|| false) as ScreenBusy, Relay::screen_busy),
    ));
    let gate = Arc::new(Gate::new(policy.network.clone(), authority, reporter.clone(), record.log.clone()));
    let mut proxy = Proxy::new(sockets, published, gate.clone());
    let (limits, mut seen) = (policy.limits, Seen::default());
    sweeper.report_to(reporter.clone(), record.log.clone());
    let mut monitor = FileMonitor::new(&policy, sweeper, covered, logins, watcher.clone(), running.clone());
    release_streams();
    let supervisor = Supervisor {
        running: &running,
        signals: &takeover.signals,
        parent,
        relay: relay.as_ref(),
        reporter: &reporter,
        deadline: limits.timeout.map(|timeout| Instant::now() + timeout.0),
        is_step,
        record: &record,
        gate: &gate,
        proxy: &mut proxy,
        seen: &mut seen,
    };
    let ending = relayed.and_then(|()| supervisor.serve(&mut monitor));
    if !matches!(ending, Ok(Some(_))) {
        running.kill();
    }

    // Before anything that waits on the terminal: the host's files come first.
    let swept = monitor.finish(&tenancy).then(|| claim.close());
    proxy.finish();
    // Init lingers until we exit, so that it is the one to close the watcher, and its tear-down does not slow ours.
    std::mem::forget(running);
    // This process ends next, which frees memory much sooner than dropping it piece by piece.
    std::mem::forget(policy);
    drop((relay, watcher));
    reporter.finish();
    let excess = restraint.ran_out_of_memory().then_some(Excess::Memory).or(seen.excess);
    let ending = ending.and_then(|ending| {
        let ending = excess
            .map_or(ending.unwrap_or(Ending::Signalled(SIGHUP as i32)), |excess| explain(excess, limits, is_step));
        swept.map(|()| ending).ok_or(Error::Unguarded)
    });
    record.exit(
        ending.as_ref().ok().copied(),
        excess,
        ending.as_ref().err().map(Error::to_string).as_deref().or(seen.reason),
    );
    Ok(Summary { ending: ending?, excess, traffic: gate.traffic(), looks: seen.looks })
}

fn explain(excess: Excess, limits: Limits, is_step: bool) -> Ending {
    let (key, problem, status) = match excess {
        Excess::Memory => ("memory", "it ran out of memory", 137),
        Excess::Pids => ("pids", "it had too many processes", 137),
        // The loop knows which of its limits that was.
        Excess::Timeout if is_step => return Ending::Exited(124),
        Excess::Timeout => ("timeout", "its time was up", 124),
    };
    let limit = limits.listed().into_iter().find(|(listed, _)| *listed == key).map(|(_, value)| format!(" ({value})"));
    report::print(format_args!(
        "ended the box, because {problem}{}; to give it more: --{key}",
        limit.unwrap_or_default()
    ));
    Ending::Exited(status)
}

/// So that the other end of a pipe sees the command close it. The relay has its own copies of the terminal.
fn release_streams() {
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        let _ = rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null));
    }
}
