//! Quarantines new guarded files and puts changed ones back, and says so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Shared, Watch};
use crate::backend::Request;
use crate::config::{Document, PROJECT_FILE};
use crate::disk::{self, FileType};
use crate::git::Repository;
use crate::guard::{self, Scan};
use crate::report::{self, Level};
use crate::supervisor::worker::Job;

/// How long a guarded file may be gone and still count as being saved, not deleted.
const SAVE_TIME: Duration = Duration::from_millis(250);

pub(super) struct Sweeper {
    shared: Arc<Shared>,
    watch: Watch,
    existing: BTreeSet<PathBuf>,
    /// Since when each of `existing` has been gone.
    missing: BTreeMap<PathBuf, Instant>,
    /// The new repositories so far.
    marked: BTreeSet<PathBuf>,
    pub failed: bool,
}

impl Sweeper {
    pub fn new(shared: Arc<Shared>, watch: Watch) -> Self {
        let existing = shared.policy.guards.existing.clone();
        Self { shared, watch, existing, marked: BTreeSet::new(), missing: BTreeMap::new(), failed: false }
    }

    pub fn sweep(&mut self, is_last: bool) {
        let Shared { policy, watcher, reporter, state, .. } = &*self.shared;
        let mut scan = Scan::run(&policy.files, &policy.guards, watcher, &[]);
        if is_last {
            scan.look_into_all_submodules();
        }
        // A later box in a subfolder would get all of a new repository. Within an older one, it had that anyway.
        let old = &policy.guards.existing_worktrees;
        let counts =
            |root: &Path| old.contains(root) && Repository::at(root).is_some() && !state.is_marked_repository(root);
        for root in scan.worktrees.difference(old) {
            if !root.ancestors().any(counts) && self.marked.insert(root.clone()) {
                state.mark_repository(root).unwrap_or_else(|failure| reporter.say(Level::Warning, failure));
            }
        }
        let trusted: Vec<PathBuf> =
            scan.found.keys().filter(|path| is_newly_trusted(&self.shared, path)).cloned().collect();
        for path in trusted {
            scan.found.remove(&path);
            self.watch.snapshot.accept(&path, || is_newly_trusted(&self.shared, &path));
        }
        let mut sweep = guard::sweep(&mut scan, &self.existing);
        // Git and editors remove a file just before they write it anew.
        self.watch.snapshot.put_back(&mut scan, &mut sweep, |path| !is_last && self.missing.contains_key(path));
        // A worktree's copy may have passed for equal to a file that had been changed alike.
        if !sweep.put_back.is_empty() {
            let again = guard::sweep(&mut scan, &self.existing);
            sweep.moved.extend(again.moved);
            sweep.failures.extend(again.failures);
        }
        for (path, changed) in &sweep.put_back {
            self.shared.record("put_back", path, changed.as_ref());
            let path = report::typed(path, &policy.folder);
            let copy =
                changed.as_ref().map(|copy| format!("; the changed copy is {}", report::typed(copy, &policy.folder)));
            reporter.say(
                Level::Warning,
                format_args!(
                    "put back {path}, which is guarded{}; to change it, inside or outside, during a run: --rw {path}",
                    copy.unwrap_or_default()
                ),
            );
        }
        for (old, new) in &sweep.moved {
            self.shared.record("quarantined", old, Some(new));
            let [old, new] = [old, new].map(|path| report::typed(path, &policy.folder));
            reporter.say(
                Level::Warning,
                format_args!("quarantined {old}, which the host would run (if tracked, git now sees it as deleted); to keep it, after the run: mv {new} {old}"),
            );
        }
        self.failed = !sweep.failures.is_empty();
        sweep.failures.iter().for_each(|failure| reporter.say(Level::Warning, failure));
    }

    /// A guarded file that the host has deleted is like one that never was: the box may not bring it back. One that
    /// we are to put back stays on the list.
    fn forget_deleted(&mut self) {
        let before = std::mem::take(&mut self.missing);
        self.existing.retain(|path| {
            let since = before.get(path).copied().unwrap_or_else(Instant::now);
            match (is_gone(path), since.elapsed() < SAVE_TIME) {
                (true, true) => self.missing.insert(path.clone(), since).is_none(),
                (true, false) => self.watch.snapshot.paths().any(|kept| kept == path),
                (false, _) => true,
            }
        });
    }
}

impl Job for Sweeper {
    fn run(&mut self) -> Option<Duration> {
        let shared = self.shared.clone();
        self.watch.renew();
        shared.running.request(Request::Protect);
        self.forget_deleted();
        self.sweep(false);
        if self.failed {
            shared.running.request(Request::End);
        }
        (!self.missing.is_empty()).then_some(SAVE_TIME)
    }
}

/// A file that can't be examined keeps its guard. Otherwise a passing error would have the user's own quarantined.
fn is_gone(path: &Path) -> bool {
    disk::stat(path).is_err_and(disk::means_absent)
}

/// Whether `path` is a project's file with the very content that the user has trusted during this run, as with
/// `allow --save`. An earlier trust does not count: the user may have removed the file since.
fn is_newly_trusted(Shared { policy, state, .. }: &Shared, path: &Path) -> bool {
    let Some(start) = policy.guards.searched else { return false };
    let is_plain = |stat: rustix::fs::Stat| disk::type_of(&stat) == FileType::RegularFile && stat.st_nlink == 1;
    let trusts = |document: Document| state.trusts_since(start, path, &document.digest()).unwrap_or(false);
    path.ends_with(PROJECT_FILE) && disk::stat(path).is_ok_and(is_plain) && Document::read(path).is_ok_and(trusts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_is_known_to_be_absent_is_gone() {
        let temp = tempfile::tempdir().unwrap();
        let root = temp.path().canonicalize().unwrap();
        std::fs::write(root.join("file"), "").unwrap();
        std::os::unix::fs::symlink(".", root.join("link")).unwrap();
        let too_long = "a".repeat(300);
        let gone = ["missing", "file/below", "link/file", "file", &too_long].map(|name| is_gone(&root.join(name)));
        assert_eq!(gone, [true, true, true, false, false]);
    }
}
