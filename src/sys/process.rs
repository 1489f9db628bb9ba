//! Starting processes that go on running this program.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;

use super::checked;

/// Runs `child` in a new process, which exits with its result. The caller must have started no thread.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held in the copy, so it may run any code.
    enter(checked(unsafe { libc::fork() }.into())?, child)
}

/// As [`fork`], with the child as pid 1 of new user, mount and pid namespaces.
#[cfg(target_os = "linux")]
pub fn fork_into_namespaces(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    let flags = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::SIGCHLD;
    // SAFETY: with no stack given and no memory shared, `clone` is `fork`, and the same invariant holds.
    let pid = unsafe { libc::syscall(libc::SYS_clone, libc::c_long::from(flags), 0usize, 0usize, 0usize, 0usize) };
    enter(checked(pid)?, child)
}

fn enter(pid: libc::c_long, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    if let Some(pid) = Pid::from_raw(i32::try_from(pid).map_err(io::Error::other)?) {
        return Ok(pid);
    }
    // Unwinding would run the parent's destructors, and the rest of its `main`, a second time.
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(125);
    // SAFETY: `_exit` touches no memory and does not return.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor above 2 but `kept`. Only for the start of a child of [`fork`].
#[cfg(target_os = "linux")]
pub fn close_all_but(kept: &[BorrowedFd<'_>]) -> io::Result<()> {
    super::signals::forget_pipe();
    let mut kept: Vec<u32> = kept.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: the owners of these descriptors are in the parent's frames, to which a child never returns.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = first.max(next.saturating_add(1));
    }
    Ok(())
}

/// Closes every descriptor above 2 but `kept`. Only for the start of a child of [`fork`].
#[cfg(target_os = "macos")]
pub fn close_all_but(kept: &[BorrowedFd<'_>]) -> io::Result<()> {
    super::signals::forget_pipe();
    let names = std::fs::read_dir("/dev/fd")?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<i32>().ok()) {
        if fd > 2 && kept.iter().all(|kept| kept.as_raw_fd() != fd) {
            // SAFETY: the owners of these descriptors are in the parent's frames, to which a child never returns.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}
