//! Notes what a project has but a checkpoint can't hold, so that an undo can say what is gone for good.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::names::{GitName, path_of};
use super::snapshot::Snapshot;
use super::store_git::Git;
use super::{nested, nofollow};

/// The folders of a git directory whose content is not saved, apart from the submodules that are checked out.
const UNSAVED_FOLDERS: [&str; 3] = ["lfs/objects", "worktrees", "modules"];

/// Lists the hidden files, the linked worktrees, and the unsaved parts of each git directory.
pub fn list(git: &Git, snapshot: &Snapshot) -> BTreeSet<GitName> {
    let mut paths: Vec<PathBuf> = snapshot.left_out.0.iter().map(|name| git.full_path(name)).collect();
    for repository in snapshot.repos().filter_map(|(path, repo)| nested::location(git, path, repo)) {
        for folder in UNSAVED_FOLDERS.map(|name| repository.common_dir.join(name)) {
            paths.extend(nofollow::list_folder(&folder).into_iter().map(|name| folder.join(name)));
        }
    }
    paths.iter().filter(|path| exists(path)).map(|path| nested::relative_to_root(git, path)).collect()
}

/// Returns those of `names` that are gone. If a whole folder is gone, it is listed in place of what it held.
pub fn gone<'a>(git: &Git, names: impl Iterator<Item = &'a GitName>) -> Vec<String> {
    let topmost =
        |name: &'a GitName| path_of(name).ancestors().take_while(|it| !exists(&git.args.root.join(it))).last();
    let gone: BTreeSet<&Path> = names.filter_map(topmost).collect();
    gone.iter().map(|path| path.display().to_string()).collect()
}

/// Lists the ignored paths that are gone, apart from dependency and build folders, which can be made again.
pub fn gone_ignored(git: &Git, target: &Snapshot) -> Vec<String> {
    let is_skipped = |name: &&GitName| path_of(name).iter().any(|part| git.args.is_skipped(part));
    gone(git, target.ignored.iter().filter(|name| !is_skipped(name) && !target.left_out.covers(name)))
}

/// A path that can't be reached, such as one in a hidden folder, may still exist.
fn exists(path: &Path) -> bool {
    !rustix::fs::lstat(path).is_err_and(sys::disk::means_absent)
}
