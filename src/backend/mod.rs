//! Enforces a policy. A backend makes a pure plan from it, then starts an init process that carries the plan out,
//! runs the command and answers the supervisor. The supervisor sees only [`Plan`] and [`Running`].

mod channel;
mod full;
mod init;
mod landlock;
mod pty;
mod seccomp;

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::{Pid, Signal, WaitOptions};

use self::channel::Channel;
pub use self::channel::{Ending, Event, Request};
pub use self::full::Plan;
pub use self::pty::PtySpec;
use crate::sys::Signals;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}; ralph-box needs Linux 5.12 or later with unprivileged user namespaces allowed")]
    Setup { step: &'static str, cause: io::Error },
    #[error("cannot set up {} in the box: {cause}; check that you can reach it and that user namespaces may mount", path.display())]
    Mount { path: PathBuf, cause: io::Error },
    #[error("cannot apply {layer}: {cause}; check that nothing around ralph-box forbids it")]
    Confine { layer: &'static str, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("cannot start in {}: {cause}; start in a folder that is your own", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("a folder as standard input or output would lead out of the box; redirect a file or a pipe")]
    FolderAsStream,
    #[error(
        "{0}: command not found in the box; check its name and `#!` line, grant it with --ro, or use -c for shell text"
    )]
    NotFound(String),
    #[error("cannot run {program}: {cause}; check that it is an executable file")]
    NotExecutable { program: String, cause: io::Error },
    #[error("the box's first process ended unexpectedly; run the command again")]
    Lost,
    /// One of the above, as init reported it.
    #[error("{message}")]
    Reported { status: u8, message: String },
}

impl Error {
    pub fn status(&self) -> u8 {
        match self {
            Self::NotExecutable { .. } => 126,
            Self::NotFound(_) => 127,
            Self::Reported { status, .. } => *status,
            _ => 125,
        }
    }
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}

/// What a launch needs besides the plan.
pub struct Launch<'a> {
    pub pty: Option<&'a PtySpec>,
    /// The launcher's handlers, which init removes from itself.
    pub signals: &'a Signals,
    /// A descriptor that is slow to close. Init closes it last, and nobody waits for init.
    pub slow_to_close: Option<BorrowedFd<'a>>,
    /// The limit on open files before the launcher raised its own.
    pub open_files: rustix::process::Rlimit,
}

/// A box whose set-up is done.
pub struct Started {
    pub running: Running,
    pub pty: Option<OwnedFd>,
    pub sockets: Sockets,
}

/// Where the box's connections arrive.
pub struct Sockets {
    pub proxy: TcpListener,
    /// The listed loopback addresses, which programs dial without a proxy.
    pub direct: Vec<TcpListener>,
    /// With a network of the box's own: its resolver, and the means to listen at more addresses.
    pub inside: Option<(UdpSocket, Doors)>,
}

pub struct Doors(Channel);

impl Doors {
    /// Listens at `address` in the box's network.
    pub fn open(&self, address: SocketAddr) -> io::Result<TcpListener> {
        self.0.send(&address, None)?;
        match self.0.receive::<i32>()?.ok_or(io::ErrorKind::BrokenPipe)? {
            (0, fd) => Ok(fd.ok_or(io::ErrorKind::InvalidData)?.into()),
            (errno, _) => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

/// The supervisor's hold on a box. The box ends when it is dropped, or when the launcher dies.
pub struct Running {
    init: Pid,
    channel: Channel,
}

impl Running {
    /// A lost request needs no handling: [`Self::next_event`] reports that init is gone.
    pub fn request(&self, request: Request) {
        let _ = self.channel.send(&request, None);
    }

    pub fn next_event(&self) -> Result<Event, Error> {
        self.receive().map(|(event, _)| event)
    }

    /// Returns once every process of the box is gone.
    pub fn kill(&self) {
        let _ = rustix::process::kill_process(self.init, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.init), WaitOptions::empty()));
    }

    fn receive(&self) -> Result<(Event, Option<OwnedFd>), Error> {
        match self.channel.receive() {
            Ok(Some((Event::Failed { status, message }, _))) => Err(Error::Reported { status, message }),
            Ok(Some(received)) => Ok(received),
            Ok(None) | Err(_) => Err(Error::Lost),
        }
    }
}

impl AsFd for Running {
    /// Readable when an event waits.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
