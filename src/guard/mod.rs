//! Finding the files that the host would run, and setting aside those that a box made.

mod access;
mod harmless;
mod quarantine;
mod scan;
mod watch;

use std::io;
use std::path::PathBuf;

pub use quarantine::sweep;
pub use scan::{Found, Scan};
pub use watch::{Change, Watcher};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot search {} for guarded files: {cause}; repair it or --deny it", path.display())]
    Search { path: PathBuf, cause: io::Error },
    #[error("cannot quarantine {}, which the host would run: {cause}; review it or remove it", path.display())]
    Quarantine { path: PathBuf, cause: io::Error },
}
