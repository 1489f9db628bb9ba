//! Sets up the box's network namespace.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use sys::Channel;

use super::forbidden::{Stage, forbidden};
use super::plan::{PROXY, RESOLVER};
use crate::{Error, Event, failed, listen};

/// Moves init to new network, IPC, UTS and cgroup namespaces. The network has only a loopback. These are not created by
/// `clone`, because the launcher would have to wait for them.
pub fn create() -> Result<(), Error> {
    sys::unshare_namespaces().map_err(forbidden(Stage::CreateNested, "create namespaces"))?;
    sys::bring_up_loopback().map_err(forbidden(Stage::Use, "bring up a loopback"))?;
    // This affects only the new namespace. It lets a server without capabilities listen on a port such as 80.
    let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    Ok(())
}

/// Sends the launcher the proxy's listener, and then the DNS socket.
pub fn open_proxy(launcher: &Channel) -> Result<(), Error> {
    open(PROXY, launcher)?;
    send_socket(UdpSocket::bind(RESOLVER), launcher)
}

/// Listens on `address`, and sends the listener to the launcher.
pub fn open(address: SocketAddr, launcher: &Channel) -> Result<(), Error> {
    send_socket(listen(address), launcher)
}

fn send_socket(bound: std::io::Result<impl Into<OwnedFd>>, launcher: &Channel) -> Result<(), Error> {
    let socket: OwnedFd = bound.map_err(forbidden(Stage::Use, "listen on the loopback"))?.into();
    launcher.send(&Event::Descriptor, Some(socket.as_fd())).map_err(failed("reach the launcher"))
}
