//! Which files the host runs unasked, and where to look for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::SystemTime;

use super::Wildcard;

/// What a guarded path is to the host. It decides which contents are harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarded {
    /// Any content may run.
    File,
    GitConfig,
    /// A folder of git hooks.
    Hooks,
    /// A `.git` file.
    Pointer,
    /// A linked worktree's `commondir`.
    CommonDir,
    /// A linked worktree's `gitdir`, which points back at its `.git` file.
    BackPointer,
}

/// The relative values of `core.hooksPath`, which name a folder in each worktree. Each comes with the git directory
/// whose configuration has it, or with none if it is the user's.
pub type RelativeHooks = BTreeSet<(Option<PathBuf>, PathBuf)>;

#[derive(Default)]
pub struct Guards {
    /// Where the walk starts.
    pub roots: BTreeSet<PathBuf>,
    /// Folders that it does not enter.
    pub skip: Vec<Wildcard>,
    /// Folders that it takes for secrets.
    pub secret_folders: Vec<Wildcard>,
    /// Relative paths that are guarded in every folder of the walk.
    pub names: Vec<PathBuf>,
    /// Paths that are guarded wherever they are, whether or not they exist.
    pub paths: BTreeMap<PathBuf, Guarded>,
    /// Git directories that the walk may not come by.
    pub git_dirs: BTreeSet<PathBuf>,
    pub relative_hooks: RelativeHooks,
    /// Git keys that make the host run nothing.
    pub inert: Vec<Wildcard>,
    /// The guarded and hidden paths that were there before the box started.
    pub existing: BTreeSet<PathBuf>,
    /// Those of them that are folders of git hooks.
    pub existing_hooks: BTreeSet<PathBuf>,
    /// The worktrees that were there, but for one that holds the home, which no run takes for its project.
    pub existing_worktrees: BTreeSet<PathBuf>,
    /// When the search for them began.
    pub searched: Option<SystemTime>,
}
