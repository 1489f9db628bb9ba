//! Notices the end of the launcher's parent process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getppid, pidfd_open};

/// Readable once the parent has ended. The parent-death signal would come when only its thread has.
pub struct Parent(OwnedFd);

impl Parent {
    /// `None` if the parent is outside our pid namespace.
    pub fn watch() -> io::Result<Option<Self>> {
        let Some(parent) = getppid() else { return Ok(None) };
        match pidfd_open(parent, PidfdFlags::empty()) {
            Ok(handle) if getppid() == Some(parent) => Ok(Some(Self(handle))),
            // It ended between the two calls.
            Ok(_) | Err(Errno::SRCH) => Ok(Some(Self(eventfd(1, EventfdFlags::CLOEXEC)?))),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
