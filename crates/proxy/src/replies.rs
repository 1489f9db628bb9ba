//! HTTP/1 messages, as every part of the proxy that reads them needs them.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};

use crate::Stream;
use crate::dial::Failure;

pub type Body = BoxBody<Bytes, hyper::Error>;
pub type Reply = Response<Body>;

/// Of a request's head, and of what is held of a body.
const LARGEST_BUFFER: usize = 128 << 10;

/// Headers that are about one hop. hyper sets the framing headers by itself.
const HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "upgrade"];

/// `patience` is how long a request's head may take to come.
pub async fn serve<F: Future<Output = Reply>>(
    client: impl Stream,
    patience: Duration,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        // hyper's own bound holds only between reads, and one read may pass it.
        let size: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        let answering = (size <= LARGEST_BUFFER).then(|| answer(request));
        async {
            let too_large = || explain(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request's head is too large");
            Ok::<_, Infallible>(if let Some(answering) = answering { answering.await } else { too_large() })
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.half_close(true).preserve_header_case(true).auto_date_header(false).max_buf_size(LARGEST_BUFFER);
    server.timer(TokioTimer::new()).header_read_timeout(patience);
    let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
}

/// Returns the protocol that the message asks to switch to.
pub fn strip_hop_headers(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let upgrade = headers.get(header::UPGRADE).cloned();
    let listed =
        headers.get_all(header::CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|list| list.split(','));
    let listed: Vec<HeaderName> = listed.flat_map(|name| name.trim().parse()).collect();
    for name in listed.into_iter().chain(HOP_HEADERS.map(HeaderName::from_static)) {
        headers.remove(name);
    }
    upgrade
}

pub fn set_upgrade(headers: &mut HeaderMap, protocol: Option<HeaderValue>) {
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

pub fn whole(status: StatusCode, kind: &'static str, content: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(content.into()).map_err(|never| match never {}).boxed());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

pub fn explain(status: StatusCode, problem: impl Display) -> Reply {
    whole(status, "text/plain; charset=utf-8", format!("ralph-box: {problem}\n"))
}

pub fn failed(failure: &Failure) -> Reply {
    explain(
        if matches!(failure, Failure::Refused(..)) { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY },
        failure,
    )
}
