//! Forwards HTTP requests to one target. Each request is checked and gets its secrets, and then it and its reply are
//! streamed without buffering.

use std::fmt::Display;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use policy::{Network, Target};

use crate::connection_pool::ConnectionPermit;
use crate::connector::Connector;
use crate::http_util::{self, Body, Reply, error_reply, set_upgrade, strip_hop_headers};
use crate::launcher::cut;
use crate::messages::Report;
use crate::meter::Exchange;
use crate::renewal::Outcome;
use crate::secret_injection::InjectedSecrets;
use crate::server_connection::ServerConnection;
use crate::usage::ApiError;
use crate::{request_check, secret_injection};

/// The status with which nginx and others log a request that was cancelled before its reply.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// A reply, with the secrets to redact from it and its meter.
type Sent = (Reply, InjectedSecrets, Option<Exchange>);

pub struct Forwarder {
    connector: Arc<Connector>,
    pub target: Target,
    permit: ConnectionPermit,
    server: ServerConnection,
}

impl Forwarder {
    pub fn new(connector: Arc<Connector>, target: Target, server: ServerConnection, permit: ConnectionPermit) -> Self {
        Self { connector, target, permit, server }
    }

    /// Reports a refusal to the launcher, and returns the reply that tells the client.
    pub fn refuse(&self, status: StatusCode, why: impl Display) -> Reply {
        self.connector.report_refusal(&self.target.host, Some(self.target.port), format_args!(": {why}"));
        error_reply(status, format_args!("refused {}: {why}", self.target))
    }

    pub async fn forward(&self, request: Request<Incoming>) -> Reply {
        let network = self.connector.network();
        let mut request = request.map(BodyExt::boxed);
        // If requests must be read, only an upgrade to WebSocket is let through. Another protocol could carry
        // requests that the proxy does not see.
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
        let default_port = if self.server.is_tls() { 443 } else { 80 };
        let host =
            if self.target.port == default_port { self.target.host.to_string() } else { self.target.to_string() };
        request.headers_mut().remove(header::HOST);
        request.headers_mut().extend(HeaderValue::try_from(host).map(|host| (header::HOST, host)));
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let (mut reply, injected, exchange) = match self.send_with_fresh_secrets(request).await {
            Ok(sent) => sent,
            Err(reply) => return reply,
        };
        if is_inspected {
            self.connector.launcher.report(&self.log_entry(&method, &uri, reply.status().as_u16(), &injected));
        }
        let upgrade = strip_hop_headers(reply.headers_mut());
        *reply.version_mut() = Version::HTTP_11;
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client_side)) = (reply.status(), client_side) {
            set_upgrade(reply.headers_mut(), upgrade);
            let server_side = hyper::upgrade::on(&mut reply);
            self.permit.spawn(async move {
                if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
                    let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
                }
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
        let (request, copy) = match self.server.is_tls() && renewals.prepare(connector, &self.target).await {
            true => renewals.keep(request).await.map_err(|cause| error_reply(StatusCode::BAD_REQUEST, cause))?,
            false => (request, None),
        };
        let network = connector.network();
        let sent = self.send_with_secrets(request, &network).await?;
        let names = sent.1.names.clone();
        if sent.0.status() != StatusCode::UNAUTHORIZED {
            return Ok(sent);
        }
        // In a task of its own, so that a client which cancels its stream can't get around the limit on renewals.
        let shared = connector.clone();
        let renewal = tokio::spawn(async move { shared.renewals.after_refusal(&shared, &names, &network).await });
        match (renewal.await.unwrap_or(Outcome::Unchanged), copy) {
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
            network.credentials.iter().filter(|credential| self.server.is_tls() && credential.is_for(&self.target));
        let mut injected = secret_injection::inject(request.headers_mut(), credentials);
        let mut exchange = network.meter_for(&self.target).and_then(|_| Exchange::begin(&request, &self.connector));
        let entry = self.log_entry(request.method(), request.uri(), CLIENT_CLOSED_REQUEST, &injected);
        let mut if_cancelled = ReportOnDrop(network.inspects(&self.target).then_some(entry), &self.connector);
        let reply = self.server.send(request, &mut injected).await;
        if_cancelled.0 = None;
        if !reply.as_ref().is_ok_and(|reply| reply.status().is_success()) {
            exchange.iter_mut().for_each(Exchange::note_failure);
        }
        Ok((reply.map_err(|failure| http_util::connect_error_reply(&failure, &self.connector))?, injected, exchange))
    }

    fn log_entry(&self, method: &Method, uri: &Uri, status: u16, injected: &InjectedSecrets) -> Report {
        let (host, method, path) = (self.target.host.clone(), cut(method), cut(uri.path()));
        Report::Request { host, method, path, status, secrets: injected.names.clone() }
    }
}

/// A server may act on a request that the client cancels, so that is logged too.
struct ReportOnDrop<'a>(Option<Report>, &'a Connector);

impl Drop for ReportOnDrop<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|report| self.1.launcher.report(report));
    }
}
