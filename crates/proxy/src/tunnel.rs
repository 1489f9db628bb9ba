//! One tunnel, from whichever front end. Its bytes are relayed, unless its requests must be read.

use std::io::{self, Cursor};
use std::sync::Arc;

use hyper::body::Bytes;
use policy::{Target, WEB_PORTS};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::client_hello::{Opening, mismatch, read_opening};
use crate::connector::Connector;
use crate::intercept;
use crate::link::Link;
use crate::relay::{break_off, end, relay};
use crate::slots::Slot;

/// `early` is what the client has sent already. Each direction ends by itself, so a client may finish sending and go
/// on reading.
pub async fn serve(
    mut client: TcpStream,
    early: Bytes,
    mut server: Link,
    target: Target,
    connector: Arc<Connector>,
    slot: Slot,
) {
    let (network, mut first) = (connector.network(), Vec::new());
    let is_tls = {
        let ((from_client, to_client), (far, sent, received)) = (client.split(), server.parts());
        let mut from_client = AsyncReadExt::chain(&early[..], from_client);
        let mut downward = std::pin::pin!(relay(Vec::new(), far, to_client.as_ref(), received));
        let (opening, has_ended) = {
            let mut opening = std::pin::pin!(read_opening(&mut from_client, &mut first));
            tokio::select! {
                biased;
                opening = &mut opening => (opening, false),
                // In ssh and other protocols, the server speaks first.
                ended = &mut downward => match ended {
                    Ok(()) => (opening.await, true),
                    Err(_) => return break_off(to_client.as_ref()),
                },
            }
        };
        let Ok(opening) = opening else { return };
        if let Some(problem) = mismatch(&opening, &target.host) {
            let why = format_args!(": its TLS hello {problem}; connect to the host that you mean by its own name");
            return connector.refuse(&target.host, Some(target.port), why);
        }
        let is_tls = opening != Opening::NotTls;
        // On other ports, the push guard lets by what is plainly another protocol.
        let may_push = network.push.is_some() && (WEB_PORTS.contains(&target.port) || may_be_http(&first));
        let is_read = network.has_rules_for(&target) || network.meter_for(&target).is_some() || may_push;
        first.extend_from_slice(from_client.get_ref().0);
        if !(is_read || (is_tls && network.reads(&target))) {
            let upward = async {
                // If the server stops reading, what it has said must still arrive.
                let _ = relay(first, to_client.as_ref(), far, sent).await.or_else(|_| end(far));
                slot.has_sent_all();
                io::Result::Ok(())
            };
            if tokio::try_join!(upward, async { if has_ended { Ok(()) } else { downward.await } }).is_err() {
                break_off(to_client.as_ref());
            }
            return;
        }
        is_tls
    };
    let (from_client, to_client) = client.into_split();
    let client = tokio::io::join(Cursor::new(first).chain(from_client), to_client);
    Box::pin(intercept::serve(client, server, is_tls, target, connector, slot)).await;
}

/// Any printable text may be a method, so only ssh's whole greeting is sure to be none.
fn may_be_http(first: &[u8]) -> bool {
    let line = first.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_ssh = line.starts_with(b"SSH-2.0-") && line.ends_with(b"\n") && !line.contains(&b'/');
    !is_ssh && first.first().is_some_and(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_a_server_could_take_for_a_request_is_read() {
        for first in ["GET /", "_X / HTTP/1.1\r\n", "SSH-2.0-x / HTTP/1.1\r\n", "SSH-2.0-x", "\r\nPOST", "1 /"] {
            assert!(may_be_http(first.as_bytes()), "{first}");
        }
        assert!(!may_be_http(b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n\0\0/") && !may_be_http(b"\0\0\0\x08"));
    }
}
