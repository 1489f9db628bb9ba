//! How the proxy, which is outside a box's network namespace, gets sockets inside it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Init answers with an errno, or with 0 and the socket.
#[derive(Serialize, Deserialize)]
pub enum SocketRequest {
    Listen(SocketAddr),
    /// A TCP socket with which to reach the box's servers.
    Socket {
        is_ipv6: bool,
    },
}
