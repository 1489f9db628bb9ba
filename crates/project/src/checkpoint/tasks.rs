//! What the launcher can ask of the checkpoint helper, and the answers.

use serde::{Deserialize, Serialize};

/// The first argument of the binary in the box.
pub const FLAG: &str = "--checkpoint-task";

/// `last` is the newest checkpoint, whose objects need no copying.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Take {
        id: u32,
        last: Option<u32>,
    },
    Compare {
        from: u32,
        to: u32,
    },
    Tokens {
        from: u32,
        to: u32,
    },
    Diff {
        from: u32,
        last: Option<u32>,
        as_stat: bool,
    },
    /// Takes a checkpoint that also holds all that bringing `target` back would overwrite.
    Prepare {
        id: u32,
        last: Option<u32>,
        target: u32,
    },
    Restore {
        from: u32,
        target: u32,
    },
}

impl Task {
    pub fn step(&self) -> &'static str {
        match self {
            Self::Take { .. } | Self::Prepare { .. } => "take a checkpoint",
            Self::Compare { .. } | Self::Tokens { .. } | Self::Diff { .. } => "compare with the checkpoint",
            Self::Restore { .. } => "finish the undo",
        }
    }
}

/// What happened between two checkpoints.
#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    /// Whether the files, the index and the refs are all the same.
    pub is_none: bool,
    /// The commits that the checked-out branch has gained.
    pub commits: u64,
    /// From the project's root: added, modified or no longer to be seen, and deleted.
    pub changed: Vec<String>,
    pub deleted: Vec<String>,
    pub rewritten_branches: Vec<String>,
    pub deleted_branches: Vec<String>,
}

/// What has happened since a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Difference {
    pub changes: Changes,
    /// What was checked out then, and what is now, if they differ.
    pub switch: Option<(String, String)>,
    pub is_index_changed: bool,
    /// New files and folders that only newer ignore rules cover.
    pub newly_ignored: Vec<String>,
    /// What the checkpoint holds, but is hidden or unreadable now.
    pub unseen: Vec<String>,
    /// The refs whose present history can't be read.
    pub unsaved: Vec<String>,
    pub strays: Vec<UnrestoredRef>,
}

/// A ref or a stash that is not as the checkpoint has it, and that an undo leaves so.
#[derive(Serialize, Deserialize)]
pub struct UnrestoredRef {
    pub name: String,
    /// What it named then.
    pub object: String,
    pub is_gone: bool,
    /// Whether the repository lacks that object.
    pub is_only_in_store: bool,
}

/// What an undo has done.
#[derive(Default, Serialize, Deserialize)]
pub struct Restored {
    pub written: u64,
    pub removed: u64,
    /// A folder that went whole stands for its files.
    pub removed_paths: Vec<String>,
    pub refs: Vec<String>,
    pub strays: Vec<UnrestoredRef>,
    /// The refs that were to come back, but stay because one of their two states is not saved.
    pub unmoved: Vec<UnrestoredRef>,
    /// The linked worktrees and new repositories in the project, which were left alone.
    pub nested: Vec<String>,
    /// What the checkpoint holds, but is hidden now.
    pub unseen: Vec<String>,
    /// From the project's root, what differs but is guarded or read-only, and what is hidden.
    pub fixed: Vec<String>,
    pub hidden: Vec<String>,
    /// What could not be restored, each with the cause.
    pub failures: Vec<String>,
}
