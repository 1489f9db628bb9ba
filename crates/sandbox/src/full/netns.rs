//! The box's own network.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use sys::Channel;

use super::forbidden::{Stage, forbidden};
use super::plan::{PROXY, RESOLVER};
use crate::{Error, Event, failed, listen};

/// Moves the caller to the namespaces that the clone has left out, since the launcher would have waited for them. The
/// new network has only a loopback.
pub fn create() -> Result<(), Error> {
    sys::unshare_namespaces().map_err(forbidden(Stage::Extend, "create namespaces"))?;
    sys::bring_up_loopback().map_err(forbidden(Stage::Use, "bring up a loopback"))?;
    // The box's own setting: with no capability, a server could not otherwise have port 80.
    let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    Ok(())
}

/// Hands the supervisor the proxy's socket, then the resolver's.
pub fn open_proxy(supervisor: &Channel) -> Result<(), Error> {
    open(PROXY, supervisor)?;
    hand_out(UdpSocket::bind(RESOLVER), supervisor)
}

/// Hands the supervisor a listener.
pub fn open(address: SocketAddr, supervisor: &Channel) -> Result<(), Error> {
    hand_out(listen(address), supervisor)
}

fn hand_out(bound: std::io::Result<impl Into<OwnedFd>>, supervisor: &Channel) -> Result<(), Error> {
    let socket: OwnedFd = bound.map_err(forbidden(Stage::Use, "listen on the loopback"))?.into();
    supervisor.send(&Event::Descriptor, Some(socket.as_fd())).map_err(failed("reach the launcher"))
}
