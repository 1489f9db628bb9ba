//! The box's own terminal. With no hold on the user's, it can't type into it.

use std::io;
use std::os::fd::OwnedFd;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{OptionalActions, Termios, Winsize, tcsetattr, tcsetwinsize};

pub struct PtySpec {
    pub modes: Termios,
    pub size: Winsize,
    /// Which of the three standard streams are the terminal. The others are inherited.
    pub streams: [bool; 3],
}

pub struct Pty {
    pub outer: OwnedFd,
    pub inner: OwnedFd,
}

impl PtySpec {
    /// Opens a pty and makes it the controlling terminal of the caller, which leads a session.
    pub fn open(&self) -> io::Result<Pty> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let outer = openpt(flags)?;
        unlockpt(&outer)?;
        let inner = ioctl_tiocgptpeer(&outer, flags)?;
        tcsetattr(&inner, OptionalActions::Now, &self.modes)?;
        tcsetwinsize(&inner, self.size)?;
        rustix::process::ioctl_tiocsctty(&inner)?;
        let redirects = [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr];
        for (redirect, _) in redirects.into_iter().zip(self.streams).filter(|(_, is_terminal)| *is_terminal) {
            redirect(&inner)?;
        }
        Ok(Pty { outer, inner })
    }
}
