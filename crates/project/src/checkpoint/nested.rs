//! Finds the repositories inside a project: its submodules, and other checkouts that are not ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use super::names::{GitName, in_folder, name_of};
use super::nofollow;
use super::project_repo::{Depth, ProjectRepo};
use super::snapshot::{PathSet, RepoState, Snapshot};
use super::store_git::Git;
use super::store_index::{ignored_files, is_safe_path};
use crate::git::Repository;

/// A box can make any number of repositories, and each takes several git commands to save.
const MAX_REPOSITORIES: usize = 1000;

/// The nested repositories of a snapshot that is being taken.
#[derive(Default)]
pub struct Nested {
    pub repos: BTreeMap<GitName, RepoState>,
    /// The files that they track, although the project's rules ignore them.
    pub tracked_ignored: Vec<GitName>,
    /// The `.git` of each repository that could not be saved.
    pub unsaved: Vec<GitName>,
}

/// What [`save`] needs to know about the rest of the snapshot.
pub struct Context<'a> {
    pub depth: Depth,
    /// The newest checkpoint, whose objects need no copying.
    pub last: Option<&'a Snapshot>,
    /// A snapshot whose repositories are looked for even if their worktree is gone.
    pub earlier: Option<&'a Snapshot>,
    pub left_out: &'a PathSet,
    /// The file with the project's ignore rules.
    pub rules: &'a Path,
}

/// Saves each repository whose worktree is one of `names` or a folder above one.
pub fn save<'a>(git: &Git, names: impl Iterator<Item = &'a [u8]>, context: &Context<'_>) -> io::Result<Nested> {
    let mut folders: BTreeSet<&[u8]> = [b"".as_slice()].into();
    for name in names {
        let ends = (0..name.len()).rev().filter(|&end| name[end] == b'/');
        let _ = ends.map(|end| &name[..end]).all(|folder| folders.insert(folder));
    }
    let earlier = context.earlier.map(|earlier| &earlier.nested);
    let mut waiting: BTreeSet<GitName> = folders.into_iter().map(<[u8]>::to_vec).collect();
    waiting.extend(earlier.into_iter().flat_map(|earlier| earlier.keys().cloned()));
    let mut nested = Nested::default();
    while let Some(path) = waiting.pop_first() {
        let recorded = earlier.and_then(|earlier| location(git, &path, earlier.get(&path)?));
        let has_dot_git = || git.full_path(&path).join(".git").symlink_metadata().is_ok();
        if !(recorded.is_some() || has_dot_git()) || !is_safe_path(git, &path) || context.left_out.covers(&path) {
            continue;
        }
        let candidates = recorded.into_iter().chain(at(git, &path)).filter(|_| nested.repos.len() < MAX_REPOSITORIES);
        let Some(project) = candidates.flat_map(|it| ProjectRepo::open_at(git, it)).flatten().next() else {
            nested.unsaved.extend(has_dot_git().then(|| in_folder(&path, b".git")));
            continue;
        };
        let last = context.last.and_then(|last| last.nested.get(&path)).cloned().unwrap_or_default();
        let git_dir = relative_to_root(git, &project.repository.git_dir);
        let repo = RepoState { git_dir, ..project.save(&last, context.depth)? };
        let tracked: Vec<GitName> = project.tracked_files().iter().map(|name| in_folder(&path, name)).collect();
        let ignored = ignored_files(git, &tracked, context.rules)?;
        // One of them may be a submodule, which no saved file leads to.
        waiting.extend(ignored.iter().filter(|name| name.len() > path.len()).cloned());
        nested.tracked_ignored.extend(ignored);
        nested.repos.insert(path, repo);
    }
    Ok(nested)
}

/// Returns the repository whose worktree is at `path` now. A box can write any path into a `.git` file, so such a file
/// counts only if it leads to where git keeps the project's submodules.
pub fn at(git: &Git, path: &[u8]) -> Option<Repository> {
    if path.is_empty() {
        return git.args.repository.clone();
    }
    let root = git.full_path(path);
    let git_dir = match root.join(".git") {
        dot_git if nofollow::is_folder(&dot_git) => dot_git,
        _ => root.join(nofollow::gitfile_target(&root)?).canonicalize().ok().filter(|it| is_submodules(git, it))?,
    };
    Some(Repository { root, common_dir: git_dir.clone(), git_dir })
}

fn is_submodules(git: &Git, git_dir: &Path) -> bool {
    let tops = [&git.args.root].into_iter().chain(git.args.repository.iter().map(|it| &it.common_dir));
    tops.flat_map(|top| git_dir.strip_prefix(top)).any(|rest| rest.iter().any(|name| name == "modules"))
}

/// Returns where a snapshot's repository at `path` belongs, whether or not it is there now.
pub fn location(git: &Git, path: &[u8], repo: &RepoState) -> Option<Repository> {
    if path.is_empty() {
        return git.args.repository.clone();
    }
    let git_dir = git.full_path(&repo.git_dir);
    Some(Repository { root: git.full_path(path), common_dir: git_dir.clone(), git_dir })
}

/// Returns `path` relative to the project's root, or as it is if it lies elsewhere.
pub fn relative_to_root(git: &Git, path: &Path) -> GitName {
    name_of(path.strip_prefix(&git.args.root).unwrap_or(path))
}

/// Returns the path that leads from the folder `from` to `to`. Both are absolute and contain no link.
pub fn relative_path(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(shared).map(|_| "..".as_ref()).chain(to.iter().skip(shared)).collect()
}
