//! Cleans up after a launcher that was killed before it could finish its run.

use std::io;
use std::path::{Path, PathBuf};

use sys::disk;
use text::report;

use super::mirror::Mirror;
use super::originals;
use crate::records::Records;
use crate::records::copies::GuardedPath;

/// Gives the host back the guarded files that a killed run's box had removed, and removes that run's placeholders.
pub fn recover(records: &Records) {
    let crashes = records.crashes().unwrap_or_default();
    if crashes.is_empty() {
        return;
    }
    // Failures are ignored here. The next run in the affected project finds the file still missing, and reports it.
    crashes.iter().for_each(|crash| drop(originals::restore_missing(crash)));
    let granted = crashes.iter().flat_map(|crash| &crash.baseline).flat_map(|baseline| &baseline.writable);
    let granted: Vec<&PathBuf> = granted.filter(|folder| disk::is_folder(folder)).collect();
    let is_there =
        |path: &Path| path.parent().is_some_and(disk::is_folder) || granted.iter().any(|it| path.starts_with(it));
    for guarded in records.marked_paths(is_there) {
        let _ = recover_path(records, guarded);
    }
}

/// Unparks one guarded path and removes its placeholder, unless a running box is using the slot.
fn recover_path(records: &Records, guarded: GuardedPath) -> io::Result<()> {
    let mut mirror = Mirror::open_alone(records, guarded)?;
    let is_parked = mirror.slot.is_parked();
    if mirror.slot.is_in_use() || !is_parked && !mirror.record.notes.is_placeholder {
        return Ok(());
    }
    if let Some(copy) = is_parked.then(|| mirror.unpark()).transpose()?.and_then(|it| it.quarantined) {
        let path = mirror.guarded.path.display();
        report::print(format_args!(
            "put back {path}, which a killed run's box had removed; what was in its place is now {}",
            copy.display()
        ));
    }
    let changes = mirror.pull()?.changes;
    mirror.remove_placeholder();
    mirror.save(!mirror.held_versions(&changes).is_empty())
}
