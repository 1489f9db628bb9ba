//! `ralph-box stop`: asks running launchers to end their boxes, and waits for them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Error, outside, run_matches, say};
use crate::state::State;
use crate::state::live::{ControlRequest, Live, Reply};

/// How long to wait for the command to end and for the launcher to check the guarded files.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a checkpoint in progress may go on before it is stopped too.
const HELPER_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Ends a running box or loop: the command gets SIGTERM, and five seconds later it is killed.
#[derive(clap::Parser)]
#[command(name = "ralph-box stop")]
pub struct Arguments {
    /// The run's id, or its start or last part [default: all of this project's runs]
    run: Option<String>,
    /// End the boxes and loops of every project
    #[arg(long, conflicts_with = "run")]
    all: bool,
    /// Only tell loops to begin no new iteration, and return at once
    #[arg(long)]
    after_iteration: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("stop")?;
    let state = host_env.state();
    let project = state.project(&host_env.project_root()).name();
    let mut chosen = if arguments.run.is_some() || arguments.all { state.live() } else { host_env.live() };
    chosen.retain(|live| !live.is_step && arguments.run.as_ref().is_none_or(|name| run_matches(&live.run, name)));
    if arguments.run.is_none() && chosen.is_empty() && !arguments.after_iteration {
        chosen = helper_jobs(&state, &project);
    }
    match (&arguments.run, chosen.len()) {
        (Some(name), 0) => return Err(Error::NoRun(format!("no running box is called {name}"))),
        (Some(name), 2..) => return Err(Error::NoRun(format!("several running boxes are called {name}"))),
        (None, 0) if arguments.all => say("No box is running"),
        (None, 0) => say("No box is running in this project"),
        _ => {}
    }
    if arguments.after_iteration {
        return Ok(chosen.iter().map(stop_after_iteration).max().unwrap_or(0));
    }
    // A loop saves its work before it ends, so a slow checkpoint is stopped as well.
    let mut first_seen = BTreeMap::new();
    let mut stop_slow_helpers = |live: &Live| {
        for helper in helper_jobs(&state, &live.project) {
            if first_seen.entry(helper.run.clone()).or_insert_with(Instant::now).elapsed() >= HELPER_GRACE_PERIOD {
                drop(helper.ask(&ControlRequest::Stop));
            }
        }
    };
    for live in &chosen {
        stop_slow_helpers(live);
        drop(live.ask(&ControlRequest::Stop));
    }
    let (deadline, mut status) = (Instant::now() + STOP_TIMEOUT, 0);
    for live in chosen {
        while live.is_running() && Instant::now() < deadline {
            stop_slow_helpers(&live);
            std::thread::sleep(Duration::from_millis(150));
        }
        if live.is_running() {
            say(format_args!("{} has not ended; if it is suspended, it ends after `fg`", live.run));
            status = 1;
        } else {
            say(format_args!("Stopped {}", live.run));
        }
    }
    Ok(status)
}

/// Returns the exit status.
fn stop_after_iteration(live: &Live) -> u8 {
    let (status, text) = match live.ask(&ControlRequest::StopAfterIteration) {
        Ok(Reply::Done) => (0, "stops after its current iteration".into()),
        Ok(Reply::Refused(why)) => (1, format!("goes on, since {why}")),
        _ => (1, "does not answer".into()),
    };
    say(format_args!("{} {text}", live.run));
    status
}

/// Returns the boxes that ralph-box runs for its own work in a project, such as checkpoints. Unlike a loop's steps,
/// they belong to no run.
fn helper_jobs(state: &State, project: &str) -> Vec<Live> {
    let (mut steps, runs): (Vec<_>, Vec<_>) = state.live().into_iter().partition(|live| live.is_step);
    steps.retain(|step| step.project == project && runs.iter().all(|run| run.run != step.run));
    steps
}
