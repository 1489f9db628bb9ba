//! Detects when the launcher's parent process ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::{Pid, getppid};

/// A descriptor that becomes readable when the parent has ended. The parent-death signal is not used, because it is
/// also sent when only the thread that started us ends.
pub struct Parent(Box<dyn AsFd>);

impl Parent {
    /// Returns `None` if the parent is outside our pid namespace.
    pub fn watch() -> io::Result<Option<Self>> {
        let Some(parent) = getppid() else { return Ok(None) };
        match open(parent) {
            Ok(handle) if getppid() == Some(parent) => Ok(Some(Self(Box::new(handle)))),
            // The parent ended between the two calls. Return a pipe with no writer, which is readable at once.
            Ok(_) | Err(Errno::SRCH) => Ok(Some(Self(Box::new(OwnedFd::from(io::pipe()?.0))))),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(target_os = "linux")]
fn open(process: Pid) -> Result<impl AsFd, Errno> {
    rustix::process::pidfd_open(process, rustix::process::PidfdFlags::empty())
}

#[cfg(target_os = "macos")]
fn open(process: Pid) -> Result<impl AsFd, Errno> {
    use nix::sys::event::{EvFlags, EventFilter, FilterFlag, KEvent, Kqueue};
    let id = process.as_raw_nonzero().get().unsigned_abs() as usize;
    let exit = KEvent::new(id, EventFilter::EVFILT_PROC, EvFlags::EV_ADD, FilterFlag::NOTE_EXIT, 0, 0);
    let queue = Kqueue::new().and_then(|queue| queue.kevent(&[exit], &mut [], None).map(|_| queue));
    queue.map_err(|cause| Errno::from_raw_os_error(cause as i32))
}
