//! Turns signals into bytes on a pipe, so that a poll loop can wait for them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The write end of the pipe, or -1. It is never closed while its number is stored here.
static PIPE: AtomicI32 = AtomicI32::new(-1);
/// One bit is set for each signal that has our handler.
static CAUGHT: AtomicU64 = AtomicU64::new(0);
static INTERRUPTIONS: AtomicU32 = AtomicU32::new(0);

pub struct Caught {
    pub signal: Signal,
    /// Whether the terminal sent it, to a whole process group. Otherwise a process sent it.
    pub from_terminal: bool,
}

pub struct Signals {
    pipe: OwnedFd,
}

impl Signals {
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let (pipe, writer) = io::pipe()?;
        [pipe.as_fd(), writer.as_fd()].iter().try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
        let pipe = OwnedFd::from(pipe);
        PIPE.store(writer.into_raw_fd(), Ordering::Relaxed);
        let caught: SigSet = signals.into_iter().collect();
        for signal in &caught {
            CAUGHT.fetch_or(1 << signal as u32, Ordering::Relaxed);
            set_handler(signal, SigHandler::SigAction(write_to_pipe))?;
        }
        caught.thread_unblock()?;
        Ok(Self { pipe })
    }

    pub fn next(&self) -> Option<Caught> {
        let mut bytes = [0; 2];
        rustix::io::read(&self.pipe, &mut bytes).ok().filter(|&length| length == bytes.len())?;
        Some(Caught { signal: Signal::try_from(i32::from(bytes[0])).ok()?, from_terminal: bytes[1] != 0 })
    }

    /// Counts the SIGINTs and SIGTERMs caught so far, so that code which does not own the pipe can notice a new one.
    pub fn interruptions() -> u32 {
        INTERRUPTIONS.load(Ordering::Relaxed)
    }

    /// Restores the default action of every signal that we catch, including those caught before a fork.
    pub fn release() -> io::Result<()> {
        let caught = CAUGHT.swap(0, Ordering::Relaxed);
        let mut caught = Signal::iterator().filter(|&signal| caught & 1 << signal as u32 != 0);
        caught.try_for_each(|signal| set_handler(signal, SigHandler::SigDfl).map(drop))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

/// Keeps the handler from writing to the pipe. A child calls this before closing it, since the number may be reused.
pub(super) fn forget_pipe() {
    PIPE.store(-1, Ordering::Relaxed);
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Ignores `signal` here and in every child, as `nohup` does.
pub fn ignore(signal: Signal) -> io::Result<()> {
    set_handler(signal, SigHandler::SigIgn).map(drop)
}

/// Stops or ends this process as `signal` would without a handler. After a stop, it returns when the process resumes.
pub fn take_default_action(signal: i32) {
    // SAFETY: all zeros is the default action and an empty set. The action that is restored came from the kernel.
    unsafe {
        let default: libc::sigaction = std::mem::zeroed();
        let mut before: libc::sigaction = std::mem::zeroed();
        let mut only: libc::sigset_t = std::mem::zeroed();
        libc::sigaction(signal, &raw const default, &raw mut before);
        libc::sigaddset(&raw mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::raise(signal);
        libc::sigaction(signal, &raw const before, std::ptr::null_mut());
    }
}

fn set_handler(signal: Signal, handler: SigHandler) -> io::Result<SigAction> {
    // SAFETY: the only function ever passed is `write_to_pipe`, which is async-signal-safe.
    Ok(unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty())) }?)
}

extern "C" fn write_to_pipe(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = Errno::last_raw();
    INTERRUPTIONS.fetch_add(u32::from(matches!(signal, libc::SIGINT | libc::SIGTERM)), Ordering::Relaxed);
    // SAFETY: the kernel passes a valid `info` to an SA_SIGINFO handler, and `bytes` outlives the write.
    unsafe {
        #[cfg(target_os = "linux")]
        let from_terminal = (*info).si_code == libc::SI_KERNEL;
        #[cfg(target_os = "macos")]
        let from_terminal = (*info).si_pid == 0;
        let bytes = [signal as u8, u8::from(from_terminal)];
        libc::write(PIPE.load(Ordering::Relaxed), bytes.as_ptr().cast(), bytes.len());
    }
    Errno::set_raw(errno);
}
