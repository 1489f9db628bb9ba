//! Shows, accepts and discards held changes, for `ralph-box trust`. It is safe to use while a box is running.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use policy::Guarded;
use rustix::fs::RenameFlags;
use sys::disk;

use super::mirror::{Mirror, digest, digest_of};
use super::tree::{self, Change, Node};
use super::{Error, originals, quarantine};
use crate::records::Records;
use crate::records::copies::{GuardedPath, Notes};

/// The limit on the trusted changes that one slot remembers. Beyond it, the oldest are forgotten.
const MAX_TRUSTED: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Only names each change, which does not count as having printed it.
    List,
    /// Prints each change.
    Show,
    /// Accepts the changes that have been printed before, and prints the rest.
    AcceptShown,
    /// Prints each change and accepts it.
    Accept,
    /// Drops each change, so that the box has the host's version again.
    Discard,
}

/// What was done with one held change.
pub struct Reviewed {
    pub path: PathBuf,
    pub action: Action,
    /// The lines of its diff. It is empty if the change is not to be printed.
    pub diff: Vec<String>,
    /// Whether the file is an agent's private settings, which are accepted only if the user gives their path.
    pub is_private: bool,
}

/// Applies `action` to each held change at or beneath one of `paths`.
pub fn review(
    records: &Records,
    private_settings: &[PathBuf],
    paths: &[PathBuf],
    action: Action,
) -> Result<Vec<Reviewed>, Error> {
    let mut all = Vec::new();
    let overlaps = |guarded: &Path| paths.iter().any(|path| guarded.starts_with(path) || path.starts_with(guarded));
    let mut guarded_paths = records.marked_paths(overlaps);
    guarded_paths.sort_by(|one, other| one.path.cmp(&other.path));
    for guarded in guarded_paths {
        let path = guarded.path.clone();
        let mirror = Mirror::open_alone(records, guarded);
        let reviewed = mirror.and_then(|mut it| review_path(&mut it, private_settings, paths, action, &mut all));
        reviewed.map_err(|cause| Error::Review { path, cause })?;
    }
    Ok(all)
}

/// Applies `action` to the chosen changes within one guarded path, and adds the results to `all`.
fn review_path(
    mirror: &mut Mirror,
    private_settings: &[PathBuf],
    paths: &[PathBuf],
    action: Action,
    all: &mut Vec<Reviewed>,
) -> io::Result<()> {
    let is_chosen = |path: &Path| paths.iter().any(|chosen| path.starts_with(chosen));
    let is_whole = is_chosen(&mirror.guarded.path);
    // A copy that is too large to read must still be discardable. Empty it, so that the pull below refills it.
    if action == Action::Discard && is_whole && mirror.read(&mirror.slot.copy()).is_err() {
        tree::empty(&mirror.slot.copy());
        (!mirror.guarded.is_folder).then(|| mirror.write_copy("".as_ref(), Some(&Node::empty_file()))).transpose()?;
        mirror.record.base.clear();
        all.push(Reviewed { path: mirror.guarded.path.clone(), action, diff: Vec::new(), is_private: false });
    }
    let pulled = mirror.pull()?;
    let is_removed = mirror.is_parked_file();
    let mut still_held = Vec::new();
    for change in pulled.changes.clone() {
        let path = mirror.path_of(&change);
        let is_private = private_settings.iter().any(|name| path.ends_with(name));
        // The digest covers both versions, so a change is printed again if either side has changed since.
        let shown = digest_of(&(digest(&change), change.old.as_ref().map(Node::version)));
        let action = match action {
            _ if !is_chosen(&path) || change.new == Some(Node::Other) && action != Action::Discard => None,
            // Do not list a folder by itself. It is created on the host when a file in it is accepted.
            Action::Show | Action::AcceptShown if change.is_only_a_folder() => None,
            Action::AcceptShown if is_private || !mirror.record.notes.shown.contains(&shown) => Some(Action::Show),
            Action::Accept if is_private && !paths.contains(&path) => Some(Action::Show),
            action => Some(action),
        };
        match action {
            Some(Action::Accept | Action::AcceptShown) => accept(mirror, &change, is_removed)?,
            Some(Action::Discard) => discard(mirror, &change, is_removed)?,
            Some(Action::Show) => {
                mirror.record.notes.shown.insert(shown);
                still_held.push(change.clone());
            }
            Some(Action::List) | None => still_held.push(change.clone()),
        }
        if let Some(action) = action.filter(|_| !change.is_only_a_folder()) {
            let diff = if matches!(action, Action::Show | Action::Accept) { diff(&change) } else { Vec::new() };
            all.push(Reviewed { path, action, diff, is_private });
        }
    }
    if action == Action::Discard {
        let new_folders = pulled.changes.iter().rev().filter(|it| it.old.is_none() && is_chosen(&mirror.path_of(it)));
        new_folders.into_iter().try_for_each(|change| mirror.write_copy(&change.relative, None))?;
    }
    let has_held_change = !mirror.held_versions(&still_held).is_empty();
    if !has_held_change {
        mirror.record.notes.shown.clear();
    }
    mirror.save(has_held_change)
}

/// Gives the host one held change, and removes the quarantined files that have the same content.
fn accept(mirror: &mut Mirror, change: &Change, is_removed: bool) -> io::Result<()> {
    // Record the trust before writing the file, so that the guards of a running box do not revert it.
    let keys = mirror.changed_keys(change).unwrap_or_default();
    let digests = keys.iter().map(|key| digest_of(&key)).chain([digest(change)]);
    remember(&mut mirror.record.notes, digests);
    mirror.save(true)?;
    if is_removed {
        return mirror.forget();
    }
    mirror.push(change)?;
    let path = mirror.path_of(change);
    for copy in quarantine::quarantined_copies(&path).collect::<Vec<_>>() {
        if tree::read_node(&copy).is_ok_and(|node| node == change.new) {
            let _ = disk::remove(&copy);
        }
    }
    Ok(())
}

/// Resets one file of the copy to the host's version. A quarantined file is kept, since it may be the user's own work.
fn discard(mirror: &mut Mirror, change: &Change, is_removed: bool) -> io::Result<()> {
    if is_removed {
        mirror.unpark()?;
    }
    match &change.old {
        None if !mirror.guarded.is_folder => mirror.forget(),
        old => mirror.write_copy(&change.relative, old.as_ref()),
    }
}

/// Records `digests` as trusted now.
fn remember(notes: &mut Notes, digests: impl Iterator<Item = String>) {
    notes.trusted.extend(digests.map(|digest| (digest, SystemTime::now())));
    let mut times: Vec<SystemTime> = notes.trusted.values().copied().collect();
    times.sort_unstable();
    if let Some(&oldest) = times.iter().rev().nth(MAX_TRUSTED) {
        notes.trusted.retain(|_, time| *time > oldest);
    }
}

/// Renames the newest quarantined file of `path` back, and records it as trusted. This is for paths that have no held
/// change: a link, a pointer, or a file for which the store had no room.
pub fn take_quarantined(records: &Records, path: &Path) -> Result<Option<Reviewed>, Error> {
    let copies = quarantine::quarantined_copies(path);
    let Some(copy) = copies.last().filter(|_| disk::kind(path).is_none_or(|kind| kind == disk::FileType::Symlink))
    else {
        return Ok(None);
    };
    let restore = || -> io::Result<Option<Reviewed>> {
        let Some(node) = tree::read_node(&copy)?.filter(|node| matches!(node, Node::File { .. } | Node::Link(_)))
        else {
            return Ok(None);
        };
        let change = Change { relative: PathBuf::new(), old: None, new: Some(node) };
        let guarded = GuardedPath { path: path.to_owned(), what: Guarded::File, is_folder: false };
        let mut mirror = Mirror::open_alone(records, guarded)?;
        remember(&mut mirror.record.notes, [digest(&change)].into_iter());
        mirror.save(false)?;
        disk::rename(&copy, path, RenameFlags::empty())?;
        Ok(Some(Reviewed { path: path.to_owned(), action: Action::Accept, diff: diff(&change), is_private: false }))
    };
    restore().map_err(|cause| Error::Review { path: path.to_owned(), cause })
}

/// Shows what a crashed run left at `path`. With [`Action::Discard`], it quarantines that instead, and restores the
/// earlier version if the run's `originals` folder has one.
pub fn leftover(originals: Option<PathBuf>, path: &Path, action: Action) -> Result<Vec<Reviewed>, Error> {
    let review = || -> io::Result<Vec<Reviewed>> {
        let changes = tree::changes(&original_of(originals.as_deref(), path)?, &originals::read_whole(path)?);
        let reviewed = changes.iter().filter(|change| !change.is_only_a_folder()).map(|change| {
            let diff = if action == Action::Show { diff(change) } else { Vec::new() };
            Reviewed { path: tree::join(path, &change.relative), action, diff, is_private: false }
        });
        Ok(reviewed.collect())
    };
    let reviewed = review().map_err(|cause| Error::Review { path: path.to_owned(), cause })?;
    (action == Action::Discard).then(|| set_aside(originals.as_deref(), path)).transpose()?;
    Ok(reviewed)
}

/// Quarantines what a crashed run left at `path` without reading it, and restores any original. Returns the quarantined
/// path.
pub fn set_aside(originals: Option<&Path>, path: &Path) -> Result<Option<PathBuf>, Error> {
    let set_aside = || {
        let original = original_of(originals, path)?;
        let copy = disk::kind(path).map(|_| quarantine::rename(path, path)).transpose()?;
        tree::write_all(path, &original).map(|()| copy)
    };
    set_aside().map_err(|cause| Error::PutBack { path: path.to_owned(), cause })
}

fn original_of(originals: Option<&Path>, path: &Path) -> io::Result<tree::Tree> {
    let original = originals.map(|folder| originals::read_whole(&originals::original_in(folder, path)));
    original.transpose().map(Option::unwrap_or_default)
}

/// Returns the lines of a unified diff, without the file names at its top.
fn diff(change: &Change) -> Vec<String> {
    let text = |node: &Option<Node>| match node {
        Some(Node::File { content, .. }) => String::from_utf8_lossy(content).into_owned(),
        Some(Node::Link(target)) => format!("a link to {}\n", target.display()),
        _ => String::new(),
    };
    let kind = |node: &Option<Node>| match node {
        None => "absent",
        Some(Node::Link(_)) => "a link",
        Some(Node::Folder) => "a folder",
        Some(node) if node.is_executable() => "an executable file",
        Some(_) => "a file",
    };
    let kinds = (kind(&change.old) != kind(&change.new))
        .then(|| format!("was {}, now {}", kind(&change.old), kind(&change.new)));
    let (old, new) = (text(&change.old), text(&change.new));
    let deadline = std::time::Duration::from_secs(1);
    let hunks = similar::TextDiff::configure().timeout(deadline).diff_lines(&old, &new).unified_diff().to_string();
    kinds.into_iter().chain(hunks.split_terminator('\n').map(str::to_owned)).collect()
}
