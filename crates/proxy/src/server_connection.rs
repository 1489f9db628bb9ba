//! The HTTP connection to the server behind one client's connection. It is opened again if the server closes it.

use std::io;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use policy::Target;
use rustls::pki_types::ServerName;
use tokio::io::BufReader;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use crate::connector::{Connector, Payload};
use crate::host_check::ConnectError;
use crate::http_util::{Body, MAX_BUFFER_SIZE, Reply, Windows};
use crate::secret_injection::InjectedSecrets;
use crate::server_stream::{Peer, ServerStream};
use crate::{CLIENT_TIMEOUT, Stream, ca};

/// rustls reads 4 KiB at a time, which would take a system call each.
const READ_SIZE: usize = 128 << 10;

/// What a client has spoken to the proxy, which is what the proxy speaks to the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Plain,
    Tls { offers_http2: bool },
}

pub struct ServerConnection {
    connector: Arc<Connector>,
    target: Target,
    transport: Transport,
    state: Mutex<State>,
}

enum State {
    Closed,
    /// The connection that was opened for the tunnel.
    Unused(ServerStream),
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl ServerConnection {
    pub fn new(connector: Arc<Connector>, target: Target, transport: Transport, unused: Option<ServerStream>) -> Self {
        Self { connector, target, transport, state: Mutex::new(unused.map_or(State::Closed, State::Unused)) }
    }

    pub fn is_tls(&self) -> bool {
        self.transport != Transport::Plain
    }

    /// Starts TLS on the tunnel's connection, and returns whether the server has chosen HTTP/1.1. If that fails, the
    /// first request tries again and gets the error.
    pub async fn chooses_http1(&mut self) -> bool {
        if let State::Unused(stream) = std::mem::replace(self.state.get_mut(), State::Closed) {
            *self.state.get_mut() = self.handshake(stream).await.unwrap_or(State::Closed);
        }
        matches!(self.state.get_mut(), State::Http1(_))
    }

    /// `request` has a path and a `Host` header, as in HTTP/1.1.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        injected: &mut InjectedSecrets,
    ) -> Result<Reply, ConnectError> {
        let unreachable = |cause: io::Error| {
            self.connector.report_unreachable(&self.target, ConnectError::Unreachable(self.target.clone(), cause))
        };
        let failed = |cause| unreachable(io::Error::other(cause));
        let (mut state, mut is_new) = (self.state.lock().await, false);
        loop {
            *state = match std::mem::replace(&mut *state, State::Closed) {
                State::Closed if is_new => return Err(unreachable(io::ErrorKind::ConnectionAborted.into())),
                State::Closed => {
                    let payload = if self.is_tls() { Payload::Tunnel } else { Payload::Request };
                    let stream = self.connector.connect(&self.target, payload).await?;
                    is_new = true;
                    let Peer::UpstreamProxy { credentials } = stream.peer.clone() else {
                        *state = self.handshake(stream).await.map_err(unreachable)?;
                        continue;
                    };
                    // An upstream proxy needs a whole URL, and its connection serves this request alone.
                    let url = format!("http://{}{}", self.target, request.uri());
                    *request.uri_mut() = url.parse().map_err(io::Error::other).map_err(unreachable)?;
                    credentials.iter().for_each(|value| injected.add_proxy_credentials(request.headers_mut(), value));
                    let mut sender = http1_handshake(stream).await.map_err(unreachable)?;
                    return Ok(sender.send_request(request).await.map_err(failed)?.map(BodyExt::boxed));
                }
                State::Unused(stream) => self.handshake(stream).await.unwrap_or(State::Closed),
                State::Http1(mut sender) => {
                    if sender.ready().await.is_err() {
                        continue;
                    }
                    *request.version_mut() = request.version().min(Version::HTTP_11);
                    match sender.try_send_request(request).await {
                        Ok(reply) => {
                            *state = State::Http1(sender);
                            return Ok(reply.map(BodyExt::boxed));
                        }
                        // If the server closed the connection before any of the request was sent, it can go on a new one.
                        Err(mut failure) => {
                            request = failure.take_message().ok_or_else(|| failed(failure.into_error()))?
                        }
                    }
                    State::Closed
                }
                State::Http2(sender) if sender.is_closed() => State::Closed,
                State::Http2(mut sender) => {
                    // Other streams must not wait for this one's reply.
                    *state = State::Http2(sender.clone());
                    drop(state);
                    let (uri, host) = (request.uri().clone(), request.headers_mut().remove(header::HOST));
                    *request.uri_mut() = with_authority(&uri, host.as_ref()).map_err(unreachable)?;
                    // After a GOAWAY, the request comes back unsent, and can go on a new connection.
                    request = match sender.try_send_request(request).await {
                        Ok(reply) => return Ok(reply.map(BodyExt::boxed)),
                        Err(mut failure) => failure.take_message().ok_or_else(|| failed(failure.into_error()))?,
                    };
                    *request.uri_mut() = uri;
                    request.headers_mut().extend(host.map(|host| (header::HOST, host)));
                    state = self.state.lock().await;
                    continue;
                }
            };
        }
    }

    /// No request is sent over TLS unless the server's certificate is valid.
    async fn handshake(&self, stream: ServerStream) -> io::Result<State> {
        let Transport::Tls { offers_http2 } = self.transport else {
            return http1_handshake(stream).await.map(State::Http1);
        };
        let connector =
            TlsConnector::from(self.connector.ca.as_ref().ok_or(io::ErrorKind::Unsupported)?.client_config()?);
        let protocols = if offers_http2 { vec![ca::HTTP2.into(), ca::HTTP1.into()] } else { Vec::new() };
        let name = ServerName::try_from(ca::tls_name(&self.target.host)).map_err(io::Error::other)?;
        let connecting = connector.with_alpn(protocols).connect(name, BufReader::with_capacity(READ_SIZE, stream));
        let stream = tokio::time::timeout(3 * CLIENT_TIMEOUT, connecting).await??;
        if stream.get_ref().1.alpn_protocol() != Some(ca::HTTP2) {
            return http1_handshake(stream).await.map(State::Http1);
        }
        let (mut client, windows) = (http2::Builder::new(TokioExecutor::new()), Windows::take());
        client.initial_stream_window_size(windows.stream).initial_connection_window_size(windows.connection);
        client.max_send_buf_size(MAX_BUFFER_SIZE).max_header_list_size(MAX_BUFFER_SIZE as u32);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        // The windows are in use for as long as the connection is.
        tokio::spawn(async move { drop((connection.await, windows)) });
        Ok(State::Http2(sender))
    }
}

/// In HTTP/2, the host is a part of the URL.
fn with_authority(uri: &Uri, host: Option<&HeaderValue>) -> io::Result<Uri> {
    let (host, path) = host.zip(uri.path_and_query()).ok_or(io::ErrorKind::InvalidInput)?;
    Uri::builder()
        .scheme("https")
        .authority(host.as_bytes())
        .path_and_query(path.clone())
        .build()
        .map_err(io::Error::other)
}

pub async fn http1_handshake(stream: impl Stream) -> io::Result<http1::SendRequest<Body>> {
    let mut client = http1::Builder::new();
    let handshake =
        client.preserve_header_case(true).title_case_headers(true).max_headers(256).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
