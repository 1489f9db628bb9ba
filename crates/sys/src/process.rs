//! Forks child processes that keep running this program's code.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::process::Pid;

use super::checked;

/// Runs `child` in a new process, which exits with its result. It fails if this process has a second thread.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: this is the only thread, so none can have started since the check.
    run_child(unsafe { fork_unchecked() }?, child)
}

/// Like [`fork`], but the child is pid 1 in new user, mount and pid namespaces.
#[cfg(target_os = "linux")]
pub fn fork_into_namespaces(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: this is the only thread, so none can have started since the check.
    run_child(unsafe { clone_unchecked() }?, child)
}

/// # Safety
///
/// The process must have one thread. Another could hold a lock, such as the allocator's, which would stay locked in
/// the child and leave what it protects half changed.
unsafe fn fork_unchecked() -> io::Result<libc::c_long> {
    // SAFETY: with one thread no lock is held, so the child may run any code.
    checked(unsafe { libc::fork() }.into())
}

/// # Safety
///
/// As for [`fork_unchecked`].
#[cfg(target_os = "linux")]
unsafe fn clone_unchecked() -> io::Result<libc::c_long> {
    let flags = libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::SIGCHLD;
    // SAFETY: with no stack given and no memory shared, `clone` is `fork`.
    checked(unsafe { libc::syscall(libc::SYS_clone, libc::c_long::from(flags), 0usize, 0usize, 0usize, 0usize) })
}

/// Fails unless this is the only thread. It retries for a second, since a joined thread is briefly still counted.
fn require_one_thread() -> io::Result<()> {
    for _ in 0..1000 {
        if count_threads()? == 1 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("a process with several threads can't fork"))
}

#[cfg(target_os = "linux")]
fn count_threads() -> io::Result<u64> {
    // The folder's link count is two plus the number of threads.
    Ok(std::fs::metadata("/proc/self/task")?.nlink().saturating_sub(2))
}

#[cfg(target_os = "macos")]
fn count_threads() -> io::Result<u64> {
    let own = super::memory_and_threads(std::process::id().cast_signed());
    own.map(|(_, threads)| threads).ok_or_else(io::Error::last_os_error)
}

static STARTED: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);

/// Call this first thing in `main`, for [`own_binary`].
pub fn note_start() {
    LazyLock::force(&STARTED);
}

/// Returns a path for executing this program again. It fails if the binary may have been replaced since it started.
pub fn own_binary() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        return Ok("/proc/self/exe".into());
    }
    // Other systems must run the binary by its path, where a box may have put another program.
    let binary = std::env::current_exe()?.canonicalize()?;
    let file = binary.metadata()?;
    let changed =
        Duration::from_secs(file.ctime().unsigned_abs()) + Duration::from_nanos(file.ctime_nsec().unsigned_abs());
    let is_older = STARTED.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|started| changed < started);
    if is_older { Ok(binary) } else { Err(io::Error::other("the binary changed during the run")) }
}

fn run_child(pid: libc::c_long, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    if let Some(pid) = Pid::from_raw(i32::try_from(pid).map_err(io::Error::other)?) {
        return Ok(pid);
    }
    // Unwinding would run the parent's destructors, and the rest of its `main`, a second time.
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(125);
    // SAFETY: `_exit` touches no memory and does not return.
    unsafe { libc::_exit(status) }
}

/// Returns a copy of the descriptor with this number, which the parent process has left open for us.
pub fn duplicate_inherited(number: i32) -> io::Result<std::os::fd::OwnedFd> {
    // SAFETY: the call fails if the number is not open. Otherwise it makes a new descriptor, which nothing else owns.
    match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: see above.
        copy => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(copy) }),
    }
}

/// Closes every descriptor above 2 except `kept`. Call it only at the start of `main`, or of a child of [`fork`].
#[cfg(target_os = "linux")]
pub fn close_all_but(kept: &[BorrowedFd<'_>]) -> io::Result<()> {
    super::signals::forget_pipe();
    let mut kept: Vec<u32> = kept.iter().map(|fd| fd.as_raw_fd().unsigned_abs()).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: these descriptors are owned by the parent's stack frames, to which a child never returns.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = first.max(next.saturating_add(1));
    }
    Ok(())
}

/// Closes every descriptor above 2 except `kept`. Call it only at the start of `main`, or of a child of [`fork`].
#[cfg(target_os = "macos")]
pub fn close_all_but(kept: &[BorrowedFd<'_>]) -> io::Result<()> {
    super::signals::forget_pipe();
    let names = std::fs::read_dir("/dev/fd")?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<i32>().ok()) {
        if fd > 2 && kept.iter().all(|kept| kept.as_raw_fd() != fd) {
            // SAFETY: these descriptors are owned by the parent's stack frames, to which a child never returns.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_with_a_second_thread_does_not_fork() {
        let (_waker, sleeper) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || sleeper.recv());
        assert!(super::fork(|| 0).is_err_and(|cause| cause.to_string().contains("several threads")));
    }
}
