//! Says how much has changed in a copy.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use policy::{Isolation, Origin, Span};
use project::checkpoint::Task;
use project::checkpoint::copy::{CopyChanges, FILES, upper_folder};
use sys::disk;

use super::{Error, command, next_steps, overlay_changes, status_cache};
use crate::checkpoint::{Helper, Store};
use crate::config::{self, Config, Layer};
use crate::report::{self, pluralize};
use crate::resolve::HostEnv;
use crate::state::{CopyLock, CopyStatus, PrivateCopy};

/// As the first argument, this makes the binary print a copy's status as JSON. The copy's name and the isolation follow.
pub const STATUS_FLAG: &str = "--copy-status";

/// The configuration for looking at a copy or a store. That needs none of the user's rules.
pub fn plain_config(isolation: Option<Isolation>) -> Result<Config, config::Error> {
    let flags = (Origin::FLAG, Layer { isolation, ..Layer::default() });
    Config::from_layers(config::built_in("default")?.into_iter().chain([flags]).collect(), Vec::new())
}

/// Saves the copy's present state, and calls `show` with its changes and a reader for the patch. There is a patch only
/// if `as_stat` is set.
pub fn changes<R>(
    config: &Config,
    host_env: &HostEnv,
    copy: &PrivateCopy,
    as_stat: Option<bool>,
    show: impl FnOnce(CopyChanges, &mut dyn BufRead) -> R,
) -> Result<R, Error> {
    let (store, overlays) = (Store::of_copy(copy), copy.record()?.overlays.files);
    let complete = |mut changes: CopyChanges, patch: &mut dyn BufRead| {
        // The helper sees an overlaid folder as empty, which is right only as long as git ignores it.
        let is_ignored = |folder: &Path| {
            folder.starts_with(".git") || changes.ignored_folders.iter().any(|it| folder.starts_with(it))
        };
        let upper = upper_folder(copy.folder(), FILES);
        let has_work = |folder: &Path| {
            disk::is_empty_folder(&copy.files().join(folder)) && !disk::is_empty_folder(&upper.join(folder))
        };
        let unseen: Vec<_> = overlays.iter().filter(|it| !is_ignored(it.as_ref()) && has_work(it.as_ref())).collect();
        changes
            .leftovers
            .extend(unseen.into_iter().map(|folder| format!("changes in {folder}, which only the project ignores")));
        show(changes, patch)
    };
    Ok(Helper::new(config, host_env, &store).run_with_output(&Task::SaveCopy { as_stat }, complete)?)
}

/// Makes the state that [`changes`] last saved the copy's start, so that only later work counts as a change.
pub fn start_from_saved(config: &Config, host_env: &HostEnv, copy: &PrivateCopy) -> Result<(), Error> {
    copy.forget_status();
    Ok(Helper::new(config, host_env, &Store::of_copy(copy)).run(&Task::AdvanceCopy)?)
}

pub fn summarize(changes: &CopyChanges) -> CopyStatus {
    CopyStatus {
        files: changes.changed.len() + changes.deleted.len(),
        commits: changes.commits,
        others: changes.branches.len() + changes.leftovers.len(),
        ignored_folders: changes.ignored_folders.iter().map(PathBuf::from).collect(),
    }
}

pub fn status(config: &Config, host_env: &HostEnv, copy: &PrivateCopy) -> Result<CopyStatus, Error> {
    // The cache is not used here. Its check starts threads, which can linger for a moment and then make a fork fail.
    changes(config, host_env, copy, None, |changes, _| summarize(&changes))
}

/// Prints the line that ends a run in a copy.
pub fn report_after_run(config: &Config, root: &Path, copy: &PrivateCopy, lock: &CopyLock) {
    // This process has run a box, and can't run another. So a new one runs the helper.
    let ask = || {
        let isolation = serde_json::to_string(&config.isolation().0).ok()?;
        let mut child = Command::new(sys::own_binary().ok()?);
        let output =
            child.args([STATUS_FLAG, &copy.name, &isolation]).stdin(Stdio::null()).stderr(Stdio::inherit()).output();
        serde_json::from_slice(&output.ok()?.stdout).ok().inspect(|status| status_cache::write(copy, status, lock))
    };
    if report::LEVEL.get().is_some_and(|&level| level < report::Level::Notice) {
        return;
    }
    let record = copy.record().ok();
    record.iter().for_each(|record| overlay_changes::report(root, copy, record));
    let created = record.and_then(|record| humantime::parse_rfc3339(&record.created).ok());
    let hours =
        created.and_then(|time| SystemTime::now().duration_since(time).ok()).map_or(0, |age| age.as_secs() / 3600);
    let age = if hours > 0 { format!(", made {} ago,", Span(Duration::from_hours(hours))) } else { String::new() };
    let name = &copy.name;
    report::print(match status_cache::read(copy).or_else(ask).as_ref().map(describe) {
        Some(None) => format!("the copy {name}{age} has no changes; to remove it: {}", command("drop", name)),
        Some(Some(changes)) => format!("the copy {name}{age} has {changes}; {}", next_steps(name)),
        None => format!("the work is in the copy {name}; {}", next_steps(name)),
    });
}

/// Lists the changes in a few words. Returns `None` if there are none.
pub fn describe(status: &CopyStatus) -> Option<String> {
    let parts = [
        (status.commits > 0).then(|| pluralize(status.commits, "new commit")),
        (status.files > 0).then(|| pluralize(status.files as u64, "changed file")),
        (status.others > 0).then(|| "other work that `copy diff` names".into()),
    ];
    match &parts {
        [Some(commits), Some(files), Some(others)] => Some(format!("{commits}, {files} and {others}")),
        _ => parts.into_iter().flatten().reduce(|one, other| format!("{one} and {other}")),
    }
}
