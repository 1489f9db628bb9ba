//! One request and its reply: held to the rules, given its secrets, and passed on unbuffered.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderValue};
use hyper::{Request, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use policy::{Network, Target, UrlPath};
use rustls::pki_types::ServerName;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use crate::connector::{Connector, Payload};
use crate::dial::Failure;
use crate::launcher::cut;
use crate::link::Link;
use crate::messages::Report;
use crate::replies::{self, Body, Reply, explain, set_upgrade, strip_hop_headers};
use crate::slots::Slot;
use crate::{STALL_TIME, Stream, ca, credentials, meter, push};

/// Some servers take these in place of the method or the path that was checked.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

pub struct Exchange {
    connector: Arc<Connector>,
    pub target: Target,
    is_tls: bool,
    slot: Slot,
    server: Mutex<Server>,
}

#[derive(Default)]
struct Server {
    /// The tunnel's connection, until the first request.
    unused: Option<Link>,
    sender: Option<SendRequest<Body>>,
    through: Option<Option<HeaderValue>>,
}

impl Exchange {
    pub fn new(connector: Arc<Connector>, target: Target, is_tls: bool, unused: Option<Link>, slot: Slot) -> Self {
        Self { connector, target, is_tls, slot, server: Mutex::new(Server { unused, ..Server::default() }) }
    }

    pub fn refuse(&self, status: StatusCode, why: impl Display) -> Reply {
        self.connector.refuse(&self.target.host, Some(self.target.port), format_args!(": {why}"));
        explain(status, format_args!("refused {}: {why}", self.target))
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Reply {
        let network = self.connector.network();
        let mut request = request.map(BodyExt::boxed);
        // Any other protocol, HTTP/2 above all, would carry requests that are not read.
        let is_read = network.reads(&self.target);
        let upgrade = strip_hop_headers(request.headers_mut())
            .filter(|name| !is_read || name.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let is_metered = network.meter_for(&self.target).is_some();
        match self.connector.is_out_of_tokens().filter(|_| is_metered) {
            Some(true) => return explain(StatusCode::PAYMENT_REQUIRED, "the loop's budget of tokens is spent"),
            // Agents fall back to plain requests on this status.
            Some(false) if upgrade.is_some() => {
                return explain(StatusCode::UPGRADE_REQUIRED, "a WebSocket can't be metered");
            }
            _ => {}
        }
        if is_metered {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let sent = hyper::body::Body::size_hint(request.body()).lower();
        let client_side = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        set_upgrade(request.headers_mut(), upgrade);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let mut request = match self.check(&network, request).await {
            Ok(request) => request,
            Err(refusal) => return *refusal,
        };
        // The host that was checked, whatever the client's own header says.
        let usual_port = if self.is_tls { 443 } else { 80 };
        let host = if self.target.port == usual_port { self.target.host.to_string() } else { self.target.to_string() };
        request.headers_mut().remove(header::HOST);
        request.headers_mut().extend(HeaderValue::try_from(host).map(|host| (header::HOST, host)));
        let credentials =
            network.credentials.iter().filter(|credential| self.is_tls && credential.is_for(&self.target));
        let mut given = credentials::put_in(request.headers_mut(), credentials);

        let (method, path) = (request.method().to_string(), request.uri().path().to_owned());
        let mut reply = match self.send(request, &mut given).await {
            Ok(reply) => reply,
            Err(failure) => return replies::failed(&failure),
        };
        if is_read {
            let (host, status) = (self.target.host.clone(), reply.status().as_u16());
            let (method, path, secrets) = (cut(&method), cut(path), given.names.clone());
            self.connector.launcher.report(&Report::Request { host, method, path, status, secrets });
        }
        let upgrade = strip_hop_headers(reply.headers_mut());
        *reply.version_mut() = Version::HTTP_11;
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client_side)) = (reply.status(), client_side) {
            set_upgrade(reply.headers_mut(), upgrade);
            let (server_side, slot) = (hyper::upgrade::on(&mut reply), self.slot.clone());
            tokio::spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
                    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
                }
                drop(slot);
            });
        }
        let reply =
            if is_metered && method == "POST" { meter::watch(reply, sent, self.connector.clone()) } else { reply };
        given.take_out(reply)
    }

    async fn check(&self, network: &Network, mut request: Request<Body>) -> Result<Request<Body>, Box<Reply>> {
        let has_rules = network.has_rules_for(&self.target);
        if !has_rules && network.push.is_none() {
            return Ok(request);
        }
        let forbid = |why: &dyn Display| Box::new(self.refuse(StatusCode::FORBIDDEN, why));
        let (method, written) = (request.method().clone(), request.uri().path().to_owned());
        let path = UrlPath::new(&written)
            .ok_or_else(|| forbid(&format_args!("servers differ on what {written} means; write it plainly")))?;
        let mut rules = network.rules.iter().filter(|rule| rule.governs(&self.target));
        if has_rules && !rules.any(|rule| rule.accepts(method.as_str(), &path)) {
            return Err(forbid(&format_args!(
                "no rule accepts {method} {}; to allow it, add one under [[network.rules]]",
                path.sent
            )));
        }
        OVERRIDES.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        *request.uri_mut() = format!("{}{query}", path.sent).parse().map_err(|_| forbid(&"its path is malformed"))?;
        let Some(guard) = &network.push else { return Ok(request) };
        push::check(guard, &self.target, &path, request).await.map_err(|refused| {
            let plain = forbid(&format_args!("a push, as {}", refused.why));
            refused.report.map_or(plain, Box::new)
        })
    }

    async fn send(&self, mut request: Request<Body>, given: &mut credentials::Given) -> Result<Reply, Failure> {
        let lost =
            |cause: io::Error| self.connector.give_up(&self.target, Failure::Unreachable(self.target.clone(), cause));
        let mut server = self.server.lock().await;
        if let Some(mut sender) = server.sender.take()
            && sender.ready().await.is_ok()
        {
            match sender.try_send_request(request).await {
                Ok(reply) => {
                    server.sender = Some(sender);
                    return Ok(reply.map(BodyExt::boxed));
                }
                // The server closed the connection before any of it was sent.
                Err(mut failure) => {
                    request = failure.take_message().ok_or_else(|| lost(io::Error::other(failure.into_error())))?
                }
            }
        }
        let greeted = match server.unused.take() {
            Some(link) => {
                Some(self.greet(link).await).filter(|greeted| greeted.as_ref().is_ok_and(|sender| !sender.is_closed()))
            }
            None => None,
        };
        let mut sender = match greeted {
            Some(greeted) => greeted,
            None => {
                let link = self
                    .connector
                    .connect(&self.target, if self.is_tls { Payload::Tunnel } else { Payload::Request })
                    .await?;
                server.through.clone_from(&link.through);
                self.greet(link).await
            }
        }
        .map_err(lost)?;
        if let Some(credentials) = &server.through {
            *request.uri_mut() =
                format!("http://{}{}", self.target, request.uri()).parse().map_err(io::Error::other).map_err(lost)?;
            credentials.iter().for_each(|value| given.show_password(request.headers_mut(), value));
        }
        let reply = sender.send_request(request).await.map_err(io::Error::other).map_err(lost)?;
        // Each request to the upstream proxy is made anew, as above.
        server.sender = server.through.is_none().then_some(sender);
        Ok(reply.map(BodyExt::boxed))
    }

    /// Nothing is sent to a server whose certificate does not hold.
    async fn greet(&self, link: Link) -> io::Result<SendRequest<Body>> {
        if !self.is_tls {
            return speak_http(link).await;
        }
        let connector =
            TlsConnector::from(self.connector.ca.as_ref().ok_or(io::ErrorKind::Unsupported)?.client_config()?);
        let name = ServerName::try_from(ca::bare(&self.target.host)).map_err(io::Error::other)?;
        speak_http(tokio::time::timeout(3 * STALL_TIME, connector.connect(name, link)).await??).await
    }
}

async fn speak_http(stream: impl Stream) -> io::Result<SendRequest<Body>> {
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake =
        client.preserve_header_case(true).title_case_headers(true).max_headers(256).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
