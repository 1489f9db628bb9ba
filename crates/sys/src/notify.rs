//! Seccomp's user notification: a filter hands some system calls to another process to answer.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use seccompiler::sock_filter;

use super::checked;

pub struct Listener(pub OwnedFd);

/// A system call whose caller waits for an answer.
#[derive(Clone, Copy)]
pub struct Call {
    id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

pub enum Answer {
    /// It has been done for the caller.
    Done,
    /// Likewise, with this result.
    Length(usize),
    /// The kernel makes the call. It reads the caller's memory and descriptors anew, so this is only for calls that
    /// are safe whatever those hold.
    Proceed,
    Descriptor {
        file: OwnedFd,
        close_on_exec: bool,
    },
}

impl Listener {
    /// Applies `program` to this process, which must have no_new_privs set.
    pub fn install(program: &[sock_filter]) -> io::Result<Self> {
        let len = program.len().try_into().map_err(io::Error::other)?;
        let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
        let install = |flags: libc::c_ulong| {
            let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            // SAFETY: seccompiler's instructions have the kernel's layout, and the kernel only copies `len` of them.
            checked(unsafe {
                libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
            })
        };
        // Without this flag, which came with Linux 5.19, a signal restarts a call that has been made already.
        let fd = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => install(0)?,
            installed => installed?,
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// Has the caller and the listener take turns on one processor, which is several times as fast. Linux has this
    /// from 6.6.
    pub fn share_processor(&self) {
        const SET_FLAGS: libc::Ioctl = 0x4008_2104;
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes the flags themselves, and touches no memory.
        unsafe { libc::ioctl(self.0.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
    }

    pub fn receive(&self) -> io::Result<Call> {
        // SAFETY: all zeros is a valid `seccomp_notif`, and is what the kernel asks for.
        let mut received: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut received)?;
        Ok(Call {
            id: received.id,
            thread: received.pid,
            number: received.data.nr.into(),
            arguments: received.data.args,
        })
    }

    /// Whether the caller still waits. If so, what was opened by its id belongs to it and not to a successor.
    pub fn is_waiting(&self, call: &Call) -> bool {
        self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }).is_ok()
    }

    /// A caller that has died meanwhile needs no answer.
    pub fn answer(&self, call: &Call, answer: Result<Answer, Errno>) {
        let val = if let Ok(Answer::Length(length)) = answer { length as i64 } else { 0 };
        let (error, flags) = match answer {
            Ok(Answer::Done | Answer::Length(_)) => (0, 0),
            Ok(Answer::Proceed) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Answer::Descriptor { file, close_on_exec }) => {
                let mut addition = libc::seccomp_notif_addfd {
                    id: call.id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: file.as_raw_fd().unsigned_abs(),
                    newfd: 0,
                    newfd_flags: if close_on_exec { libc::O_CLOEXEC.unsigned_abs() } else { 0 },
                };
                let Err(cause) = self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition) else { return };
                (-cause.raw_os_error().unwrap_or(libc::EIO), 0)
            }
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        let mut response = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        let _ = self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response);
    }

    fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: each caller above pairs a request with the type that the kernel defines for it.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) }.into()).map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
