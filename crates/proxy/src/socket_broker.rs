//! Asks the box's init process for sockets in the box's network namespace, which the proxy itself is outside of.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use policy::SocketRequest;
use sys::Channel;

pub struct SocketBroker(pub Channel);

impl SocketBroker {
    pub fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        self.ask(&SocketRequest::Listen(address)).map(Into::into)
    }

    /// An unconnected TCP socket, for connecting to a server in the box.
    pub fn socket(&self, is_ipv6: bool) -> io::Result<OwnedFd> {
        self.ask(&SocketRequest::Socket { is_ipv6 })
    }

    fn ask(&self, request: &SocketRequest) -> io::Result<OwnedFd> {
        self.0.send(request, None)?;
        match self.0.receive::<i32>()?.ok_or(io::ErrorKind::BrokenPipe)? {
            (0, fd) => Ok(fd.ok_or(io::ErrorKind::InvalidData)?),
            (errno, _) => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
