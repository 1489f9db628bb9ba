//! What the guards keep between runs. It is in the state folder, which no box can see. docs/state.md describes the
//! formats.

mod commits;
pub mod copies;
mod repositories;
mod runs;
pub mod stored;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub use commits::{Appeared, CommitRecord};
pub use runs::{Baseline, Crash, Run};
use sha2::{Digest, Sha256};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}; repair it, or set XDG_STATE_HOME to a folder that you can write", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged ({cause}); repair it or remove it", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error("{} has format {version}, from a newer ralph-box; upgrade this one", path.display())]
    Newer { path: PathBuf, version: u32 },
}

/// Access to the guards' part of the state folder.
#[derive(Clone)]
pub struct Records {
    root: PathBuf,
}

impl Records {
    /// `root` is the state folder, and its path must contain no link. Nothing is created until it is needed.
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }
}

/// Returns the name under which the state folder keeps data about `folder`: its last component and a hash of its path.
pub fn name_of(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|letter| letter.is_ascii_alphanumeric()).take(32).collect();
    let digest = Sha256::digest(folder.as_os_str().as_encoded_bytes());
    format!("{name}-{}", hex::encode(&digest[..12]))
}

/// Creates a folder and any missing parents, with access for the user only.
pub fn make_folder(path: &Path) -> Result<(), Error> {
    sys::disk::private_folders().create(path).map_err(failed(path))
}

/// Opens a folder, usually to lock it, and creates it if it is missing.
pub fn open_folder(path: &Path) -> Result<File, Error> {
    File::open(path).or_else(|_| make_folder(path).and_then(|()| File::open(path).map_err(failed(path))))
}

/// Returns a function for `map_err` that adds `path` to an I/O error.
pub fn failed<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause: cause.into() }
}
