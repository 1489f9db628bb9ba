//! `ralph-box clean`: removes data that is no longer needed from the state folder. It never removes a private copy.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sys::disk;

use super::{Error, outside, say};
use crate::checkpoint::{self, Helper, Store};
use crate::report::{self, pluralize};
use crate::resolve::HostEnv;
use crate::state::live::Live;
use crate::state::log::LogLocation;
use crate::state::{Project, State};

const MAX_LOG_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

/// Removes logs that are over a week old, expired checkpoints, and the files that killed runs left behind.
#[derive(clap::Parser)]
#[command(name = "ralph-box clean")]
pub struct Arguments {
    /// Also remove every log, private home, agent folder and checkpoint of each project whose folder is gone
    #[arg(long)]
    gone: bool,
    /// Remove those of each project that has no box running
    #[arg(long)]
    all: bool,
}

/// Counts the bytes that are freed.
#[derive(Default)]
struct Freed(u64);

impl Freed {
    /// Runs `act`, and adds what it has freed at `path`.
    fn at<T>(&mut self, path: &Path, act: impl FnOnce() -> T) -> T {
        let (before, outcome) = (disk_usage(path), act());
        self.0 += before.saturating_sub(disk_usage(path));
        outcome
    }
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("clean")?;
    let (state, mut freed) = (host_env.state(), Freed::default());
    let live = state.live();
    // This comes first, since a project's root may be known only from its logs.
    let projects = state.projects().into_iter().filter(|project| !project.is_empty());
    let projects: Vec<(Option<PathBuf>, Project)> = projects.map(|project| (gone_root(&project), project)).collect();

    let logs = remove_old_logs(&state, &live, &mut freed);
    let runs = remove_leftovers(&state, &mut freed)?;
    say(format_args!("Removed old logs: {logs}; leftovers of dead runs: {runs}"));
    let (mut expired, mut gone, mut status) = (0, 0, 0);
    for (gone_root, project) in &projects {
        let is_idle = live.iter().all(|live| live.project != project.name());
        if arguments.all || (arguments.gone && gone_root.is_some()) {
            match is_idle.then(|| freed.at(project.folder(), || project.remove())).transpose()?.flatten() {
                Some(folder) => say(format_args!("Emptied {}", folder.display())),
                None => say(format_args!("Kept {}, where a box is running", project.name())),
            }
        } else {
            gone += u64::from(gone_root.is_some());
            match clean_store(&host_env, project, &mut freed) {
                Ok(count) => expired += count,
                Err(error) => {
                    report::print(error);
                    status = 125;
                }
            }
        }
        for (root, copy) in gone_root.iter().flat_map(|root| project.copies().into_iter().map(move |copy| (root, copy)))
        {
            say(format_args!("Kept {}, a copy of {}, which is gone", copy.folder().display(), root.display()));
        }
    }
    say(format_args!("Expired checkpoints: {expired}"));
    say(format_args!("Freed {:.1} MB", freed.0 as f64 / 1e6));
    if gone > 0 {
        say(format_args!(
            "Kept the state of {} whose folder is gone; to remove it: ralph-box clean --gone",
            pluralize(gone, "project")
        ));
    }
    Ok(status)
}

fn remove_old_logs(state: &State, live: &[Live], freed: &mut Freed) -> usize {
    let mut count = 0;
    for log in state.logs().iter().filter(|log| live.iter().all(|live| live.run != log.run)) {
        let parts: Vec<_> = log.parts().into_iter().map(|number| log.part(number)).collect();
        let age = parts.last().and_then(|last| last.metadata().ok()?.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age > MAX_LOG_AGE) {
            freed.at(&log.transcripts(), || disk::remove_tree(&log.transcripts()));
            freed.at(&log.report(), || _ = disk::remove(&log.report()));
            count += usize::from(parts.iter().all(|part| freed.at(part, || disk::remove(part).is_ok())));
        }
    }
    count
}

/// Removes what killed commands have left, and returns how many there were.
fn remove_leftovers(state: &State, freed: &mut Freed) -> Result<usize, Error> {
    let mut count = freed.at(&state.scratch(), || sandbox::remove_dead_folders(&state.scratch()));
    // A crash record makes the next run in its folders check the guarded files, so it is removed only when all of those
    // folders are gone.
    for crash in state.records().crashes()? {
        if crash.baseline.as_ref().is_some_and(|baseline| baseline.writable.iter().all(|folder| !folder.exists())) {
            crash.dismiss()?;
            count += 1;
        }
    }
    freed.at(&state.records().store(), || state.records().remove_unused_slots());
    for unfinished in state.projects().iter().flat_map(Project::copy_folders).filter(|copy| !copy.exists()) {
        if let Some(lock) = unfinished.lock()?.filter(|_| !unfinished.exists()) {
            freed.at(unfinished.folder(), || unfinished.remove(&lock))?;
            count += 1;
        }
    }
    Ok(count)
}

fn clean_store(host_env: &HostEnv, project: &Project, freed: &mut Freed) -> Result<usize, Error> {
    let (config, store) = (crate::copy::plain_config(None)?, Store::alone(project.clone()));
    Ok(freed.at(&store.folder, || checkpoint::clean(Helper::new(&config, host_env, &store)))?)
}

/// Returns the project's root if that is known, and is gone.
fn gone_root(project: &Project) -> Option<PathBuf> {
    let of_logs = LogLocation::all_in(&project.logs()).into_iter().filter_map(|log| log.start_folder());
    let of_checkpoints = std::iter::once_with(|| Store::alone(project.clone()).records()).flatten().flatten();
    let root = project.root(of_logs.chain(of_checkpoints.filter_map(|record| record.folder)).map(PathBuf::from))?;
    matches!(root.try_exists(), Ok(false)).then_some(root)
}

fn disk_usage(path: &Path) -> u64 {
    let (mut waiting, mut bytes) = (vec![path.to_owned()], 0);
    while let Some(path) = waiting.pop() {
        let Ok(file) = path.symlink_metadata() else { continue };
        bytes += file.blocks() * 512;
        waiting.extend(
            file.is_dir().then(|| path.read_dir()).into_iter().flatten().flatten().flatten().map(|it| it.path()),
        );
    }
    bytes
}
