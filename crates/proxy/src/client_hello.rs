//! What a tunnel's first bytes are.

use std::io;

use policy::Host;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::STALL_TIME;

const LONGEST_HELLO: usize = 128 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    NotTls,
    /// With the name that it asks for, if any.
    Hello(Option<Host>),
    Malformed,
}

pub fn mismatch(opening: &Opening, host: &Host) -> Option<String> {
    match (opening, host) {
        (Opening::NotTls, _) | (Opening::Hello(None), Host::Address(_)) => None,
        (Opening::Hello(Some(named)), _) => (!named.is_same_as(host)).then(|| format!("names {named}")),
        (Opening::Hello(None), Host::Name(_)) => Some("names no host".into()),
        (Opening::Malformed, _) => Some("is malformed".into()),
    }
}

/// Reads into `seen` until it knows. rustls bounds the hello's size.
pub async fn read_opening(client: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> io::Result<Opening> {
    let mut acceptor = Acceptor::default();
    let mut given = 0;
    loop {
        seen.reserve(4096);
        // Before the first byte there is no hurry: the client may be waiting for the server.
        let patience = if seen.is_empty() { std::time::Duration::MAX } else { STALL_TIME };
        let ended = tokio::time::timeout(patience, client.read_buf(seen)).await.unwrap_or(Ok(0))? == 0;
        match seen.as_slice() {
            // Any kind of TLS record: some servers skip an alert that comes before the hello.
            [20..=24] if !ended => continue,
            [20..=24, 3, ..] if ended || seen.len() > LONGEST_HELLO => return Ok(Opening::Malformed),
            [20..=24, 3, ..] => {}
            _ => return Ok(Opening::NotTls),
        }
        while given < seen.len() {
            let Ok(taken @ 1..) = acceptor.read_tls(&mut &seen[given..]) else { return Ok(Opening::Malformed) };
            given += taken;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let name = accepted.client_hello().server_name().map(str::parse).transpose();
                    return Ok(name.map_or(Opening::Malformed, Opening::Hello));
                }
                Err(_) => return Ok(Opening::Malformed),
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

    async fn opening(bytes: &[u8]) -> Opening {
        let (mut writer, mut reader) = tokio::io::duplex(1);
        let bytes = bytes.to_vec();
        tokio::spawn(async move { writer.write_all(&bytes).await });
        read_opening(&mut reader, &mut Vec::new()).await.unwrap()
    }

    #[tokio::test]
    async fn a_hello_is_read_however_it_is_cut_up() {
        for record in [1000, 7] {
            assert_eq!(opening(&hello("A.test", record)).await, Opening::Hello(Some(Host::Name("a.test".into()))));
        }
    }

    #[tokio::test]
    async fn what_only_starts_like_tls_is_malformed() {
        let whole = hello("a.test", 1000);
        assert_eq!(opening(&whole[..30]).await, Opening::Malformed);
        assert_eq!(opening(&[&[21, 3, 3, 0, 2, 1, 90][..], &whole].concat()).await, Opening::Malformed);
        assert_eq!(opening(b"SSH-2.0-x\r\n").await, Opening::NotTls);
        assert_eq!(opening(b"").await, Opening::NotTls);
    }
}
