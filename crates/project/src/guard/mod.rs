//! Keeps a box from changing the files that the host's tools run automatically, such as git hooks and editor tasks,
//! without getting in git's way. docs/guards.md describes what the user sees.
//!
//! # How it works
//!
//! Under full isolation, the box gets a private copy of each guarded file or folder, mounted over the host's version.
//! When the copy changes, the launcher decides whether the host may have that change. Where there is no mount, the box
//! writes the host's own files, so the launcher undoes the changes that may not stay.
//!
//! A run goes through these modules:
//!
//! - `scan` finds the guarded paths, and `setup` makes the [`Sweeper`], which has an entry for each.
//! - `watch` reports changed files, and `sweeper` has `check` examine the entries that they belong to.
//! - `judge` decides on each change. `sync` acts on changes to a copy, and `exposed` on changes to the host's files.
//! - `calls` removes and renames files for the box where a mount is in the way.
//! - `finish` makes the last sweep, and `recovery` cleans up after a launcher that was killed.
//! - [`review`] serves `ralph-box trust`.
//!
//! # Terms
//!
//! - An **entry** is what one run tracks for one guarded file or folder. A folder has one entry for all its files.
//! - A **sweep** checks the entries that may have changed, and scans for new guarded paths if necessary.
//! - A change **passes** when the host gets it. It passes if it is known, harmless or trusted.
//! - Content is **known** if the user already had it, for example in one of their commits.
//! - A change is **harmless** if it can't make the host run anything, such as a new `user.name` in git's config.
//! - Any other change is **held**. It stays in the private copy, and the host gets it once the user trusts it.
//! - To **quarantine** a file is to rename it to `NAME.quarantined`, which no tool runs.
//! - A **slot** is the folder, inside the state folder, that keeps one guarded path's private copy and its record. The
//!   **store** is the folder that contains all slots. Slots outlast a run, and several launchers can share one.
//! - A **mirror** is a slot that has been opened and locked, to sync the copy with the host. To **pull** is to bring
//!   the host's changes into the copy, and to **push** is to write one of the box's changes to the host.
//! - The **base** is the version of each file that the host and the copy last shared. It shows which side has changed.
//! - An entry is **exposed** if the box can write the host's own files there, because the path is new or the backend
//!   has no mounts. The user's changes then can't be told from the box's, so all of them are judged. A git config is
//!   always exposed, because the box can write the lock file that git renames onto it.
//! - The host's version is **parked** while a box has removed the path. It waits in the slot, so that it can come back.
//! - A **placeholder** is an empty file or folder on the host that exists only so that a copy can be mounted over it.
//! - A slot is **in use** while a run depends on its placeholder or its parked version, or has an exposed entry for it.
//!   Other launchers then leave those alone.
//! - A slot is **marked** if it has a held change, a placeholder or a parked version. That is how `trust` and later
//!   launches find it.
//! - A **window** is the moment between the host replacing a guarded path, which removes the mount, and the launcher
//!   mounting the copy again. The box can reach the host's version during that time.
//! - A **settings folder**, such as `.vscode`, is copied as a whole, although only some names in it are guarded.
//! - A **shared folder**, such as `.claude/worktrees`, lies in a settings folder but is not copied. The box uses the
//!   host's own.
//! - A **pointer** is a file in which git keeps the path of another place: a `.git` file, `commondir` or `gitdir`.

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
mod plain_folders;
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
pub use plain_folders::{FolderCache, PlainFolders, Unwatched};
pub use quarantine::quarantined_copies;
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
