//! The sockets through which a box's connections reach the proxy.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use policy::SocketRequest;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};
use sys::Channel;

/// The sockets on which the box's connections arrive.
pub struct Sockets {
    pub proxy: TcpListener,
    /// The `user:password` that the box sends to the proxy. It is set if the host's programs can reach the proxy too.
    pub credentials: Option<String>,
    /// Listeners for the allowed loopback addresses, which programs connect to without a proxy.
    pub direct: Vec<TcpListener>,
    /// With a network namespace, the DNS socket in it and the channel for sending init a [`SocketRequest`].
    pub inside: Option<(UdpSocket, Channel)>,
}

/// Listens with the largest backlog, because a burst of connections may arrive before the proxy has started.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Raises the limit on open files, since each connection of a box needs descriptors outside it. Returns the old limit.
pub fn raise_open_files() -> Rlimit {
    let before = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: before.maximum.or(Some(10240)), ..before });
    before
}

/// Creates the socket that the proxy asks for, in init's network namespace. Returns `None` if the proxy is gone.
pub fn answer_socket_request(proxy: &Channel) -> Option<()> {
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
