//! Where a relative `core.hooksPath` leads: to another folder in each worktree, also in one that a box has made.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use policy::{Guarded, RelativeHooks};
use sys::disk;

use super::Scan;
use crate::git;

impl Scan<'_> {
    /// The folders that `values` name in the worktrees and bare repositories found so far.
    pub fn hook_folders(&self, values: &RelativeHooks) -> Vec<PathBuf> {
        if values.is_empty() {
            return Vec::new();
        }
        // Git keeps a way to each linked worktree, however deep it lies.
        let back_pointers = self.found.iter().filter(|(_, found)| found.what == Guarded::BackPointer);
        let linked = back_pointers.filter_map(|(path, _)| {
            let pointer = disk::resolve(&path.parent()?.join(git::named_in(path)?));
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

/// Without `.` and `..`, and without following a link: the search for the result stops at one.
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
