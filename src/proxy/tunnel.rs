//! Relays bytes both ways, once any TLS hello has been seen to name the tunnel's host.

use std::io;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::Slot;
use super::gate::Gate;
use crate::policy::{Host, Target};

const BUFFER: usize = 64 << 10;

/// What a client's first bytes are.
#[derive(Debug, PartialEq, Eq)]
enum Opening {
    NotTls,
    /// With the name that it asks for, if any.
    Hello(Option<Host>),
    Malformed,
}

/// Each direction ends by itself, so a client may finish sending and go on reading.
pub async fn relay(
    client: impl AsyncRead + AsyncWrite,
    mut server: TcpStream,
    target: &Target,
    gate: &Gate,
    slot: &Slot,
) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = server.split();
    let upward = async {
        let mut first = Vec::new();
        let opening = read_opening(&mut from_client, &mut first).await?;
        if let Some(problem) = mismatch(&opening, &target.host) {
            gate.tell(format_args!(
                "refused {target}: its TLS hello {problem}; connect to the host that you mean by its own name"
            ));
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // If the server stops reading, what it has said must still arrive.
        let _ = copy(first.as_slice().chain(from_client), &mut to_server).await;
        slot.has_sent_all();
        io::Result::Ok(())
    };
    // Not held up by the check: in ssh and other protocols, the server speaks first.
    let _ = tokio::try_join!(upward, copy(from_server, &mut to_client));
}

async fn copy(from: impl AsyncRead + Unpin, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let copied = tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), to).await;
    copied.and(to.shutdown().await)
}

fn mismatch(opening: &Opening, host: &Host) -> Option<String> {
    match (opening, host) {
        (Opening::NotTls, _) | (Opening::Hello(None), Host::Address(_)) => None,
        (Opening::Hello(Some(named)), _) => (named != host).then(|| format!("names {named}")),
        (Opening::Hello(None), Host::Name(_)) => Some("names no host".into()),
        (Opening::Malformed, _) => Some("is malformed".into()),
    }
}

/// Reads into `seen` until it knows. rustls bounds the hello's size.
async fn read_opening(client: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> io::Result<Opening> {
    let mut acceptor = Acceptor::default();
    let mut given = 0;
    loop {
        seen.reserve(4096);
        let ended = client.read_buf(seen).await? == 0;
        match seen.as_slice() {
            // Any kind of TLS record: some servers skip an alert that comes before the hello.
            [20..=24] if !ended => continue,
            [20..=24, 3, ..] if ended || seen.len() > 2 * BUFFER => return Ok(Opening::Malformed),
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
