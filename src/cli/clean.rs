//! `ralph-box clean`: removes data that is no longer needed from the state folder.

use std::time::Duration;

use sys::disk;

use super::{Error, outside, say};

const MAX_LOG_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Removes logs that are over a week old, and the files that killed runs left behind.
#[derive(clap::Parser)]
#[command(name = "ralph-box clean")]
pub struct Arguments {
    /// Also remove every log, private home, agent folder and checkpoint of each project that has no box running
    #[arg(long)]
    all: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let state = outside("clean")?.state();
    let (live, mut logs, mut runs) = (state.live(), 0, 0);
    for log in state.logs().iter().filter(|log| live.iter().all(|live| live.run != log.run)) {
        let parts: Vec<_> = log.parts().into_iter().map(|number| log.part(number)).collect();
        let age = parts.last().and_then(|last| last.metadata().ok()?.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age > MAX_LOG_AGE) {
            logs += usize::from(parts.iter().all(|part| disk::remove(part).is_ok()));
        }
    }
    // A crash record makes the next run in its folders check the guarded files, so it is removed only when all of those
    // folders are gone.
    for crash in state.records().crashes()? {
        if crash.baseline.as_ref().is_some_and(|baseline| baseline.writable.iter().all(|folder| !folder.exists())) {
            crash.dismiss()?;
            runs += 1;
        }
    }
    runs += sandbox::remove_dead_folders(&state.scratch());
    state.records().remove_unused_slots();
    say(format_args!("Removed old logs: {logs}; leftovers of dead runs: {runs}"));
    for project in state.projects().into_iter().filter(|project| arguments.all && !project.is_empty()) {
        let is_idle = live.iter().all(|live| live.project != project.name());
        match is_idle.then(|| project.remove()).transpose()?.flatten() {
            Some(folder) => say(format_args!("Emptied {}", folder.display())),
            None => say(format_args!("Kept {}, where a box is running", project.name())),
        }
    }
    Ok(0)
}
