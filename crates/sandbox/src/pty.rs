//! The box's pseudo-terminal. The box has no descriptor for the user's terminal, so it can't inject input there.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, Termios, Winsize, tcsetattr, tcsetwinsize};
use sys::Channel;

use super::Event;

pub struct PtySpec {
    pub modes: Termios,
    pub size: Winsize,
    /// Which of the three standard streams are the terminal. The others are inherited.
    pub streams: [bool; 3],
}

pub struct Pty {
    pub inner: OwnedFd,
    pub path: PathBuf,
}

impl PtySpec {
    /// Opens a pty and makes it the controlling terminal of the caller, which must lead a session. The master end is
    /// sent to the launcher. `ptys` is a devpts file system, which need not be mounted at /dev/pts yet.
    pub fn open(&self, ptys: Option<&OwnedFd>, channel: &Channel) -> io::Result<Pty> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let outer = match ptys {
            Some(ptys) => rustix::fs::openat(ptys, "ptmx", flags, Mode::empty())?,
            None => openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?,
        };
        grantpt(&outer)?;
        unlockpt(&outer)?;
        let path = PathBuf::from(OsString::from_vec(ptsname(&outer, [])?.into_bytes()));
        let inner = match ptys.zip(path.file_name()) {
            Some((ptys, name)) => rustix::fs::openat(ptys, name, flags, Mode::empty())?,
            None => rustix::fs::open(&path, flags, Mode::empty())?,
        };
        tcsetattr(&inner, OptionalActions::Now, &self.modes)?;
        tcsetwinsize(&inner, self.size)?;
        rustix::process::ioctl_tiocsctty(&inner)?;
        let redirects = [rustix::stdio::dup2_stdin, rustix::stdio::dup2_stdout, rustix::stdio::dup2_stderr];
        for (redirect, _) in redirects.into_iter().zip(self.streams).filter(|(_, is_terminal)| *is_terminal) {
            redirect(&inner)?;
        }
        channel.send(&Event::Descriptor, Some(outer.as_fd()))?;
        Ok(Pty { inner, path })
    }
}
