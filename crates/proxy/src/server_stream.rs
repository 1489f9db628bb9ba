//! A TCP stream to a server. It counts its bytes, and reports the totals to the launcher when it closes.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::header::HeaderValue;
use policy::Target;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::launcher::Launcher;
use crate::messages::Report;

/// Who reads the bytes that are written to a stream.
#[derive(Clone, Default)]
pub enum Peer {
    /// The target itself, directly or through a tunnel.
    #[default]
    Server,
    /// The upstream proxy, which needs a whole URL in each request, and these credentials.
    UpstreamProxy { credentials: Option<HeaderValue> },
}

pub struct ServerStream {
    stream: TcpStream,
    target: Target,
    pub peer: Peer,
    launcher: Arc<Launcher>,
    sent: u64,
    received: u64,
}

impl ServerStream {
    pub fn new(stream: TcpStream, target: Target, peer: Peer, launcher: Arc<Launcher>) -> Self {
        Self { stream, target, peer, launcher, sent: 0, received: 0 }
    }

    /// The socket, and the counters of bytes sent and received. A caller that uses the socket must update them.
    pub fn parts(&mut self) -> (&TcpStream, &mut u64, &mut u64) {
        (&self.stream, &mut self.sent, &mut self.received)
    }
}

impl Drop for ServerStream {
    fn drop(&mut self) {
        self.launcher.report(&Report::Closed { target: self.target.clone(), sent: self.sent, received: self.received });
    }
}

impl AsyncRead for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.received += (buffer.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ServerStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.sent += length as u64;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
