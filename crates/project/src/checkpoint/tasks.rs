//! The tasks that the launcher can give the checkpoint helper, and their results. Both are sent as JSON.

use serde::{Deserialize, Serialize};

use super::copy::loop_branch::{BranchAction, LoopBranch};
use super::copy::{CopyOptions, MergeOptions};

/// As the first argument, this makes the binary act as the checkpoint helper.
pub const FLAG: &str = "--checkpoint-task";

/// The numbers are checkpoint ids. `last` is the newest checkpoint, whose objects need not be copied again.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Saves the project as checkpoint `id`, and compares it with the checkpoint `since`. It returns a [`Taken`].
    Take { id: u32, last: Option<u32>, since: Option<u32> },
    /// Returns a [`ChangeSummary`] of two checkpoints, and the files that gained text that looks like an access token.
    Compare { from: u32, to: u32 },
    /// Compares the project with a checkpoint. It returns a [`DiffResult`], followed by the patch.
    Diff { from: u32, last: Option<u32>, as_stat: bool },
    /// Like `Diff`, for two checkpoints.
    DiffBetween { from: u32, to: u32, as_stat: bool },
    /// The first half of an undo: takes a checkpoint that includes every file that restoring `target` would overwrite.
    /// It returns the git config files that are lost.
    Prepare { id: u32, last: Option<u32>, target: u32 },
    /// The second half of an undo: changes the project from `from`, which `Prepare` has just taken, to `target`.
    Restore { from: u32, target: u32 },
    /// Removes the checkpoints that are not in `keep`, and packs the store.
    Pack { keep: Vec<u32> },
    /// Makes a private copy of the project, and returns a [`MadeCopy`](super::copy::MadeCopy).
    MakeCopy(CopyOptions),
    /// Saves a copy's present state in its own store. It returns a [`CopyChanges`](super::copy::CopyChanges), followed
    /// by the patch if `as_stat` is set.
    SaveCopy { as_stat: Option<bool> },
    /// Makes a copy's present state its start, once it has been applied and is still kept.
    AdvanceCopy,
    /// The first half of an apply: saves the project as checkpoint `id`, and works out what it is to become. It returns
    /// an [`ApplyPlan`](super::copy::ApplyPlan), followed by the patch of the guarded files.
    Merge { id: u32, last: Option<u32>, options: MergeOptions },
    /// The second half of an apply: changes the project from `from`, which `Merge` has just taken. It returns the
    /// failures, and if there are any, it has changed nothing.
    Apply { from: u32 },
    /// Works on a parallel loop's branch.
    Branch(LoopBranch, BranchAction),
}

impl Task {
    /// Names the task in an error message, after the word "cannot".
    pub fn description(&self) -> &'static str {
        match self {
            Self::Take { .. } | Self::Prepare { .. } => "take a checkpoint",
            Self::Compare { .. } | Self::Diff { .. } | Self::DiffBetween { .. } => "compare with the checkpoint",
            Self::Restore { .. } => "finish the undo",
            Self::Pack { .. } => "pack the checkpoints",
            Self::MakeCopy(_) => "make the copy",
            Self::SaveCopy { .. } => "compare the copy with its start",
            Self::Merge { .. } | Self::Apply { .. } | Self::AdvanceCopy => "apply the copy",
            Self::Branch(..) => "use the loop's branch",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Taken {
    /// Whether the store has grown so much that it should be packed.
    pub has_grown: bool,
    /// `None` if no comparison was asked for, or if the earlier checkpoint can't be read.
    pub changes: Option<ChangeSummary>,
}

/// The changes between two checkpoints. Paths are relative to the project's root.
#[derive(Default, Serialize, Deserialize)]
pub struct ChangeSummary {
    /// Whether the files, the index and the refs are all the same.
    #[serde(rename = "is_none")]
    pub is_empty: bool,
    /// Whether the index or a ref has changed, other than by a fetch or by another worktree.
    pub has_own_git_work: bool,
    /// The number of commits that the checked-out branch has gained.
    pub commits: u64,
    /// Files that were added or modified, or that have become hidden or unreadable.
    pub changed: Vec<String>,
    pub deleted: Vec<String>,
    pub rewritten_branches: Vec<String>,
    pub deleted_branches: Vec<String>,
}

/// How the project differs from a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct DiffResult {
    pub changes: ChangeSummary,
    /// The branch or commit that was checked out at the checkpoint and the one that is now, if they differ.
    pub switch: Option<(String, String)>,
    pub is_index_changed: bool,
    /// New files and folders that only newer ignore rules cover.
    pub newly_ignored: Vec<String>,
    /// Files that the checkpoint holds, but that are now hidden or unreadable.
    #[serde(rename = "unseen")]
    pub inaccessible: Vec<String>,
    /// The refs whose current history can't be read.
    pub unsaved: Vec<String>,
    #[serde(rename = "strays")]
    pub unrestored: Vec<UnrestoredRef>,
}

/// A ref or stash that differs from the checkpoint, and that an undo does not restore.
#[derive(Default, Serialize, Deserialize)]
pub struct UnrestoredRef {
    /// The path of the nested repository that it is in, or nothing for the project's own.
    pub repository: String,
    pub name: String,
    /// The object that it pointed to at the checkpoint.
    pub object: String,
    /// True if it was deleted, and false if it was moved.
    pub is_gone: bool,
    /// Whether the project's repository has lost the object, so that it must be fetched from the store.
    pub is_only_in_store: bool,
}

/// What an undo has done, and what it has left alone. Paths are relative to the project's root.
#[derive(Default, Serialize, Deserialize)]
pub struct UndoResult {
    pub written: u64,
    pub removed: u64,
    /// If a whole folder was removed, it is listed in place of its files.
    pub removed_paths: Vec<String>,
    /// The refs that were restored.
    pub refs: Vec<String>,
    #[serde(rename = "strays")]
    pub unrestored: Vec<UnrestoredRef>,
    /// Refs that should have been restored, but were not moved because their old or current history is not saved.
    pub unmoved: Vec<UnrestoredRef>,
    /// The linked worktrees and new repositories in the project, which were left alone.
    pub nested: Vec<String>,
    /// Paths that the checkpoint holds, but that are now hidden or belong to another worktree.
    #[serde(rename = "unseen")]
    pub inaccessible: Vec<String>,
    /// Paths that differ from the checkpoint, but are guarded or read-only.
    #[serde(rename = "fixed")]
    pub read_only: Vec<String>,
    /// Hidden paths that are new since the checkpoint.
    pub hidden: Vec<String>,
    /// The files and refs that could not be restored, each followed by the cause.
    pub failures: Vec<String>,
    /// What the project had at the checkpoint, has lost since, and no checkpoint can hold.
    pub lost: Vec<String>,
    /// The ignored files that are gone, apart from dependencies and build output.
    pub lost_ignored: Vec<String>,
}

impl UndoResult {
    /// Adds the outcome for the repository at `path`, which is empty for the project's own.
    pub(super) fn add_repository(&mut self, path: &str, own: Self) {
        let named = |text: String| if path.is_empty() { text } else { format!("{path}: {text}") };
        let placed = |reference| UnrestoredRef { repository: path.into(), ..reference };
        self.refs.extend(own.refs.into_iter().map(named));
        self.failures.extend(own.failures.into_iter().map(named));
        self.unrestored.extend(own.unrestored.into_iter().map(placed));
        self.unmoved.extend(own.unmoved.into_iter().map(placed));
    }
}

/// How far a slow task has come. The helper may print any number of these lines before its result.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    pub files_done: usize,
    pub files: usize,
}
