//! The box's only way to the network: an HTTP and SOCKS proxy, and a name server. It parses what the box sends, so it
//! runs in a process of its own, which `confine` keeps from all files and programs. The launcher starts that process
//! at the box's first connection, and talks to it with the types in `messages`.
//!
//! This crate is a part of the `ralph-box` program and not an API. Anything in it may change in any release.

#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod ca;
mod client_hello;
#[cfg(target_os = "linux")]
mod confine;
mod connector;
mod credentials;
mod dial;
mod dns;
mod exchange;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod http;
mod intercept;
mod launcher;
mod link;
mod listeners;
pub mod messages;
mod meter;
mod process;
mod push;
mod relay;
mod replies;
mod slots;
mod socket_broker;
mod socks;
mod tunnel;
mod upstream;

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

pub use self::ca::CaKey;
pub use self::process::{FLAG, LAST_BYTES, main};
pub use self::upstream::connect_through;

/// How long a client may take to say what it wants.
const STALL_TIME: Duration = Duration::from_secs(10);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}
