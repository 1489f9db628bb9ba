//! `ralph-box stop`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Error, is_named, outside, say};
use crate::state::State;
use crate::state::live::{Ask, Live};

/// The command's time to end by itself, and the launcher's to sweep.
const PATIENCE: Duration = Duration::from_secs(15);
/// The time for a loop's checkpoint to finish.
const GRACE: Duration = Duration::from_secs(3);

/// Ends a running box or loop: the command gets SIGTERM, and five seconds later it is killed.
#[derive(clap::Parser)]
#[command(name = "ralph-box stop")]
pub struct Arguments {
    /// Its id, or the start or the last part of that; by default, all of this project's
    run: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("stop")?;
    let state = host_env.state();
    let project = state.project(&host_env.project_root()).name();
    let mut chosen = if arguments.run.is_some() { state.live() } else { host_env.live() };
    chosen.retain(|live| !live.is_step && arguments.run.as_ref().is_none_or(|name| is_named(&live.run, name)));
    if arguments.run.is_none() && chosen.is_empty() {
        chosen = errands(&state, &project);
    }
    match (&arguments.run, chosen.len()) {
        (Some(name), 0) => return Err(Error::NoRun(format!("no running box is called {name}"))),
        (Some(name), 2..) => return Err(Error::NoRun(format!("several running boxes are called {name}"))),
        (None, 0) => say("No box is running in this project"),
        _ => {}
    }
    // A loop that waits for a checkpoint hears nothing until that has ended.
    let mut first_seen = BTreeMap::new();
    let mut end_slow_errands = |live: &Live| {
        for helper in errands(&state, &live.project) {
            if first_seen.entry(helper.run.clone()).or_insert_with(Instant::now).elapsed() >= GRACE {
                drop(helper.ask(&Ask::Stop));
            }
        }
    };
    for live in &chosen {
        end_slow_errands(live);
        drop(live.ask(&Ask::Stop));
    }
    let (deadline, mut status) = (Instant::now() + PATIENCE, 0);
    for live in chosen {
        while live.is_running() && Instant::now() < deadline {
            end_slow_errands(&live);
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

/// The boxes that ralph-box runs for itself in a project. Unlike a loop's steps, they are part of no run.
fn errands(state: &State, project: &str) -> Vec<Live> {
    let (mut steps, runs): (Vec<_>, Vec<_>) = state.live().into_iter().partition(|live| live.is_step);
    steps.retain(|step| step.project == project && runs.iter().all(|whole| whole.run != step.run));
    steps
}
