//! The box's own network. It takes about as long to make as the view does, so the process that will become the
//! command makes it meanwhile, and init joins it there.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::thread::LinkNameSpaceType;

use super::plan::{PROXY, RESOLVER};
use crate::backend::channel::Channel;
use crate::backend::obstacle::{Stage, forbidden};
use crate::backend::{Error, Event, failed};
use crate::sys;

/// Moves the caller to a new network, with only a loopback.
pub fn create() -> Result<(), Error> {
    sys::leave_network().map_err(forbidden(Stage::Extend, "create namespaces"))?;
    sys::bring_up_loopback().map_err(forbidden(Stage::Use, "bring up a loopback"))
}

/// Hands the supervisor a listener for each of `direct`, then the proxy's and the resolver's. Returns the namespace.
/// `proc` is the host's, as the root may be switched at any moment.
pub fn furnish(proc: &OwnedFd, direct: &[SocketAddr], supervisor: &Channel) -> Result<OwnedFd, Error> {
    let open = |name, flags| rustix::fs::openat(proc, name, flags | OFlags::CLOEXEC, Mode::empty());
    // The box's own setting: with no capability, a server could not otherwise have port 80.
    if let Ok(setting) = open("sys/net/ipv4/ip_unprivileged_port_start", OFlags::WRONLY) {
        let _ = File::from(setting).write_all(b"0");
    }
    let hand_out =
        |fd: OwnedFd| supervisor.send(&Event::Descriptor, Some(fd.as_fd())).map_err(failed("reach the launcher"));
    for address in direct.iter().chain([&PROXY]) {
        hand_out(TcpListener::bind(address).map_err(forbidden(Stage::Use, "listen on the loopback"))?.into())?;
    }
    hand_out(UdpSocket::bind(RESOLVER).map_err(forbidden(Stage::Use, "listen on the loopback"))?.into())?;
    open("self/ns/net", OFlags::RDONLY).map_err(forbidden(Stage::Use, "open the box's network"))
}

/// Init opens the doors there, and the box's /proc shows init's network.
pub fn join(namespace: &OwnedFd) -> Result<(), Error> {
    rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .map_err(forbidden(Stage::Use, "join the box's network"))
}
