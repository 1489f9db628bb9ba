//! Notices that the user has installed or built in a folder that a copy's overlay shows. The kernel lets such changes
//! through, so the copy's builds may then have used the project's files.

use std::collections::VecDeque;
use std::path::Path;
use std::time::SystemTime;

use crate::report;
use crate::state::{CopyRecord, PrivateCopy};

/// How many entries of each overlaid folder are looked at, nearest first. An install or a build changes one of the top
/// folders, such as `node_modules`, `target/debug` or `site-packages`.
const MAX_ENTRIES: usize = 48;

/// Names the folders that have changed since the copy was made, or since they were last named.
pub fn report(root: &Path, copy: &PrivateCopy, record: &CopyRecord) {
    let Some(since) = record.overlays_checked else { return };
    let is_changed = |folder: &&String| !folder.starts_with(".git/") && has_changed(&root.join(folder), since);
    let changed: Vec<String> = record.overlays.files.iter().filter(is_changed).cloned().collect();
    if !changed.is_empty() {
        report::print(format_args!(
            "you have changed {} in the project, and that shows in the copy {} too; to be sure of its results, remove \
             that folder in the copy, and install or build there again",
            report::some_of(&changed, 3),
            copy.name
        ));
        let _ = copy.save(&CopyRecord { overlays_checked: Some(SystemTime::now()), ..record.clone() });
    }
}

fn has_changed(top: &Path, since: SystemTime) -> bool {
    let (mut waiting, mut left) = (VecDeque::from([top.to_owned()]), MAX_ENTRIES);
    while let Some(folder) = waiting.pop_front() {
        if folder.symlink_metadata().and_then(|it| it.modified()).is_ok_and(|time| time > since) {
            return true;
        }
        let entries = (left > 0).then(|| folder.read_dir().ok()).flatten().into_iter().flatten().flatten();
        for entry in entries.take(left) {
            left -= 1;
            waiting.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
    }
    false
}
