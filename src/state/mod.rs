//! What lasts between runs, in a folder that no box can see. docs/state.md describes the formats.

mod binary;
mod index_cache;
pub mod live;
pub mod log;
mod login;
mod looping;
mod path_history;
mod project;
pub mod registries;
mod trust;

use std::fs::File;
use std::path::{Path, PathBuf};

pub use ::project::records::{Crash, Error};
use ::project::records::{Records, failed, make_folder, open_folder, stored};
pub use binary::RUNNING_BINARY;
pub use login::LoginSync;
pub use looping::LoopClaim;
pub use path_history::PathHistory;

pub use self::project::{Project, ProjectLock};

#[derive(Clone)]
pub struct State {
    root: PathBuf,
}

impl State {
    /// Creates nothing yet. `root` leads through no link.
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }

    /// The part that the guards keep.
    pub fn records(&self) -> Records {
        Records::at(self.root.clone())
    }

    /// Where backends without mounts make each run's temp folder.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }

    /// Keeps other launchers from changing the state until it is dropped.
    fn lock(&self) -> Result<File, Error> {
        let folder = open_folder(&self.root)?;
        folder.lock().map_err(failed(&self.root))?;
        Ok(folder)
    }
}
