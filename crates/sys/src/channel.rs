//! A Unix socket over which two of ralph-box's processes send messages and pass descriptors.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A stream of JSON messages, each preceded by its length in two bytes.
pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other)))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes a send or a receive fail once it has waited this long, in case the other process can't be trusted.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout)).and_then(|()| self.0.set_write_timeout(Some(timeout)))
    }

    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.send_with(message, fd.as_slice(), SendFlags::empty())
    }

    /// Sends without blocking. Use it for a message that a box can trigger at will, or a full socket could deadlock us.
    pub fn send_or_drop(&self, message: &impl Serialize) {
        // macOS ignores the flag when the socket is full.
        let has_room = || poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1);
        if cfg!(target_os = "linux") || has_room() {
            let _ = self.send_with(message, &[], SendFlags::DONTWAIT);
        }
    }

    fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>], flags: SendFlags) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let length = u16::try_from(bytes.len()).map_err(io::Error::other)?.to_ne_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // The whole message goes in one call, so that the messages of two threads never interleave.
        retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&length), IoSlice::new(&bytes)], &mut control, flags)
        })?;
        Ok(())
    }

    /// Sends a value of any size, encoded with postcard. No other thread may send at the same time.
    pub fn send_packed(&self, content: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_allocvec(content).map_err(io::Error::other)?;
        [bytes.len().to_ne_bytes().as_slice(), &bytes]
            .iter()
            .try_for_each(|part| io::Write::write_all(&mut &self.0, part))
    }

    pub fn receive_packed<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut length = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }

    /// Returns the next message and its descriptor, if it has one. Returns `None` once the other end is closed.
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
        fd.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::CLOEXEC))?;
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

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}
