//! Makes, compares and applies private copies of a project. docs/copies.md describes what the user sees.
//!
//! A copy has a checkpoint store of its own, whose first snapshot is the copy as it was made. Applying the copy is a
//! three-way merge of that snapshot, the copy now and the project now. The project is then changed to the result in the
//! same way as an undo changes it, after a checkpoint that takes the apply back.
//!
//! - `make` fills the copy's folder. `plan` and `git_dir` decide what goes there, and `files` copies it.
//! - `changes` saves the copy's present state, and says how that differs from its start.
//! - `merge` works out the result, with `commits` for history and `branch` for `--branch`. `review` finds the paths that
//!   may not change, or that need the user's trust.
//! - `apply` changes the project.
//! - `loop_branch` takes the commits of a parallel loop's copies onto one branch.

mod apply;
mod branch;
mod changes;
mod commits;
mod files;
mod git_dir;
pub mod loop_branch;
mod make;
mod merge;
mod plan;
mod review;
mod trees;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use policy::Wildcard;
use serde::{Deserialize, Serialize};

pub(super) use self::apply::apply;
pub(super) use self::changes::{advance, save};
pub(super) use self::make::make;
pub(super) use self::merge::merge;
use super::store_git::Git;
use super::{ChangeSummary, HelperArgs, nofollow};
use crate::git::Repository;
use crate::records::stored;

/// The names in a copy's folder.
pub const FILES: &str = "files";
pub const STORE: &str = "checkpoints";
pub const HOME: &str = "home";
/// The parts of a project's state that a copy starts with, besides the home.
pub const SETTINGS: [&str; 3] = ["agents", "git", "fixtures.json"];

/// The folder with the files of the copy in `copy`. If they are kept elsewhere, [`FILES`] is a link to them. No box can
/// change that link.
pub fn files_folder(copy: &Path) -> PathBuf {
    std::fs::read_link(copy.join(FILES)).unwrap_or_else(|_| copy.join(FILES))
}

/// The upper folder of the overlay for [`FILES`] or [`HOME`]. Its work folder is beside it.
pub fn upper_folder(copy: &Path, part: &str) -> PathBuf {
    copy.join("overlays").join(part).join("upper")
}

/// The copy's repository. A copy starts with a `.git` folder, so a `.git` file is the box's, and is not followed.
pub fn repository(files: &Path) -> Option<Repository> {
    let git_dir = files.join(".git");
    nofollow::is_folder(&git_dir).then(|| Repository { root: files.to_owned(), common_dir: git_dir.clone(), git_dir })
}

#[derive(Serialize, Deserialize)]
pub struct CopyOptions {
    /// Those of [`FILES`] and [`HOME`] whose large folders can be overlays.
    pub can_overlay: Vec<String>,
    /// Set if the box will see the copy at a path of its own. It matches the generated files in which the project's path
    /// is then replaced by the copy's.
    pub relocated: Option<Vec<Wildcard>>,
}

/// The folders that were left empty, for an overlay to be mounted on them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Overlays {
    pub files: Vec<String>,
    pub home: Vec<String>,
}

impl Overlays {
    /// Whether `path`, which is relative to the project's root, is in one of the project's overlaid folders.
    pub fn covers(&self, path: &Path) -> bool {
        self.files.iter().any(|folder| path.starts_with(folder))
    }
}

#[derive(Serialize, Deserialize)]
pub struct MadeCopy {
    pub overlays: Overlays,
    /// The paths that were left out because they are hidden or denied.
    #[serde(with = "stored::paths")]
    pub hidden: BTreeSet<PathBuf>,
    pub changes: CopyChanges,
}

/// How a copy differs from its start.
#[derive(Default, Serialize, Deserialize)]
pub struct CopyChanges {
    pub changed: Vec<String>,
    pub deleted: Vec<String>,
    /// The new commits that are checked out, in the project's repository and in those inside it.
    pub commits: u64,
    /// Whether some HEAD is at another commit, which need not be a new one.
    pub has_moved: bool,
    /// The other branches and the stashes that have new commits.
    pub branches: Vec<String>,
    /// The work that no apply can bring, each described in a few words.
    pub leftovers: Vec<String>,
    /// The ignored folders. A change in one can't change this result.
    pub ignored_folders: Vec<String>,
    /// The files that have changed since the copy was last saved.
    pub recent: Vec<String>,
    /// It changes whenever the copy's files or refs do.
    pub digest: String,
}

#[derive(Serialize, Deserialize)]
pub struct MergeOptions {
    /// The copy's name, for the names of branches and the messages of commits.
    pub name: String,
    /// With this, the result only adds a branch of that name.
    pub branch: Option<String>,
    /// What earlier applies of this copy were about to do. They may have been killed before they could remove it.
    pub applied: Vec<AppliedCommits>,
}

/// Says that the copy's commits up to `copy_head` have become those up to `project_head`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AppliedCommits {
    pub copy_head: String,
    pub project_head: String,
}

/// What applying a copy would do.
#[derive(Default, Serialize, Deserialize)]
pub struct ApplyPlan {
    /// Why it can't be done. If there is any reason, the other fields are incomplete.
    pub conflicts: Vec<String>,
    /// The guarded paths that would change.
    #[serde(with = "stored::paths")]
    pub guarded: BTreeSet<PathBuf>,
    pub changes: ChangeSummary,
    /// The files that would gain text that looks like an access token.
    pub tokens: Vec<String>,
    /// The branches that would be made for the copy's other branches and its stashes.
    pub new_branches: Vec<String>,
    pub applied: Vec<AppliedCommits>,
}

/// Opens the copy's own store, with the copy's files as the project.
fn open_copy(git: &Git) -> io::Result<Git> {
    let root = files_folder(folder(git)?);
    let HelperArgs { git: program, excludes, skipped_folders, .. } = git.args.clone();
    let (store, repository) = (folder(git)?.join(STORE), repository(&root));
    let args = HelperArgs { git: program, store, root, repository, excludes, skipped_folders, ..HelperArgs::default() };
    Git::open(args, git.user_umask)
}

fn folder(git: &Git) -> io::Result<&Path> {
    git.args.copy.as_deref().ok_or_else(|| io::Error::other("no copy was named"))
}
