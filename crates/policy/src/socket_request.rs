//! The requests by which the proxy, which is outside the box's network namespace, gets sockets inside it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// A request to init, which answers with an errno, or with 0 and the socket.
#[derive(Serialize, Deserialize)]
pub enum SocketRequest {
    Listen(SocketAddr),
    /// Asks for an unconnected TCP socket, with which the proxy can reach a server in the box.
    Socket {
        is_ipv6: bool,
    },
}

/// The first byte of a connection to the proxy for which init has sent the password. Its length and its text follow.
pub const PREAMBLE: u8 = 1;
