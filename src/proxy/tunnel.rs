//! One tunnel, from whichever front end. Its bytes are relayed, unless its requests must be read.

use std::io::{self, Cursor};
use std::sync::Arc;

use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::gate::Gate;
use super::link::Link;
use super::opening::{Opening, mismatch, read_opening};
use super::{Slot, Stream, opened};
use crate::policy::{Target, WEB_PORTS};

const BUFFER: usize = 64 << 10;

/// Each direction ends by itself, so a client may finish sending and go on reading.
pub async fn serve(client: impl Stream, server: Link, target: Target, gate: Arc<Gate>, slot: Slot) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = tokio::io::split(server);
    let mut from_server = BufReader::with_capacity(BUFFER, from_server);
    let network = gate.network();
    let mut first = Vec::new();
    let opening = {
        let mut opening = std::pin::pin!(read_opening(&mut from_client, &mut first));
        tokio::select! {
            biased;
            opening = &mut opening => opening,
            // In ssh and other protocols, the server speaks first. What is not yet written stays in the buffer.
            _ = copy(&mut from_server, &mut to_client) => opening.await,
        }
    };
    let Ok(opening) = opening else { return };
    if let Some(problem) = mismatch(&opening, &target.host) {
        let why = format_args!(": its TLS hello {problem}; connect to the host that you mean by its own name");
        return gate.refuse(&target.host, Some(target.port), why);
    }
    let is_tls = opening != Opening::NotTls;
    // On other ports, the push guard lets by what is plainly another protocol.
    let may_push = network.push.is_some() && (WEB_PORTS.contains(&target.port) || may_be_http(&first));
    let from_client = Cursor::new(first).chain(from_client);
    if (is_tls && network.reads(&target))
        || network.has_rules_for(&target)
        || network.meter_for(&target).is_some()
        || may_push
    {
        let (client, server) = (tokio::io::join(from_client, to_client), from_server.into_inner().unsplit(to_server));
        return opened::serve(client, server, is_tls, target, gate, slot).await;
    }
    let upward = async {
        // If the server stops reading, what it has said must still arrive.
        let _ = copy(&mut BufReader::with_capacity(BUFFER, from_client), &mut to_server).await;
        slot.has_sent_all();
        io::Result::Ok(())
    };
    let _ = tokio::try_join!(upward, copy(&mut from_server, &mut to_client));
}

/// Any printable text may be a method, so only ssh's whole greeting is sure to be none.
fn may_be_http(first: &[u8]) -> bool {
    let line = first.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_ssh = line.starts_with(b"SSH-2.0-") && line.ends_with(b"\n") && !line.contains(&b'/');
    !is_ssh && first.first().is_some_and(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

async fn copy(from: &mut (impl AsyncBufRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let copied = tokio::io::copy_buf(from, to).await;
    copied.and(to.shutdown().await)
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
