//! The state folder, which keeps what has to last between runs. No box can see it. docs/state.md describes the formats.

mod binary;
mod caches;
mod copies;
pub mod live;
pub mod log;
mod login;
mod looping;
mod path_history;
mod project;
pub mod registries;
pub mod seeds;
mod trust;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use ::project::records::{Crash, Error};
use ::project::records::{Records, failed, make_folder, open_folder, stored};
pub use binary::RUNNING_BINARY;
pub use copies::{CopyLock, CopyRecord, CopyStatus, IN_SIGHT, PrivateCopy};
pub use login::LoginSync;
pub use looping::LoopLock;
pub use path_history::PathHistory;

pub use self::project::{Project, ProjectLock};

#[derive(Clone)]
pub struct State {
    root: PathBuf,
}

impl State {
    /// `root` is the state folder, and its path must contain no link. Nothing is created until it is needed.
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }

    /// Returns the part of the state that the guards keep.
    pub fn records(&self) -> Records {
        Records::at(self.root.clone())
    }

    /// Returns the folder in which backends without mounts make each run's temp folder.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn folder(&self) -> &Path {
        &self.root
    }

    /// Returns whether `path` lies in the state folder.
    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }

    /// Keeps other launchers from changing the state until the result is dropped.
    fn lock(&self) -> Result<File, Error> {
        let folder = open_folder(&self.root)?;
        folder.lock().map_err(failed(&self.root))?;
        Ok(folder)
    }
}
