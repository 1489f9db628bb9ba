//! The files that a run must keep covered or put back, and the watches on them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backend::Outline;
use crate::guard::{self, Snapshot, Watcher};
use crate::policy::{Policy, Tier};
use crate::state::Baseline;

/// What is watched, from before the box starts.
pub struct Watch {
    pub(super) watcher: Arc<Watcher>,
    pub(super) covered: Vec<PathBuf>,
    pub snapshot: Snapshot,
    /// Those above each path, up to its grant, since they too may be replaced or may not exist yet.
    folders: BTreeSet<PathBuf>,
}

impl Watch {
    /// Takes the rules that the backend leaves to us out of `policy`, which then says what the box can really write.
    pub fn begin(policy: &mut Policy, outline: &Outline, watcher: Arc<Watcher>) -> Result<Self, guard::Error> {
        let snapshot = Snapshot::take(&outline.undone, &policy.guards.existing_hooks)?;
        for path in &outline.undone {
            policy.files.remove(path);
            policy.guards.existing.remove(path);
        }
        policy.guards.existing.extend(snapshot.paths().cloned());
        let paths = outline.covered.iter().chain(snapshot.paths());
        let above = paths.flat_map(|path| path.ancestors().skip(1).take_while(|folder| policy.files.readable(folder)));
        let folders = above.map(Path::to_owned).collect();
        let watch = Self { watcher, covered: outline.covered.clone(), snapshot, folders };
        watch.renew();
        Ok(watch)
    }

    pub fn baseline(&self, policy: &Policy) -> Baseline {
        let writable = policy.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite);
        let writable: BTreeSet<PathBuf> = writable.map(|(path, _)| path.to_owned()).collect();
        Baseline {
            // A lifted guard's file was there too.
            existing: policy.guards.existing.union(&writable).cloned().collect(),
            writable,
            kept: self.snapshot.paths().cloned().collect(),
            digests: self.snapshot.digests(),
        }
    }

    /// Each folder before those in it, so that one which appears meanwhile is reported.
    pub(super) fn renew(&self) {
        for folder in &self.folders {
            let _ = self.watcher.add(folder, false);
        }
        self.snapshot.watch(&self.watcher);
    }
}
