//! The sockets through which a box's connections reach the proxy.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use policy::SocketRequest;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};
use sys::Channel;

/// Where the box's connections arrive.
pub struct Sockets {
    pub proxy: TcpListener,
    /// Where the host's programs can reach the proxy too: the `user:password` that the box has.
    pub credentials: Option<String>,
    /// The listed loopback addresses, which programs dial without a proxy.
    pub direct: Vec<TcpListener>,
    /// With a network of the box's own: its resolver, and the channel on which init answers a [`policy::SocketRequest`].
    pub inside: Option<(UdpSocket, Channel)>,
}

/// With room for a burst of connections, which may come before the proxy has started.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Each connection of a box takes descriptors outside it. Returns the limit as it was.
pub fn raise_open_files() -> Rlimit {
    let before = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: before.maximum.or(Some(10240)), ..before });
    before
}

pub fn open_door(proxy: &Channel) -> Option<()> {
    let made = match proxy.receive().ok()??.0 {
        SocketRequest::Listen(address) => listen(address).map(OwnedFd::from),
        SocketRequest::Socket { is_ipv6 } => {
            let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
            rustix::net::socket(family, SocketType::STREAM, None).map_err(Into::into)
        }
    };
    match made {
        Ok(socket) => proxy.send(&0, Some(socket.as_fd())).ok(),
        Err(cause) => proxy.send(&cause.raw_os_error().unwrap_or(libc::EINVAL), None).ok(),
    }
}
