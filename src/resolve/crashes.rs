//! What a run that had no last sweep may have left for the host to run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use policy::{Files, Guards, Origin, Tier};
use project::git::Indexes;
use project::guard::{self, Scan, Watcher};

use super::builder::PolicyBuilder;
use super::{Error, HostEnv, git, guards};
use crate::config::Config;
use crate::state::Crash;

/// In all that the run could write, whatever is granted now. If its record is damaged, in this project.
pub fn leftovers(config: &Config, host_env: &HostEnv, crash: &Crash) -> Result<Vec<PathBuf>, Error> {
    let state = host_env.state();
    let path_history = state.path_history()?;
    let mut builder = PolicyBuilder::new(config, host_env, &path_history, &state);
    let project =
        builder.repository.iter().map(|repository| repository.common_dir.clone()).chain([builder.root.clone()]);
    let writable = crash.baseline.as_ref().map_or_else(|| project.collect(), |baseline| baseline.writable.clone());
    // An errand writes the store of checkpoints, from which the host runs nothing.
    writable
        .into_iter()
        .filter(|path| !state.holds(path))
        .for_each(|path| builder.files.add(path, Tier::ReadWrite, Origin::Project));
    let user_git = git::grant_user_config(&mut builder);
    Ok(guards::add(&mut builder, &user_git, &Watcher::new(), &mut Indexes::default(), vec![crash.clone()])?.unswept)
}

/// The crashes that this walk can judge, and the dangers that they may have left.
pub(super) fn look_into(
    crashes: Vec<Crash>,
    scan: &mut Scan<'_>,
    files: &Files,
    guards: &Guards,
) -> (Vec<Crash>, Vec<PathBuf>) {
    let mut unswept = BTreeSet::new();
    let mut judged = Vec::new();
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
            judged.push(crash);
        }
        unswept.extend(dangers);
    }
    (judged, unswept.into_iter().collect())
}
