//! Keeps a box from changing the files that the host runs unasked, without getting in git's way.
//!
//! `scan` finds the guarded files, and the `sweeper` keeps an `entry` for each. Under full isolation the box has a
//! private copy of each, which `mirror` keeps in step with the host's; `calls` removes and renames for the box where a
//! mount is in the way. `judge` decides which changes the host may have. The others are held, until `review` takes
//! them in or drops them. Where the box can write the host's own files, `exposed` quarantines what it may not have.

mod calls;
mod changes;
mod check;
mod contents;
mod entry;
mod event;
mod exposed;
mod finish;
mod hard_links;
mod harmless;
mod hints;
mod hooks;
mod judge;
mod link_sweep;
mod mirror;
mod notices;
pub mod originals;
mod parking;
mod quarantine;
mod quarantined_name;
mod recovery;
mod renames;
pub mod review;
mod scan;
mod setup;
mod summary;
mod sweeper;
mod symlink;
mod sync;
mod tree;
mod unlock;
#[cfg_attr(not(target_os = "linux"), path = "watch_fallback.rs")]
mod watch;

use std::io;
use std::path::PathBuf;

pub use changes::{Changes, WatchedNames};
pub use event::Event;
pub use hard_links::writable_alias;
pub use judge::TrustCheck;
pub use notices::Output;
pub use recovery::recover;
pub use scan::{Found, Scan};
pub use setup::Setup;
pub use sweeper::Sweeper;
pub use watch::Watcher;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot search {} for guarded files: {cause}; repair it or --deny it", path.display())]
    Search { path: PathBuf, cause: io::Error },
    #[error("cannot quarantine {}, which the host would run: {cause}; review it or remove it", path.display())]
    Quarantine { path: PathBuf, cause: io::Error },
    #[error("cannot keep a copy of {}, which is guarded: {cause}; lift its guard with --rw", path.display())]
    Copy { path: PathBuf, cause: io::Error },
    #[error("cannot put back {}, which the host would run: {cause}; review it, then run: ralph-box trust", path.display())]
    PutBack { path: PathBuf, cause: io::Error },
    #[error("cannot review {}: {cause}; repair that, or drop the box's changes there with --discard", path.display())]
    Review { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Mount(io::Error),
}
