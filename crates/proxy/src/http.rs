//! The HTTP front end. It accepts CONNECT, and plain requests for an `http://` URL, and checks each one separately.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use policy::Target;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use crate::connection_pool::ConnectionPermit;
use crate::connector::{Connector, Payload};
use crate::forwarder::Forwarder;
use crate::http_util::{self, Reply, error_reply};
use crate::server_connection::{ServerConnection, Transport};
use crate::{CLIENT_TIMEOUT, srt_reply, tunnel};

/// The `user:password` that a client must present when programs outside the box can reach the proxy too. It is kept as
/// a digest, so that the time that a comparison takes reveals nothing about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Password([u8; 32]);

impl Password {
    pub fn new(credentials: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(credentials).into())
    }

    fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let (scheme, encoded) = headers.get(header::PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic")).map(Self::new)
    }
}

pub async fn serve(client: TcpStream, connector: Arc<Connector>, password: Option<Password>, permit: ConnectionPermit) {
    http_util::serve(client, CLIENT_TIMEOUT, move |request| {
        answer(request, connector.clone(), password, permit.clone())
    })
    .await;
}

async fn answer(
    request: Request<Incoming>,
    connector: Arc<Connector>,
    password: Option<Password>,
    permit: ConnectionPermit,
) -> Reply {
    if password.is_some() && password != Password::from_headers(request.headers()) {
        let mut reply =
            error_reply(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "use the user and password in HTTPS_PROXY");
        reply.headers_mut().insert(header::PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"ralph-box\""));
        return reply;
    }
    let is_tunnel = request.method() == Method::CONNECT;
    let Some(authority) = request.uri().authority().filter(|_| is_tunnel || request.uri().scheme_str() == Some("http"))
    else {
        return error_reply(StatusCode::BAD_REQUEST, "this proxy takes CONNECT, or a request for a whole http:// URL");
    };
    let authority = authority.as_str().rsplit('@').next().unwrap_or_default().to_owned();
    let target = match Target::parse(&authority, (!is_tunnel).then_some(80)) {
        Ok(target) => target,
        Err(problem) => return error_reply(StatusCode::BAD_REQUEST, format_args!("{authority}: {problem}")),
    };
    if !is_tunnel {
        // A client waits for its reply, so the box can't end with a request that is still to be delivered.
        permit.has_sent_all();
        let server = ServerConnection::new(connector.clone(), target.clone(), Transport::Plain, None);
        return Forwarder::new(connector, target, server, permit).forward(request).await;
    }
    let server = match connector.connect(&target, Payload::Tunnel).await {
        Ok(server) => server,
        Err(failure) if connector.answers_as_srt => return srt_reply::for_tunnel(&failure, &connector),
        Err(failure) => return http_util::connect_error_reply(&failure, &connector),
    };
    permit.clone().spawn(async move {
        if let Ok(Ok(client)) = hyper::upgrade::on(request).await.map(Upgraded::downcast::<TokioIo<TcpStream>>) {
            tunnel::serve(client.io.into_inner(), client.read_buf, server, target, connector, permit).await;
        }
    });
    Reply::default()
}
