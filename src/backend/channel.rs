//! Messages, each with at most one descriptor, between the supervisor and init.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const LONGEST_MESSAGE: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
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

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    pub fn send(&self, message: &impl Serialize, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let fds = fd.as_slice();
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        retry_on_intr(|| rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let mut bytes = vec![0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut receive =
            || rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC);
        let length = loop {
            match receive() {
                // A peer that closed with our messages unread resets us once. Its own last message is still there.
                Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
                received => break received?.bytes,
            }
        };
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Ok(if length == 0 { None } else { Some((serde_json::from_slice(&bytes[..length])?, fd)) })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
