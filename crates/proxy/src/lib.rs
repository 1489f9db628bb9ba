//! The box's only way to the network: an HTTP and SOCKS proxy, and a name server. It parses what the box sends, so it
//! runs in its own `process`, which `confine` cuts off from all files and programs. The launcher starts that process at
//! the box's first connection, and talks to it with the types in `messages`.
//!
//! - **Clients arrive** at `http`, `socks`, or `dns` and its `listeners`.
//! - **A host is judged** in `host_check`. Only `connector` opens a connection out of the box, and it asks there first.
//! - **Bytes pass** through `tunnel` to `relay`, or through `intercept` to `forwarder` and `server_connection` if the
//!   requests must be read.
//! - **A request is judged** in `request_check` and `push_check`, and its tokens are counted in `meter`.
//! - **Keys are held** in `ca`, which has the CA's private key, and in `connector`'s copy of the policy, which has the
//!   user's secrets. Only `secret_injection` puts one into a request, and `renewal` has it replaced.
//!   `upstream` has the upstream proxy's password.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod ca;
mod client;
mod client_hello;
#[cfg(target_os = "linux")]
mod confine;
mod connection_pool;
mod connector;
mod dial;
mod dns;
mod forwarder;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod host_check;
mod http;
mod http_util;
mod intercept;
mod launcher;
mod listeners;
pub mod messages;
mod meter;
mod own_credential;
mod process;
mod push_check;
mod questions;
mod redaction;
mod relay;
mod renewal;
mod request_check;
mod secret_injection;
mod server_connection;
mod server_stream;
mod socket_broker;
mod socks;
mod srt_reply;
mod tunnel;
mod upstream;
pub mod usage;

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::ca::CaKey;
pub use self::client::post;
pub use self::own_credential::ModelHosts;
pub use self::process::{FLAG, LAST_BYTES, main};
pub use self::upstream::connect_through;

/// How long a client may take over a handshake or a request's head, before the proxy gives up on it.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}
