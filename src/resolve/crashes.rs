//! Finds the guarded files that a crashed run may have created or changed. Such a run ended without its final check of
//! them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use policy::{Files, Guards};
use project::guard::{self, Scan};

use crate::state::Crash;

/// Returns the crashes that `scan` is enough to decide on, and the dangerous files that they may have left. A crash is
/// decided if it left such a file, or if the scan covered every folder that it could write.
pub fn examine(crashes: Vec<Crash>, scan: &mut Scan<'_>, files: &Files, guards: &Guards) -> (Vec<Crash>, Vec<PathBuf>) {
    let mut unswept = BTreeSet::new();
    let mut decided = Vec::new();
    for crash in crashes {
        let may_have_made =
            |path: &PathBuf| crash.baseline.as_ref().is_none_or(|baseline| baseline.may_have_made(path));
        let mut dangers = Vec::new();
        for (path, found) in scan.found.clone() {
            if may_have_made(&path) {
                dangers.extend(scan.dangers(&path, &found).into_iter().filter(may_have_made));
            }
        }
        let kept = crash.baseline.iter().flat_map(|baseline| baseline.kept.iter().zip(&baseline.digests));
        let kept = kept.filter(|(path, _)| files.readable(path));
        dangers.extend(
            kept.filter(|(path, then)| guard::originals::digest(path).as_ref() != Some(*then))
                .map(|(path, _)| path.clone()),
        );
        let was_walked = |folder: &PathBuf| {
            (files.writable(folder) && (guards.roots.contains(folder) || guards.git_dirs.contains(folder)))
                || !folder.is_dir()
        };
        if !dangers.is_empty()
            || crash.baseline.as_ref().is_some_and(|baseline| baseline.writable.iter().all(was_walked))
        {
            decided.push(crash);
        }
        unswept.extend(dangers);
    }
    (decided, unswept.into_iter().collect())
}
