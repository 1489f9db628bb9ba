//! Finds the refs and stashes that were deleted or moved since a checkpoint, and that an undo does not restore. They
//! are reported with a command that restores each.

use std::collections::BTreeMap;

use super::names::{GitName, text_of};
use super::siblings::Siblings;
use super::snapshot::{OLDER_STASH, RepoState, STASH};
use super::store_git::Git;
use super::tasks::UnrestoredRef;

/// Compares a checkpoint with the current refs, `now`. Stashes are listed oldest first, so that running the suggested
/// commands in order rebuilds the stash list. Another worktree's commits are left out, since the command would
/// drop them.
pub fn find(git: &Git, then: &RepoState, now: &BTreeMap<GitName, String>) -> Vec<UnrestoredRef> {
    let is_restored =
        |name: &GitName| *name == then.branch || (name.starts_with(b"refs/heads/") && !now.contains_key(name));
    let refs = then.refs.iter().filter(|(name, _)| name.starts_with(b"refs/") && *name != STASH && !is_restored(name));
    let siblings = Siblings::read(git);
    let moved =
        refs.filter(|(name, old)| now.get(*name) != Some(old) && !siblings.have_moved(Some(old), now.get(*name)));
    let kept = stashes(now);
    let dropped = stashes(&then.refs).into_iter().filter(|commit| !kept.contains(commit));
    moved
        .map(|(name, object)| new(name, object, !now.contains_key(name)))
        .chain(dropped.map(|commit| new(STASH, commit, true)))
        .collect()
}

pub fn new(name: &[u8], object: &str, is_gone: bool) -> UnrestoredRef {
    UnrestoredRef { name: text_of(name), object: object.into(), is_gone, ..UnrestoredRef::default() }
}

/// The stash commits among `refs`, oldest first.
pub fn stashes(refs: &BTreeMap<GitName, String>) -> Vec<&String> {
    let older = refs.iter().rev().filter(|(name, _)| name.starts_with(OLDER_STASH.as_bytes()));
    older.map(|(_, commit)| commit).chain(refs.get(STASH)).collect()
}
