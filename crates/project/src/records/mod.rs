//! What the guards keep between runs, in the state folder that no box can see. docs/state.md describes the formats.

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

#[derive(Clone)]
pub struct Records {
    root: PathBuf,
}

impl Records {
    /// Creates nothing yet. `root` is the state folder, and leads through no link.
    pub fn at(root: PathBuf) -> Self {
        Self { root }
    }
}

/// The name under which the state folder keeps what belongs to `folder`.
pub fn name_of(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|letter| letter.is_ascii_alphanumeric()).take(32).collect();
    let digest = Sha256::digest(folder.as_os_str().as_encoded_bytes());
    format!("{name}-{}", hex::encode(&digest[..12]))
}

pub fn make_folder(path: &Path) -> Result<(), Error> {
    sys::disk::private_folders().create(path).map_err(failed(path))
}

pub fn open_folder(path: &Path) -> Result<File, Error> {
    File::open(path).or_else(|_| make_folder(path).and_then(|()| File::open(path).map_err(failed(path))))
}

pub fn failed<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause: cause.into() }
}
