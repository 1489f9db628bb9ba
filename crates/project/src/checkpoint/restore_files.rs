//! Decides which of a checkpoint's files an undo restores, and which it must leave alone.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use policy::LEVELS;

use super::names::{GitName, name_of, path_of, text_of};
use super::snapshot::{PathSet, Snapshot};
use super::store_git::{Git, TreeChange};
use super::store_index::ignored_files;
use super::tasks::UndoResult;
use super::write_files::{self, Written};
use super::{escaping, nofollow};

/// Changes the project's files from the state `now` to `target`. A failure on one file does not stop the others.
pub fn restore(git: &Git, now: &Snapshot, target: &Snapshot) -> io::Result<UndoResult> {
    let mut restored = UndoResult::default();
    let changes = plan(git, now, target, &mut restored)?;
    let Written { written, removed, failures } = write_files::change(git, &changes, &target.modes)?;
    let shown = |name: &GitName| {
        let file = path_of(name);
        let gone = file.ancestors().skip(1).take_while(|folder| nofollow::kind(&git.args.root.join(folder)).is_none());
        gone.last().map_or_else(|| file.display().to_string(), |folder| format!("{}/", folder.display()))
    };
    let removed_paths = Vec::from_iter(removed.iter().map(shown).collect::<BTreeSet<_>>());
    Ok(UndoResult { removed: removed.len() as u64, removed_paths, written, failures, ..restored })
}

/// Returns the changes to make. It records in `restored` the paths that it leaves alone.
fn plan(git: &Git, now: &Snapshot, target: &Snapshot, restored: &mut UndoResult) -> io::Result<Vec<TreeChange>> {
    let changes = git.diff_trees(&now.files, &target.files)?;
    let extra: Vec<GitName> = changes.iter().filter(|it| it.entry.is_none()).map(|it| it.name.clone()).collect();
    let ignored = ignored_files(git, &extra, &git.scratch_file("earlier-ignore", &target.ignore)?)?;
    let [hidden, read_only, writable] =
        [&git.args.hidden, &git.args.read_only, &git.args.writable].map(|it| PathSet::of(it));
    let (mut planned, mut guarded) = (Vec::new(), BTreeSet::new());
    let nested = nested(git, now, target, extra.iter().filter(|name| !ignored.contains(*name)));
    let mut inaccessible = BTreeSet::new();
    for change in changes {
        let name = &change.name;
        if ignored.contains(name) || target.left_out.covers(name) {
            continue;
        }
        if let Some(above) = hidden.covering(name).or(nested.covering(name)) {
            inaccessible.extend(change.entry.is_some().then(|| above.to_vec()));
            continue;
        }
        let guard =
            read_only.covering(name).map(<[u8]>::to_vec).or_else(|| guarded_path(git, name).filter(|_| change.is_new));
        match guard.filter(|guard| !writable.0.contains(guard) && !writable.0.contains(name)) {
            Some(guard) => drop(guarded.insert(guard)),
            None => planned.push(change),
        }
    }
    restored.read_only = guarded.iter().map(|name| text_of(name)).collect();
    restored.inaccessible = inaccessible.iter().map(|name| text_of(name)).collect();
    restored.nested = nested.0.difference(&inaccessible).map(|name| text_of(name)).collect();
    let newly_hidden = hidden.0.difference(&inaccessible).filter(|name| !target.left_out.covers(name));
    restored.hidden =
        newly_hidden.filter(|name| nofollow::kind(&git.full_path(name)).is_some()).map(|it| text_of(it)).collect();
    Ok(planned)
}

/// Finds the folders that an undo must leave alone: linked worktrees, and repositories in new folders. `extra` lists
/// the files that `target` lacks. A `.git` in a folder that `target` has is ignored, because otherwise a box could
/// keep its changes from an undo by creating one.
fn nested<'a>(git: &Git, now: &Snapshot, target: &Snapshot, extra: impl Iterator<Item = &'a GitName>) -> PathSet {
    let folders: BTreeSet<&Path> = extra.flat_map(|name| path_of(name).ancestors().skip(1)).collect();
    let is_new_repository = |folder: &GitName| {
        let saved = [target.files.as_bytes(), b":", &escaping::escape(folder, false)].concat();
        nofollow::kind(&git.full_path(folder).join(".git")).is_some()
            && git.store("rev-parse -q --verify").arg(path_of(&saved)).bytes().is_err()
    };
    let linked = now.left_out.0.iter().filter(|name| nofollow::is_linked_worktree(&git.full_path(name))).cloned();
    folders.into_iter().map(name_of).filter(|name| !name.is_empty()).filter(is_new_repository).chain(linked).collect()
}

/// Returns the guarded path that creating `name` would create: either `name` itself, or a folder above it.
fn guarded_path(git: &Git, name: &[u8]) -> Option<GitName> {
    let path = path_of(name);
    let folders = path.ancestors().skip(1).filter(|folder| folder.iter().count() < LEVELS);
    let is_walked = |folder: &&Path| !folder.iter().any(|name| git.args.is_skipped(name));
    let mut guarded =
        folders.filter(is_walked).flat_map(|folder| git.args.guarded_names.iter().map(|name| folder.join(name)));
    guarded.find(|guarded| path.starts_with(guarded)).map(|guarded| name_of(&guarded))
}
