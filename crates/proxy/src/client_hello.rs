//! Reads the TLS ClientHello at the start of a tunnel, to learn which server name it asks for.

use std::io;

use policy::Host;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{CLIENT_TIMEOUT, ca};

const MAX_HELLO_SIZE: usize = 128 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum ClientHello {
    NotTls,
    Valid {
        /// The server name (SNI), if there is one.
        name: Option<Host>,
        offers_http2: bool,
    },
    Malformed,
}

/// Reads until it has a whole ClientHello, or knows that none is coming. Every byte read is appended to `seen`, for
/// the caller to pass on.
pub async fn read_client_hello(client: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> io::Result<ClientHello> {
    let mut acceptor = Acceptor::default();
    let mut consumed = 0;
    loop {
        seen.reserve(4096);
        // The first byte has no timeout, because the client may be waiting for the server to speak.
        let timeout = if seen.is_empty() { std::time::Duration::MAX } else { CLIENT_TIMEOUT };
        let ended = tokio::time::timeout(timeout, client.read_buf(seen)).await.unwrap_or(Ok(0))? == 0;
        match seen.as_slice() {
            // Any type of TLS record counts as TLS, because some servers skip an alert that precedes the ClientHello.
            [20..=24] if !ended => continue,
            [20..=24, 3, ..] if ended || seen.len() > MAX_HELLO_SIZE => return Ok(ClientHello::Malformed),
            [20..=24, 3, ..] => {}
            _ => return Ok(ClientHello::NotTls),
        }
        while consumed < seen.len() {
            let Ok(taken @ 1..) = acceptor.read_tls(&mut &seen[consumed..]) else { return Ok(ClientHello::Malformed) };
            consumed += taken;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let offers_http2 = hello.alpn().into_iter().flatten().any(|protocol| protocol == ca::HTTP2);
                    let name = hello.server_name().map(str::parse).transpose();
                    return Ok(name.map_or(ClientHello::Malformed, |name| ClientHello::Valid { name, offers_http2 }));
                }
                Err(_) => return Ok(ClientHello::Malformed),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn sized(width: usize, body: &[u8]) -> Vec<u8> {
        [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
    }

    /// A TLS 1.2 hello, in records of at most `record` bytes.
    fn hello(name: &str, record: usize) -> Vec<u8> {
        let server_name =
            [&[0, 0][..], &sized(2, &sized(2, &[&[0][..], &sized(2, name.as_bytes())].concat()))].concat();
        let extensions = [server_name.as_slice(), &[0, 13, 0, 4, 0, 2, 4, 3]].concat();
        let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xc0, 0x2b, 1, 0], &sized(2, &extensions)].concat();
        let message = [&[1][..], &sized(3, &body)].concat();
        message.chunks(record).flat_map(|part| [&[22, 3, 1][..], &sized(2, part)].concat()).collect()
    }

    async fn parsed(bytes: &[u8]) -> ClientHello {
        let (mut writer, mut reader) = tokio::io::duplex(1);
        let bytes = bytes.to_vec();
        tokio::spawn(async move { writer.write_all(&bytes).await });
        read_client_hello(&mut reader, &mut Vec::new()).await.unwrap()
    }

    #[tokio::test]
    async fn a_hello_is_read_however_it_is_cut_up() {
        for record in [1000, 7] {
            assert_eq!(
                parsed(&hello("A.test", record)).await,
                ClientHello::Valid { name: Some(Host::Name("a.test".into())), offers_http2: false }
            );
        }
    }

    #[tokio::test]
    async fn what_only_starts_like_tls_is_malformed() {
        let whole = hello("a.test", 1000);
        assert_eq!(parsed(&whole[..30]).await, ClientHello::Malformed);
        assert_eq!(parsed(&[&[21, 3, 3, 0, 2, 1, 90][..], &whole].concat()).await, ClientHello::Malformed);
        assert_eq!(parsed(b"SSH-2.0-x\r\n").await, ClientHello::NotTls);
        assert_eq!(parsed(b"").await, ClientHello::NotTls);
    }
}
