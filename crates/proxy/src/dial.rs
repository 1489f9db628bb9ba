//! Connects to the first of several addresses that answers, in the manner of Happy Eyeballs (RFC 8305).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// How long an attempt runs alone before the next address is tried in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Alternates between IPv6 and IPv4 addresses, so that a dead route for one of them costs little time.
pub async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    /// More attempts would use more file descriptors than are reserved for one connection.
    const MAX_ATTEMPTS: usize = 2;
    let (preferred, other): (Vec<SocketAddr>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv6() == addresses[0].is_ipv6());
    let mut waiting = (0..addresses.len())
        .flat_map(|turn| [preferred.get(turn), other.get(turn)])
        .flatten()
        .copied()
        .collect::<Vec<_>>()
        .into_iter();
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if attempts.len() < MAX_ATTEMPTS
            && let Some(address) = waiting.next()
        {
            attempts.spawn(TcpStream::connect(address));
        }
        match tokio::time::timeout(ATTEMPT_DELAY, attempts.join_next()).await {
            Ok(Some(Ok(Ok(server)))) => return server.set_nodelay(true).map(|()| server),
            Ok(Some(Ok(Err(cause)))) => last_error = cause,
            Ok(None) => return Err(last_error),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}
