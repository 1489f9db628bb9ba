//! Works out what advice a notice can give, so that it suggests only flags that would help.

use std::path::{Path, PathBuf};

use policy::{Guarded, PROJECT_FILE};
use sys::disk;

use super::judge::Judge;
use crate::git::is_git_dir;

/// How the user could let the box change a guarded file in a later run.
pub struct LiftHint {
    /// The path to give to `--rw`. For a file in a guarded folder, such as a git hook, it is that folder.
    pub guarded_path: PathBuf,
    /// Whether `--guards git` would lift the guard too.
    pub guards_git_helps: bool,
}

impl LiftHint {
    pub fn new(judge: &Judge, path: &Path) -> Self {
        let Judge { guards, files, never_known, .. } = judge;
        let is_guarded_whole = |above: &&Path| {
            matches!(guards.named(above, files), Some(Guarded::File | Guarded::Hooks))
                || above.ends_with("hooks") && above.parent().is_some_and(is_git_dir)
        };
        let guarded_path = path.ancestors().filter(is_guarded_whole).last().unwrap_or(path);
        // `--guards git` lifts only the guards that come from the list of names. It keeps those on git's own files,
        // which have no listed name, on the project's configuration, and on what is guarded by its full path.
        let is_always_guarded = path.ends_with(PROJECT_FILE)
            || path.ancestors().any(|above| guards.paths.contains_key(above) || never_known.contains(above));
        let guards_git_helps = !is_always_guarded && guards.named(guarded_path, files).is_some();
        Self { guarded_path: guarded_path.to_owned(), guards_git_helps }
    }
}

/// Returns whether `folder` is the user's home or contains it. No notice should suggest granting such a folder.
pub fn contains_home(folder: &Path) -> bool {
    std::env::home_dir().is_some_and(|home| disk::resolve(&home).real.starts_with(folder))
}
