//! Seccomp user notification, by which a filter suspends some system calls until another process answers them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use seccompiler::sock_filter;

use super::checked;

pub struct Listener(pub OwnedFd);

/// A system call that is suspended until it is answered.
#[derive(Clone, Copy)]
pub struct Notification {
    id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

pub enum Response {
    /// We have made the call on the caller's behalf, and it returns 0.
    Done,
    /// We have made the call on the caller's behalf, and it returns this length.
    Length(usize),
    /// The kernel makes the call. It reads the caller's memory and descriptors again, and they may have changed, so use
    /// this only for calls that are safe whatever those hold.
    Proceed,
    /// The caller gets a copy of this descriptor as the result of its call.
    Descriptor { file: OwnedFd, close_on_exec: bool },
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
        // Without this flag, which came with Linux 5.19, a signal would restart a call that we have already made.
        let fd = match install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => install(0)?,
            installed => installed?,
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// Runs the caller and the listener on the same CPU, which is several times as fast. It needs Linux 6.6.
    pub fn enable_sync_wakeup(&self) {
        const SET_FLAGS: libc::Ioctl = 0x4008_2104;
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes the flags themselves, and touches no memory.
        unsafe { libc::ioctl(self.0.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
    }

    pub fn receive(&self) -> io::Result<Notification> {
        // SAFETY: all zeros is a valid `seccomp_notif`, and is what the kernel asks for.
        let mut received: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut received)?;
        Ok(Notification {
            id: received.id,
            thread: received.pid,
            number: received.data.nr.into(),
            arguments: received.data.args,
        })
    }

    /// Whether the caller is still waiting. If so, its thread id has not been reused, so /proc still shows that thread.
    pub fn is_waiting(&self, call: &Notification) -> bool {
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }).is_ok()
    }

    /// Lets the caller continue. A failure is ignored, because it means that the caller has died.
    pub fn answer(&self, call: &Notification, answer: Result<Response, Errno>) {
        let val = if let Ok(Response::Length(length)) = answer { length as i64 } else { 0 };
        let (error, flags) = match answer {
            Ok(Response::Done | Response::Length(_)) => (0, 0),
            Ok(Response::Proceed) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Response::Descriptor { file, close_on_exec }) => {
                let mut addition = libc::seccomp_notif_addfd {
                    id: call.id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: file.as_raw_fd().unsigned_abs(),
                    newfd: 0,
                    newfd_flags: if close_on_exec { libc::O_CLOEXEC.unsigned_abs() } else { 0 },
                };
                let Err(cause) = self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition) else { return };
                (-cause.raw_os_error().unwrap_or(libc::EIO), 0)
            }
            Err(errno) => (-errno.raw_os_error(), 0),
        };
        let mut response = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        let _ = self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response);
    }

    fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: each caller above pairs a request with the type that the kernel defines for it.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) }.into()).map(drop)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
