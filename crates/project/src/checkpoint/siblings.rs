//! Tells which refs the repository's other worktrees have moved. All worktrees share their branches, so a user or an
//! agent that commits in another one changes a snapshot of this one.

use std::path::PathBuf;

use super::names::{split, text_of};
use super::nofollow;
use super::store_git::Git;
use crate::git::{self, Repository};

const MAX_REFLOG_BYTES: u64 = 16 << 20;

/// For each worktree outside the project, the commits that its HEAD has been at, oldest first. A worktree inside the
/// project is a part of the project's own work.
pub struct Siblings(Vec<Vec<String>>);

impl Siblings {
    pub fn read(git: &Git) -> Self {
        let Some(repository) = &git.args.repository else { return Self(Vec::new()) };
        let is_inside = |git_dir: &PathBuf| {
            git::read_path_file(&git_dir.join("gitdir")).is_some_and(|it| git_dir.join(it).starts_with(&git.args.root))
        };
        let others = git_dirs(repository).into_iter().filter(|it| *it != repository.git_dir && !is_inside(it));
        let reflog = |git_dir: PathBuf| {
            let lines = nofollow::read(&git_dir.join("logs/HEAD"), MAX_REFLOG_BYTES);
            split(&lines, b'\n').filter_map(|line| split(line, b' ').nth(1).map(text_of)).collect()
        };
        Self(others.map(reflog).collect())
    }

    /// Whether a sibling has been at `now` since it was last at `then`. A box that sets a sibling's branch back to an
    /// earlier commit does not pass for that sibling.
    pub fn have_moved(&self, then: Option<&String>, now: Option<&String>) -> bool {
        self.0.iter().any(|reflog| {
            let last_at = |commit: Option<&String>| reflog.iter().rposition(|it| Some(it) == commit);
            last_at(now) > last_at(then)
        })
    }
}

/// Lists the git directories of all of a repository's worktrees.
pub fn git_dirs(repository: &Repository) -> Vec<PathBuf> {
    let linked = repository.common_dir.join("worktrees");
    let names = nofollow::list_folder(&linked).into_iter();
    names.map(|name| linked.join(name)).chain([repository.common_dir.clone()]).collect()
}
