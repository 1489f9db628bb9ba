//! Intercepts a tunnel, so that its requests can be checked, given their secrets and metered. If the client speaks TLS,
//! the proxy terminates it with a certificate for the host, signed by the run's CA.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use policy::Target;
use tokio_rustls::TlsAcceptor;

use crate::connection_pool::ConnectionPermit;
use crate::connector::Connector;
use crate::forwarder::Forwarder;
use crate::host_check::other_host_named;
use crate::http_util::{self, MAX_BUFFER_SIZE, Reply, error_reply};
use crate::server_connection::{ServerConnection, Transport};
use crate::server_stream::ServerStream;
use crate::{CLIENT_TIMEOUT, Stream};

/// This is longer than clients keep an idle connection, so that the client is the one that closes it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn serve(
    client: impl Stream,
    server: ServerStream,
    transport: Transport,
    target: Target,
    connector: Arc<Connector>,
    permit: ConnectionPermit,
) {
    // A client waits for each reply, so the box can't end with a request that is still to be delivered.
    permit.has_sent_all();
    let mut server = ServerConnection::new(connector.clone(), target.clone(), transport, Some(server));
    // The client gets the version that the server has chosen, as it would with no proxy between them.
    let is_http2 = transport == Transport::Tls { offers_http2: true } && !server.chooses_http1().await;
    let forwarder = Arc::new(Forwarder::new(connector.clone(), target.clone(), server, permit));
    let answer = move |request| answer(forwarder.clone(), request);
    if transport == Transport::Plain {
        return http_util::serve(client, IDLE_TIMEOUT, answer).await;
    }
    let Some(Ok(config)) = connector.ca.as_ref().map(|ca| ca.server_config(&target.host, is_http2)) else { return };
    let accepting =
        TlsAcceptor::from(config).accept_with(client, |tls| tls.set_buffer_limit(Some(2 * MAX_BUFFER_SIZE)));
    match tokio::time::timeout(CLIENT_TIMEOUT, accepting).await {
        Ok(Ok(client)) if is_http2 => http_util::serve_http2(client, answer).await,
        Ok(Ok(client)) => http_util::serve(client, IDLE_TIMEOUT, answer).await,
        Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => connector.report_notice(format_args!(
            "cannot intercept TLS to {target} to apply its secret or rules ({cause}); the client must speak HTTP and trust the CA in $SSL_CERT_FILE"
        )),
        _ => {}
    }
}

async fn answer(forwarder: Arc<Forwarder>, request: Request<Incoming>) -> Reply {
    if let Some(other) = other_host_named(&request, &forwarder.target) {
        return forwarder.refuse(
            StatusCode::MISDIRECTED_REQUEST,
            format_args!("the request names {other}; connect to that host by its own name"),
        );
    }
    if request.method() == Method::CONNECT {
        return error_reply(
            StatusCode::METHOD_NOT_ALLOWED,
            "CONNECT is not allowed inside a tunnel; send it to the proxy itself",
        );
    }
    forwarder.forward(request).await
}
