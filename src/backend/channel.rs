//! Messages, each with at most one descriptor, between the supervisor and init.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Error, Obstacle, failed};
use crate::policy::FileCall;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// The private folders are there, and the files to be covered are watched.
    Furnish,
    /// The run is on record.
    Start,
    /// To the command, or with `group` to whatever has the terminal.
    Signal {
        number: i32,
        group: bool,
    },
    /// Stop every process.
    Pause,
    Resume,
    /// Kill every process.
    End,
    /// The host may have replaced a hidden or guarded file.
    Protect,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It comes with a descriptor for the supervisor.
    Descriptor,
    Ready,
    Failed {
        status: u8,
        message: String,
    },
    /// Namespaces can't be used here.
    Forbidden {
        obstacle: Obstacle,
        cause: String,
    },
    /// Init refused the box something; this says what and how to allow it.
    Refused(String),
    Looked(Look),
    /// The caller waits until the launcher answers under this number.
    Call(u64, FileCall),
    /// The kernel would not hand init the box's calls, for this reason.
    NoListener(String),
    /// Init is ending the box for this.
    Exceeded(Excess),
    /// The command was stopped by this signal.
    Stopped(i32),
    /// The command has ended, and every other process has been ended.
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signalled(i32),
}

/// What the proxy asks init for.
#[derive(Serialize, Deserialize)]
pub enum Door {
    Listen(std::net::SocketAddr),
    Socket { is_ipv6: bool },
}

/// A traced command's use of a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Look {
    pub path: String,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Find,
    Read,
    Write,
}

/// The limit that ended a box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Excess {
    Memory,
    Pids,
    Timeout,
}

/// A stream of JSON messages, each after two bytes of length.
pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> Result<(Self, Self), Error> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other))).map_err(failed("talk to the box"))
    }

    #[cfg(target_os = "linux")]
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.send_with(message, fd.as_slice(), SendFlags::empty())
    }

    /// For news that the box can cause at will: if the other end is not reading, waiting could block both.
    pub fn send_or_drop(&self, event: &Event) {
        let _ = self.send_with(event, &[], SendFlags::DONTWAIT);
    }

    fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>], flags: SendFlags) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let length = u16::try_from(bytes.len()).map_err(io::Error::other)?.to_ne_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // One call for a whole message, so that those of two threads never mix.
        retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&length), IoSlice::new(&bytes)], &mut control, flags)
        })?;
        Ok(())
    }

    /// For what is too long for a message. No other thread may be sending.
    pub fn send_packed(&self, content: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_allocvec(content).map_err(io::Error::other)?;
        io::Write::write_all(&mut &self.0, &[bytes.len().to_ne_bytes().as_slice(), &bytes].concat())
    }

    #[cfg(target_os = "linux")]
    pub fn receive_packed<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut length = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }

    /// `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut length = [0; 2];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive =
            || rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::WAITALL);
        if retry_on_intr(receive)?.bytes < length.len() {
            return Ok(None);
        }
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let mut bytes = vec![0; u16::from_ne_bytes(length).into()];
        (&self.0).read_exact(&mut bytes)?;
        Ok(Some((serde_json::from_slice(&bytes)?, fd)))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
