//! Forwards HTTP requests to one target. Each request is checked and gets its secrets, and then it and its reply are
//! streamed without buffering.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::{Request, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use policy::{Network, Target};
use rustls::pki_types::ServerName;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use crate::connection_pool::ConnectionPermit;
use crate::connector::{Connector, Payload};
use crate::host_check::ConnectError;
use crate::http_util::{self, Body, Reply, error_reply, set_upgrade, strip_hop_headers};
use crate::launcher::cut;
use crate::messages::Report;
use crate::meter::Exchange;
use crate::renewal::Outcome;
use crate::secret_injection::InjectedSecrets;
use crate::server_stream::{Peer, ServerStream};
use crate::usage::ApiError;
use crate::{CLIENT_TIMEOUT, Stream, ca, request_check, secret_injection};

/// A reply, with the secrets to redact from it and its meter.
type Sent = (Reply, InjectedSecrets, Option<Exchange>);

pub struct Forwarder {
    connector: Arc<Connector>,
    pub target: Target,
    is_tls: bool,
    permit: ConnectionPermit,
    server: Mutex<Connection>,
}

#[derive(Default)]
struct Connection {
    /// The connection that was opened for the tunnel. The first request takes it.
    unused: Option<ServerStream>,
    /// The connection of the previous request, if it may be reused.
    sender: Option<SendRequest<Body>>,
    peer: Peer,
}

impl Forwarder {
    pub fn new(
        connector: Arc<Connector>,
        target: Target,
        is_tls: bool,
        unused: Option<ServerStream>,
        permit: ConnectionPermit,
    ) -> Self {
        Self { connector, target, is_tls, permit, server: Mutex::new(Connection { unused, ..Connection::default() }) }
    }

    /// Reports a refusal to the launcher, and returns the reply that tells the client.
    pub fn refuse(&self, status: StatusCode, why: impl Display) -> Reply {
        self.connector.report_refusal(&self.target.host, Some(self.target.port), format_args!(": {why}"));
        error_reply(status, format_args!("refused {}: {why}", self.target))
    }

    pub async fn forward(&self, request: Request<Incoming>) -> Reply {
        let network = self.connector.network();
        let mut request = request.map(BodyExt::boxed);
        // If requests must be read, only an upgrade to WebSocket is let through. Another protocol, such as HTTP/2,
        // could carry requests that the proxy does not see.
        let is_inspected = network.inspects(&self.target);
        let upgrade = strip_hop_headers(request.headers_mut())
            .filter(|name| !is_inspected || name.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let is_metered = network.meter_for(&self.target).is_some();
        match self.connector.is_out_of_tokens().filter(|_| is_metered) {
            Some(true) => return error_reply(StatusCode::PAYMENT_REQUIRED, "the budget of tokens is spent"),
            // On this status, agents fall back from a WebSocket to ordinary requests, which can be metered.
            Some(false) if upgrade.is_some() => {
                return error_reply(StatusCode::UPGRADE_REQUIRED, "a WebSocket can't be metered");
            }
            _ => {}
        }
        if is_metered {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let client_side = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        set_upgrade(request.headers_mut(), upgrade);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let mut request = match request_check::check(&network, &self.target, request).await {
            Ok(request) => request,
            Err(refused) => {
                let reply = self.refuse(StatusCode::FORBIDDEN, refused.why);
                return refused.reply.map_or(reply, |reply| *reply);
            }
        };
        let is_users = match self.connector.own_credentials.check(&self.target, &mut request) {
            Ok(is_users) => is_users,
            Err(why) => return self.refuse(StatusCode::FORBIDDEN, why),
        };
        // The server gets the host that was checked, whatever the client's own `Host` header says.
        let default_port = if self.is_tls { 443 } else { 80 };
        let host =
            if self.target.port == default_port { self.target.host.to_string() } else { self.target.to_string() };
        request.headers_mut().remove(header::HOST);
        request.headers_mut().extend(HeaderValue::try_from(host).map(|host| (header::HOST, host)));
        let (method, path) = (request.method().to_string(), request.uri().path().to_owned());
        let (mut reply, injected, exchange) = match self.send_with_fresh_secrets(request).await {
            Ok(sent) => sent,
            Err(reply) => return reply,
        };
        if is_inspected {
            let (host, status) = (self.target.host.clone(), reply.status().as_u16());
            let (method, path, secrets) = (cut(&method), cut(path), injected.names.clone());
            self.connector.launcher.report(&Report::Request { host, method, path, status, secrets });
        }
        let upgrade = strip_hop_headers(reply.headers_mut());
        *reply.version_mut() = Version::HTTP_11;
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client_side)) = (reply.status(), client_side) {
            set_upgrade(reply.headers_mut(), upgrade);
            let (server_side, permit) = (hyper::upgrade::on(&mut reply), self.permit.clone());
            tokio::spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
                    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
                }
                drop(permit);
            });
        }
        let reply = if is_users { self.connector.own_credentials.learn_from(reply) } else { reply };
        injected.redact(match exchange {
            Some(exchange) => exchange.watch(reply),
            None => reply,
        })
    }

    /// If the host refuses a secret that can be renewed, the request is sent once more with the new value. The error is
    /// the reply for the client.
    async fn send_with_fresh_secrets(&self, request: Request<Body>) -> Result<Sent, Reply> {
        let (connector, renewals) = (&self.connector, &self.connector.renewals);
        let (request, copy) = match self.is_tls && renewals.prepare(connector, &self.target).await {
            true => renewals.keep(request).await.map_err(|cause| error_reply(StatusCode::BAD_REQUEST, cause))?,
            false => (request, None),
        };
        let network = connector.network();
        let sent = self.send_with_secrets(request, &network).await?;
        let names = sent.1.names.clone();
        if sent.0.status() != StatusCode::UNAUTHORIZED {
            return Ok(sent);
        }
        match (renewals.after_refusal(connector, &names, &network).await, copy) {
            (Outcome::Renewed, Some((request, _room))) => {
                drop(sent);
                self.send_with_secrets(request, &connector.network()).await
            }
            // On a 401, an agent would take its login for lost.
            (Outcome::Unavailable, _) => {
                connector.update_usage(|usage| usage.api_error = Some(ApiError::Outage));
                Err(error_reply(StatusCode::SERVICE_UNAVAILABLE, "the login can't be refreshed just now; try again"))
            }
            _ => Ok(sent),
        }
    }

    async fn send_with_secrets(&self, mut request: Request<Body>, network: &Network) -> Result<Sent, Reply> {
        let credentials =
            network.credentials.iter().filter(|credential| self.is_tls && credential.is_for(&self.target));
        let mut injected = secret_injection::inject(request.headers_mut(), credentials);
        let mut exchange = network.meter_for(&self.target).and_then(|_| Exchange::begin(&request, &self.connector));
        let reply = self.send(request, &mut injected).await;
        if !reply.as_ref().is_ok_and(|reply| reply.status().is_success()) {
            exchange.iter_mut().for_each(Exchange::note_failure);
        }
        Ok((reply.map_err(|failure| http_util::connect_error_reply(&failure))?, injected, exchange))
    }

    async fn send(&self, mut request: Request<Body>, injected: &mut InjectedSecrets) -> Result<Reply, ConnectError> {
        let unreachable = |cause: io::Error| {
            self.connector.report_unreachable(&self.target, ConnectError::Unreachable(self.target.clone(), cause))
        };
        let mut server = self.server.lock().await;
        if let Some(mut sender) = server.sender.take()
            && sender.ready().await.is_ok()
        {
            match sender.try_send_request(request).await {
                Ok(reply) => {
                    server.sender = Some(sender);
                    return Ok(reply.map(BodyExt::boxed));
                }
                // If the server closed the connection before any of the request was sent, retry on a new one.
                Err(mut failure) => {
                    request =
                        failure.take_message().ok_or_else(|| unreachable(io::Error::other(failure.into_error())))?
                }
            }
        }
        let started = match server.unused.take() {
            Some(stream) => Some(self.handshake(stream).await)
                .filter(|started| started.as_ref().is_ok_and(|sender| !sender.is_closed())),
            None => None,
        };
        let mut sender = match started {
            Some(started) => started,
            None => {
                let stream = self
                    .connector
                    .connect(&self.target, if self.is_tls { Payload::Tunnel } else { Payload::Request })
                    .await?;
                server.peer.clone_from(&stream.peer);
                self.handshake(stream).await
            }
        }
        .map_err(unreachable)?;
        if let Peer::UpstreamProxy { credentials } = &server.peer {
            *request.uri_mut() = format!("http://{}{}", self.target, request.uri())
                .parse()
                .map_err(io::Error::other)
                .map_err(unreachable)?;
            credentials.iter().for_each(|value| injected.add_proxy_credentials(request.headers_mut(), value));
        }
        let reply = sender.send_request(request).await.map_err(io::Error::other).map_err(unreachable)?;
        // A connection to the upstream proxy is not reused, because the code that reuses one does not rewrite the URL.
        server.sender = matches!(server.peer, Peer::Server).then_some(sender);
        Ok(reply.map(BodyExt::boxed))
    }

    /// Starts HTTP on `stream`, over TLS if the client used TLS. No request is sent unless the certificate is valid.
    async fn handshake(&self, stream: ServerStream) -> io::Result<SendRequest<Body>> {
        if !self.is_tls {
            return http_handshake(stream).await;
        }
        let connector =
            TlsConnector::from(self.connector.ca.as_ref().ok_or(io::ErrorKind::Unsupported)?.client_config()?);
        let name = ServerName::try_from(ca::tls_name(&self.target.host)).map_err(io::Error::other)?;
        http_handshake(tokio::time::timeout(3 * CLIENT_TIMEOUT, connector.connect(name, stream)).await??).await
    }
}

pub async fn http_handshake(stream: impl Stream) -> io::Result<SendRequest<Body>> {
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake =
        client.preserve_header_case(true).title_case_headers(true).max_headers(256).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
