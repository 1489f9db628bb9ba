//! The HTTP front end: CONNECT, and plain requests, each of which is checked by itself.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use super::gate::{Failure, Gate};
use super::{Slot, tunnel};
use crate::policy::Target;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// Headers that are about one hop. hyper sets the framing headers by itself.
const HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "upgrade"];

/// What a client must show when others than the box can reach the proxy. As a digest, so that the time that a
/// comparison takes tells nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Password([u8; 32]);

impl Password {
    pub fn new(credentials: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(credentials).into())
    }

    fn shown_in(headers: &HeaderMap) -> Option<Self> {
        let (scheme, encoded) = headers.get(header::PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic")).map(Self::new)
    }
}

pub async fn serve(client: TcpStream, gate: Arc<Gate>, password: Option<Password>, slot: Slot) {
    let service = hyper::service::service_fn(move |request| {
        let answering = answer(request, gate.clone(), password, slot.clone());
        async { Ok::<_, Infallible>(answering.await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.half_close(true).preserve_header_case(true).auto_date_header(false);
    let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
}

async fn answer(request: Request<Incoming>, gate: Arc<Gate>, password: Option<Password>, slot: Slot) -> Reply {
    if password.is_some() && password != Password::shown_in(request.headers()) {
        let mut reply = explain(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "use the user and password in HTTPS_PROXY");
        reply.headers_mut().insert(header::PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"ralph-box\""));
        return reply;
    }
    let is_tunnel = request.method() == Method::CONNECT;
    let Some(authority) = request.uri().authority().filter(|_| is_tunnel || request.uri().scheme_str() == Some("http"))
    else {
        return explain(StatusCode::BAD_REQUEST, "this proxy takes CONNECT, or a request for a whole http:// URL");
    };
    let authority = authority.as_str().rsplit('@').next().unwrap_or_default().to_owned();
    let target = match Target::parse(&authority, (!is_tunnel).then_some(80)) {
        Ok(target) => target,
        Err(problem) => return explain(StatusCode::BAD_REQUEST, format_args!("{authority}: {problem}")),
    };
    let server = match gate.connect(&target).await {
        Ok(server) => server,
        Err(failure @ Failure::Refused(..)) => return explain(StatusCode::FORBIDDEN, failure),
        Err(failure @ Failure::Unreachable(..)) => return explain(StatusCode::BAD_GATEWAY, failure),
    };
    if !is_tunnel {
        // Its client waits for the answer.
        slot.has_sent_all();
        let failed = |cause| explain(StatusCode::BAD_GATEWAY, format_args!("{target} gave no answer: {cause}"));
        return forward(request, server, &target, slot).await.unwrap_or_else(failed);
    }
    tokio::spawn(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            tunnel::relay(TokioIo::new(client), server, &target, &gate, &slot).await;
        }
    });
    Response::new(Either::Right(Full::default()))
}

async fn forward(
    mut request: Request<Incoming>,
    server: TcpStream,
    target: &Target,
    slot: Slot,
) -> hyper::Result<Reply> {
    let upgrade = strip_hop_headers(request.headers_mut());
    let client_side = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
    set_upgrade(request.headers_mut(), upgrade);
    // The host that was checked, whatever the client's own header says.
    let host = if target.port == 80 { target.host.to_string() } else { target.to_string() };
    request.headers_mut().remove(header::HOST);
    request.headers_mut().extend(HeaderValue::try_from(host).map(|host| (header::HOST, host)));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();

    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        client.preserve_header_case(true).title_case_headers(true).handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await?;
    let upgrade = strip_hop_headers(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(client_side)) = (response.status(), client_side) {
        set_upgrade(response.headers_mut(), upgrade);
        let server_side = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
            drop(slot);
        });
    }
    Ok(response.map(Either::Left))
}

/// Returns the protocol that the message asks to switch to.
fn strip_hop_headers(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let upgrade = headers.get(header::UPGRADE).cloned();
    let listed =
        headers.get_all(header::CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|list| list.split(','));
    let listed: Vec<HeaderName> = listed.flat_map(|name| name.trim().parse()).collect();
    for name in listed.into_iter().chain(HOP_HEADERS.map(HeaderName::from_static)) {
        headers.remove(name);
    }
    upgrade
}

fn set_upgrade(headers: &mut HeaderMap, protocol: Option<HeaderValue>) {
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

fn explain(status: StatusCode, problem: impl Display) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("ralph-box: {problem}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    reply
}
