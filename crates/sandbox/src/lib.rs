//! Enforces a policy. Each backend makes a pure plan from it, and then starts an init process that carries the plan out,
//! runs the command and answers the supervisor.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod error;
#[cfg(target_os = "linux")]
mod full;
mod init;
#[cfg(target_os = "linux")]
mod landlock;
mod limits;
#[cfg(target_os = "linux")]
mod linux;
mod messages;
mod mount_points;
mod no_namespaces;
mod overmount_client;
mod processes;
mod pty;
pub mod seatbelt;
mod sockets;
mod stages;
mod userns_error;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use policy::{Isolation, Policy};
use sys::disk::{self, FileType};

use self::error::failed;
pub use self::error::{Error, ProfileError};
pub use self::limits::{ResourceLimits, memory_beneath, prepare_limits};
pub use self::messages::{AccessKind, Event, ExitStatus, InitRequest, LimitExceeded, PathAccess};
use self::messages::{channel_pair, unless_gone};
pub use self::no_namespaces::remove_dead_folders;
pub use self::overmount_client::Overmounts;
pub use self::pty::PtySpec;
pub use self::sockets::{Sockets, listen, raise_open_files};
pub use self::stages::{Launch, Notifications, Running, Started, Starting};
pub use self::userns_error::UsernsError;

/// The devices that every box has.
pub const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Full,
    Landlock,
    Seatbelt,
}

/// `scratch` is where a backend without mounts may make the run's folders. Nothing is made yet.
pub fn plan(kind: Kind, policy: &Policy, scratch: &Path) -> Result<Box<dyn Plan>, Error> {
    let is_folder = |stream| rustix::fs::fstat(stream).is_ok_and(|stat| disk::type_of(&stat) == FileType::Directory);
    if [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].into_iter().any(is_folder) {
        return Err(Error::FolderAsStream);
    }
    match kind {
        #[cfg(target_os = "linux")]
        Kind::Full => Ok(Box::new(full::plan(policy))),
        #[cfg(target_os = "linux")]
        Kind::Landlock => Ok(Box::new(landlock::plan(policy, scratch)?)),
        Kind::Seatbelt if cfg!(target_os = "macos") => Ok(Box::new(seatbelt::plan(policy, scratch)?)),
        _ => Err(Error::Unavailable),
    }
}

/// The backend that a run would come to, for an explanation. The caller must have started no thread.
pub fn choose(isolation: Isolation) -> Kind {
    match isolation {
        Isolation::Full => Kind::Full,
        #[cfg(target_os = "macos")]
        Isolation::Auto => Kind::Seatbelt,
        #[cfg(target_os = "linux")]
        Isolation::Auto if full::is_possible() => Kind::Full,
        _ => Kind::Landlock,
    }
}

pub trait Plan {
    fn summary(&self) -> &PlanSummary;
    /// The caller must have started no thread.
    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error>;
}

/// What the supervisor must know of a plan.
#[derive(Default)]
pub struct PlanSummary {
    /// The host's paths at which mount points and links will be made in the private folders.
    pub mount_points: Vec<PathBuf>,
    /// The host's files that mounts lie over. Init must be told when they are replaced.
    pub covered: Vec<PathBuf>,
    /// The read-only paths that the box can change all the same, for the supervisor to put back.
    pub undone: Vec<PathBuf>,
    /// The project secrets that the box can read all the same.
    pub exposed: Vec<PathBuf>,
    /// What else is not enforced.
    pub warnings: Vec<String>,
}

impl<'a> Launch<'a> {
    /// Starts on what needs no policy, for the caller to make one meanwhile. It must have started no thread.
    pub fn begin(
        kind: Kind,
        notifications: Notifications,
        pty: Option<&'a PtySpec>,
        slow_to_close: Option<BorrowedFd<'a>>,
        resource_limits: &'a ResourceLimits,
    ) -> Result<Self, Error> {
        let launch = Self { notifications, pty, slow_to_close, resource_limits, early: None };
        match kind {
            #[cfg(target_os = "linux")]
            Kind::Full => Ok(Self { early: Some(full::start_init(&launch)?), ..launch }),
            _ => Ok(launch),
        }
    }
}
