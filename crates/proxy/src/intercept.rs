//! A tunnel whose requests are read. Where it starts with TLS, the proxy passes as the host.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode, header};
use policy::Target;
use tokio_rustls::TlsAcceptor;

use crate::connector::Connector;
use crate::exchange::Exchange;
use crate::link::Link;
use crate::replies::{self, Reply, explain};
use crate::slots::Slot;
use crate::{STALL_TIME, Stream};

/// Longer than clients keep a connection that they don't use, so that they are the ones to close it.
const IDLE_TIME: Duration = Duration::from_secs(600);

pub async fn serve(
    client: impl Stream,
    server: Link,
    is_tls: bool,
    target: Target,
    connector: Arc<Connector>,
    slot: Slot,
) {
    // Its client waits for each answer.
    slot.has_sent_all();
    let exchange = Arc::new(Exchange::new(connector.clone(), target.clone(), is_tls, Some(server), slot));
    let answer = move |request| answer(exchange.clone(), request);
    if !is_tls {
        return replies::serve(client, IDLE_TIME, answer).await;
    }
    let Some(Ok(config)) = connector.ca.as_ref().map(|ca| ca.server_config(&target.host)) else { return };
    match tokio::time::timeout(STALL_TIME, TlsAcceptor::from(config).accept(client)).await {
        Ok(Ok(client)) => replies::serve(client, IDLE_TIME, answer).await,
        Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => connector.tell(format_args!(
            "cannot open TLS to {target} for its secret or rules ({cause}); the client must speak HTTP/1.1 and trust the CA in $SSL_CERT_FILE"
        )),
        _ => {}
    }
}

async fn answer(exchange: Arc<Exchange>, request: Request<Incoming>) -> Reply {
    let target = &exchange.target;
    let in_headers = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let mut named = in_headers.chain(request.uri().authority().map(|authority| authority.as_str()));
    // Servers that share an address would follow the header, and take the request and its secret to another site.
    if let Some(other) = named.find(|named| {
        Target::parse(named, Some(target.port)).ok().is_none_or(|named| !named.host.is_same_as(&target.host))
    }) {
        return exchange.refuse(
            StatusCode::MISDIRECTED_REQUEST,
            format_args!("the request names {other}; connect to that host by its own name"),
        );
    }
    if request.method() == Method::CONNECT {
        return explain(StatusCode::METHOD_NOT_ALLOWED, "a tunnel can't hold another");
    }
    exchange.answer(request).await
}
