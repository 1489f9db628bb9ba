//! Finding the files that the host would run, and setting aside those that a box made.

mod access;
mod harmless;
mod hooks;
mod links;
mod quarantine;
mod scan;
mod undo;
#[cfg_attr(not(target_os = "linux"), path = "unwatched.rs")]
mod watch;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

pub use links::writable_alias;
pub use quarantine::sweep;
pub use scan::{Found, LEVELS, Scan};
pub use undo::{Snapshot, digest};
pub use watch::Watcher;

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub enum Change<'a> {
    Entry {
        folder: &'a Path,
        name: &'a OsStr,
        is_folder: bool,
        deleted: bool,
    },
    /// The queue overflowed, or the folder is one in which every entry matters.
    Anything,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot search {} for guarded files: {cause}; repair it or --deny it", path.display())]
    Search { path: PathBuf, cause: io::Error },
    #[error("cannot quarantine {}, which the host would run: {cause}; review it or remove it", path.display())]
    Quarantine { path: PathBuf, cause: io::Error },
    #[error("cannot keep a copy of {}, which is guarded: {cause}; lift its guard with --rw", path.display())]
    Copy { path: PathBuf, cause: io::Error },
    #[error("cannot put back {}, which the host would run: {cause}; review it", path.display())]
    PutBack { path: PathBuf, cause: io::Error },
}
