//! Enforces a policy. A backend makes a plan from it, and starts an init process that carries out the plan and runs the
//! command. The launcher is the ralph-box process that stays outside the box and supervises it.
//!
//! The backends are `full` (Linux with namespaces), `landlock` (Linux without them) and `seatbelt` (macOS). Only `full`
//! mounts anything, in its `mount_*` files. `linux` has the Landlock and seccomp code that both Linux backends use.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod error;
#[cfg(target_os = "linux")]
mod full;
mod generated_file;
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
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use policy::{Isolation, Policy};
use sys::disk::{self, FileType};

use self::error::failed;
pub use self::error::{Error, ProfileError};
#[cfg(target_os = "linux")]
pub use self::full::{affinity::move_to_other_cpu, can_mount};
pub use self::generated_file::write_parts;
pub use self::limits::{ResourceLimits, memory_beneath, prepare_limits};
pub use self::messages::{AccessKind, Event, ExitStatus, InitRequest, LimitExceeded, PathAccess};
use self::messages::{channel_pair, ignore_disconnect};
pub use self::no_namespaces::remove_dead_folders;
pub use self::overmount_client::OvermountClient;
pub use self::pty::PtySpec;
pub use self::sockets::{Sockets, listen, raise_open_files};
pub use self::stages::{EarlyInit, Launch, Notifications, Running, Started, Starting};
pub use self::userns_error::UsernsError;

/// The devices that every box has.
pub const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// The box sees the host's version of these only if a rule names them.
pub const TEMP_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// Where a box under full isolation has the files that ralph-box generates. /dev is never the host's folder.
pub const GENERATED: &str = "/dev/ralph-box";

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Full,
    Landlock,
    Seatbelt,
}

/// Makes a plan, and creates no file yet. A backend without namespaces will put the run's folder in `scratch`.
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
        #[cfg(target_os = "macos")]
        Kind::Seatbelt => Ok(Box::new(seatbelt::backend::plan(policy, scratch)?)),
        _ => Err(Error::Unavailable),
    }
}

/// Returns the backend that a run would use, without starting a box. The caller must have only one thread.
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
    /// Hands the plan to init, which it starts if necessary. The caller must have only one thread.
    fn launch(&self, policy: &Policy, launch: Launch<'_>) -> Result<Starting, Error>;
}

/// The parts of a plan that the launcher needs to know.
#[derive(Default)]
pub struct PlanSummary {
    /// The paths on the host, inside the private folders, at which init will create mount points and symlinks.
    pub mount_points: Vec<PathBuf>,
    /// The host's files that a mount hides or makes read-only. Init must be told when the host replaces one.
    pub covered: Vec<PathBuf>,
    /// The read-only paths that this backend can't protect. The launcher restores them if the box changes them.
    pub undone: Vec<PathBuf>,
    /// The project secrets that this backend can't hide.
    pub exposed: Vec<PathBuf>,
    /// The text with which macOS marks this run's denials in the system log.
    pub log_tag: Option<String>,
    /// Messages about anything else that is not enforced.
    pub warnings: Vec<String>,
}

impl Launch<'_> {
    /// Starts the init of a box with full isolation. That needs no policy, so the caller can make one meanwhile.
    pub fn start_init(&self) -> Result<EarlyInit, Error> {
        #[cfg(target_os = "linux")]
        return full::start_init(self);
        #[cfg(not(target_os = "linux"))]
        Err(Error::Unavailable)
    }
}
