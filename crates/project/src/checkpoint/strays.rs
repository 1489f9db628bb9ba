//! The refs and stashes of a checkpoint that are gone or have moved, and that an undo does not bring back.

use std::collections::BTreeMap;

use super::saved::{History, OLDER_STASH, STASH};
use super::{Name, UnrestoredRef, text_of};

/// `now` holds the present refs. Stashes come oldest first, the order in which to store them again.
pub fn find(then: &History, now: &BTreeMap<Name, String>) -> Vec<UnrestoredRef> {
    let is_restored =
        |name: &Name| *name == then.branch || (name.starts_with(b"refs/heads/") && !now.contains_key(name));
    let refs = then.refs.iter().filter(|(name, _)| name.starts_with(b"refs/") && *name != STASH && !is_restored(name));
    let moved = refs.filter(|(name, object)| now.get(*name) != Some(object));
    let kept = stashes(now);
    let dropped = stashes(&then.refs).into_iter().filter(|commit| !kept.contains(commit));
    moved
        .map(|(name, object)| stray(name, object, !now.contains_key(name)))
        .chain(dropped.map(|commit| stray(STASH, commit, true)))
        .collect()
}

pub fn stray(name: &[u8], object: &str, is_gone: bool) -> UnrestoredRef {
    UnrestoredRef { name: text_of(name), object: object.into(), is_gone, is_only_in_store: false }
}

/// Oldest first.
pub fn stashes(refs: &BTreeMap<Name, String>) -> Vec<&String> {
    let older = refs.iter().rev().filter(|(name, _)| name.starts_with(OLDER_STASH.as_bytes()));
    older.map(|(_, commit)| commit).chain(refs.get(STASH)).collect()
}
