//! Finds the folders that a relative `core.hooksPath` names. It names a different folder in each worktree, including
//! any worktree that a box has made.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use policy::{Guarded, RelativeHooks};
use sys::disk;

use super::Scan;
use crate::git;

impl Scan<'_> {
    /// Returns the folders that `values` name in the worktrees and bare repositories found so far.
    pub fn hook_folders(&self, values: &RelativeHooks) -> Vec<PathBuf> {
        if values.is_empty() {
            return Vec::new();
        }
        // A linked worktree may lie deeper than the walk goes, so find it through its `gitdir` file.
        let back_pointers = self.found.iter().filter(|(_, found)| found.what == Guarded::BackPointer);
        let linked = back_pointers.filter_map(|(path, _)| {
            let pointer = disk::resolve(&path.parent()?.join(git::read_path_file(path)?));
            pointer.kind.and(pointer.real.parent().map(Path::to_owned))
        });
        let worktrees = self.worktrees.iter().cloned().chain(linked).map(|root| (git::common_dir_of(&root), root));
        let is_bare = |git_dir: &&PathBuf| git_dir.iter().all(|part| part != ".git");
        let bare = self.git_dirs.iter().filter(is_bare).map(|git_dir| (git_dir.clone(), git_dir.clone()));
        let owners: BTreeMap<PathBuf, PathBuf> = worktrees.chain(bare).map(|(owner, start)| (start, owner)).collect();
        let mut folders = Vec::new();
        for (start, owner) in &owners {
            let own = values.iter().filter(|(holder, _)| holder.as_ref().is_none_or(|holder| holder == owner));
            folders.extend(own.map(|(_, value)| join(start, value)));
        }
        folders
    }

    pub(super) fn look_for_relative_hooks(&mut self) {
        for folder in self.hook_folders(&self.guards.relative_hooks) {
            self.look_for(&folder, Guarded::Hooks);
        }
    }
}

/// Joins `value` to `start`, and resolves `.` and `..` as text. No link is followed here. The scan stops at any link on
/// the resulting path, and records it.
pub(super) fn join(start: &Path, value: &Path) -> PathBuf {
    let mut path = start.to_owned();
    for part in value.components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            Component::CurDir => {}
            name => path.push(name),
        }
    }
    path
}
