//! Signals, turned into bytes on a pipe so that a poll loop can wait for them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The pipe's writing end. It is never closed while it is named here.
static PIPE: AtomicI32 = AtomicI32::new(-1);
/// A bit for each signal that has our handler.
static CAUGHT: AtomicU64 = AtomicU64::new(0);
static INTERRUPTIONS: AtomicU32 = AtomicU32::new(0);

pub struct Caught {
    pub signal: Signal,
    /// Sent by the terminal, which signals a whole process group, rather than by a process.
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
            set(signal, SigHandler::SigAction(record))?;
        }
        caught.thread_unblock()?;
        Ok(Self { pipe })
    }

    pub fn next(&self) -> Option<Caught> {
        let mut bytes = [0; 2];
        rustix::io::read(&self.pipe, &mut bytes).ok().filter(|&length| length == bytes.len())?;
        Some(Caught { signal: Signal::try_from(i32::from(bytes[0])).ok()?, from_terminal: bytes[1] != 0 })
    }

    /// How often SIGINT or SIGTERM was caught. Code that does not own the pipe can tell a new one by it.
    pub fn interruptions() -> u32 {
        INTERRUPTIONS.load(Ordering::Relaxed)
    }

    /// Removes every handler of ours, those inherited by a fork too.
    pub fn release() -> io::Result<()> {
        let caught = CAUGHT.swap(0, Ordering::Relaxed);
        let mut caught = Signal::iterator().filter(|&signal| caught & 1 << signal as u32 != 0);
        caught.try_for_each(|signal| set(signal, SigHandler::SigDfl).map(drop))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

/// For a child that closes the pipe, whose number may then become another file's.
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

/// Stops or ends this process as `signal` would with no handler. Returns once it is continued.
pub fn take_default_action(signal: i32) {
    // SAFETY: all zeros is the default action and an empty set. What is put back is what the kernel reported.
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

fn set(signal: Signal, handler: SigHandler) -> io::Result<SigAction> {
    // SAFETY: the only handler ever passed is `record`, which is async-signal-safe.
    Ok(unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty())) }?)
}

extern "C" fn record(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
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
