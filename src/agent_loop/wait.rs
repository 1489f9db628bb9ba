//! Waits for several descriptors at once. A loop's processes fork, so they can't use threads for that.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sys::Signals;

/// A descriptor and the event to wait for, or `None` for a place that has nothing to watch.
pub type Watched<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

pub fn readable<'a>(fd: impl Into<Option<BorrowedFd<'a>>>) -> Watched<'a> {
    fd.into().map(|fd| (fd, PollFlags::IN))
}

pub fn writable<'a>(fd: impl Into<Option<BorrowedFd<'a>>>) -> Watched<'a> {
    fd.into().map(|fd| (fd, PollFlags::OUT))
}

/// Polls once, and returns for each of `watched` whether it is ready.
pub fn ready(watched: &[Watched<'_>], timeout: Option<Duration>) -> io::Result<Vec<bool>> {
    let mut fds: Vec<_> = watched.iter().flatten().map(|&(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    match poll(&mut fds, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(cause) => return Err(cause.into()),
    }
    let mut events = fds.iter().map(|fd| !fd.revents().is_empty());
    Ok(watched.iter().map(|place| place.is_some() && events.next() == Some(true)).collect())
}

/// Catches the signals that interrupt a loop. Those that are ignored, as under `nohup`, stay ignored. SIGTERM is the
/// exception: a step is ended with it, and its launcher would not catch a signal that it inherited as ignored.
pub fn catch_interruptions() -> io::Result<Signals> {
    Signals::catch([SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|&signal| !sys::is_ignored(signal)).chain([SIGTERM]))
}
