//! Runs one tunnel, from any front end. It checks the ClientHello, and then either relays the bytes unchanged, or hands
//! the tunnel to `intercept` if the policy needs to see its requests.

use std::io::{self, Cursor};
use std::sync::Arc;

use hyper::body::Bytes;
use policy::{Target, WEB_PORTS};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::client_hello::{ClientHello, read_client_hello};
use crate::connection_pool::ConnectionPermit;
use crate::connector::Connector;
use crate::host_check::client_hello_problem;
use crate::intercept;
use crate::relay::{relay, reset_on_close, shutdown_write};
use crate::server_connection::Transport;
use crate::server_stream::ServerStream;

/// `early_bytes` is what the client sent before the tunnel was set up. Each direction ends independently, so a client
/// may finish sending and go on reading.
pub async fn serve(
    mut client: TcpStream,
    early_bytes: Bytes,
    mut server: ServerStream,
    target: Target,
    connector: Arc<Connector>,
    permit: ConnectionPermit,
) {
    let (network, mut first) = (connector.network(), Vec::new());
    let transport = {
        let ((from_client, to_client), (server_socket, sent, received)) = (client.split(), server.parts());
        let mut from_client = AsyncReadExt::chain(&early_bytes[..], from_client);
        let mut download = std::pin::pin!(relay(Vec::new(), server_socket, to_client.as_ref(), received));
        let (hello, has_ended) = {
            let mut hello = std::pin::pin!(read_client_hello(&mut from_client, &mut first));
            tokio::select! {
                biased;
                hello = &mut hello => (hello, false),
                // In ssh and other protocols, the server speaks first.
                ended = &mut download => match ended {
                    Ok(()) => (hello.await, true),
                    Err(_) => return reset_on_close(to_client.as_ref()),
                },
            }
        };
        let Ok(hello) = hello else { return };
        if let Some(problem) = client_hello_problem(&hello, &target.host) {
            let why = format_args!(": its TLS hello {problem}; connect to the host that you mean by its own name");
            return connector.report_refusal(&target.host, Some(target.port), why);
        }
        let is_tls = hello != ClientHello::NotTls;
        // On ports other than 80 and 443, the push guard lets through traffic that is clearly not HTTP.
        let may_push = network.may_push_to(&target) && (WEB_PORTS.contains(&target.port) || may_be_http(&first));
        let must_intercept = network.has_rules_for(&target) || network.meter_for(&target).is_some() || may_push;
        first.extend_from_slice(from_client.get_ref().0);
        if !(must_intercept || (is_tls && network.inspects(&target))) {
            let upload = async {
                // An error here is ignored: if the server stops reading, its reply must still reach the client.
                let _ = relay(first, to_client.as_ref(), server_socket, sent)
                    .await
                    .or_else(|_| shutdown_write(server_socket));
                permit.has_sent_all();
                io::Result::Ok(())
            };
            if tokio::try_join!(upload, async { if has_ended { Ok(()) } else { download.await } }).is_err() {
                reset_on_close(to_client.as_ref());
            }
            return;
        }
        match hello {
            ClientHello::Valid { offers_http2, .. } => Transport::Tls { offers_http2 },
            ClientHello::NotTls | ClientHello::Malformed => Transport::Plain,
        }
    };
    let (from_client, to_client) = client.into_split();
    let client = tokio::io::join(Cursor::new(first).chain(from_client), to_client);
    Box::pin(intercept::serve(client, server, transport, target, connector, permit)).await;
}

/// Whether a server could take these first bytes for an HTTP request. Any printable text could be a method, so the only
/// text that is ruled out is a whole line with no slash, as ssh, SMTP and Redis send. Servers skip an empty line.
fn may_be_http(first: &[u8]) -> bool {
    let line = first.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_other = line.ends_with(b"\n") && !line.trim_ascii().is_empty() && !line.contains(&b'/');
    !is_other && first.first().is_some_and(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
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
        assert!(!may_be_http(b"*2\r\n$3\r\nGET\r\n$2\r\n/a\r\n") && !may_be_http(b"EHLO a.test\r\n"));
    }
}
