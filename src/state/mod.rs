//! What lasts between runs, in a folder that no box can see. docs/state.md describes the formats.

mod commits;
mod excerpt;
pub mod held;
mod ledger;
pub mod live;
pub mod log;
mod login;
mod looping;
mod places;
mod project;
pub mod registries;
mod repositories;
mod runs;
mod stored;
mod trust;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub use commits::{Appeared, CommitRecord};
pub use ledger::Ledger;
pub use login::LoginSync;
pub use looping::LoopClaim;
pub use project::{Project, Tenancy};
pub use runs::{Baseline, Crash};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}; repair it, or set XDG_STATE_HOME to a folder that you can write", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged ({cause}); repair it or remove it", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error("{} has format {version}, from a newer ralph-box; upgrade this one", path.display())]
    Newer { path: PathBuf, version: u32 },
}

#[derive(Clone)]
pub struct State {
    root: PathBuf,
}

impl State {
    /// Creates nothing yet. `root` leads through no link.
    pub fn at(root: PathBuf) -> Self {
        Self { root }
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

fn make_folder(path: &Path) -> Result<(), Error> {
    crate::disk::private_folders().create(path).map_err(failed(path))
}

fn open_folder(path: &Path) -> Result<File, Error> {
    File::open(path).or_else(|_| make_folder(path).and_then(|()| File::open(path).map_err(failed(path))))
}

fn failed<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause: cause.into() }
}
