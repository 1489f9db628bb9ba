//! What the modules that speak HTTP share: the server loop, hop-by-hop headers, and the proxy's own replies.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::connector::Connector;
use crate::host_check::ConnectError;
use crate::{Stream, srt_reply};

pub type Body = BoxBody<Bytes, hyper::Error>;
pub type Reply = Response<Body>;

/// The limit on a request's head, and on how much of a body is buffered.
pub const MAX_BUFFER_SIZE: usize = 128 << 10;
const MAX_STREAMS: u32 = 100;

/// Hop-by-hop headers, which a proxy must not forward. hyper deals with the framing headers itself.
const HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "upgrade"];

/// How much an HTTP/2 peer may send ahead on one stream, and on all those of a connection. The proxy may have to hold
/// that much, so only a few connections at a time get the large windows that a fast transfer needs.
pub struct Windows {
    pub stream: u32,
    pub connection: u32,
    _permit: Option<SemaphorePermit<'static>>,
}

impl Windows {
    pub fn take() -> Self {
        static LARGE: Semaphore = Semaphore::const_new(16);
        let _permit = LARGE.try_acquire().ok();
        let stream = if _permit.is_some() { 2 << 20 } else { 64 << 10 };
        Self { stream, connection: 8 * stream, _permit }
    }
}

/// Why a request is not forwarded.
pub struct Refused {
    pub why: String,
    /// The reply to send, if the client would not show the usual error page.
    pub reply: Option<Box<Reply>>,
}

impl From<String> for Refused {
    fn from(why: String) -> Self {
        Self { why, reply: None }
    }
}

/// Serves the HTTP/1 requests on one connection. `head_timeout` is how long the head of each may take to arrive.
pub async fn serve<F: Future<Output = Reply>>(
    client: impl Stream,
    head_timeout: Duration,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        // hyper checks its own limit only between reads, so a single large read can exceed it.
        let size: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        let answering = (size <= MAX_BUFFER_SIZE).then(|| answer(request));
        async {
            let too_large =
                || error_reply(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "the request's head is too large");
            Ok::<_, Infallible>(if let Some(answering) = answering { answering.await } else { too_large() })
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.half_close(true).preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_BUFFER_SIZE);
    server.timer(TokioTimer::new()).header_read_timeout(head_timeout);
    let _ = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
}

/// Serves the streams of one HTTP/2 connection, each in a task of its own.
pub async fn serve_http2<F: Future<Output = Reply> + Send + 'static>(
    client: impl Stream,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(move |request| {
        let answering = answer(request);
        async { Ok::<_, Infallible>(answering.await) }
    });
    let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    server.max_concurrent_streams(MAX_STREAMS).auto_date_header(false);
    let windows = Windows::take();
    server.initial_stream_window_size(windows.stream).initial_connection_window_size(windows.connection);
    server.max_send_buf_size(MAX_BUFFER_SIZE).max_header_list_size(MAX_BUFFER_SIZE as u32);
    let _ = server.serve_connection(TokioIo::new(client), service).await;
}

/// Removes the hop-by-hop headers. Returns the value of `Upgrade`, if the message had one.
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

pub fn full_reply(status: StatusCode, content_type: &'static str, content: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(content.into()).map_err(|never| match never {}).boxed());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// A plain-text reply that tells the client what went wrong.
pub fn error_reply(status: StatusCode, problem: impl Display) -> Reply {
    full_reply(status, "text/plain; charset=utf-8", format!("ralph-box: {problem}\n"))
}

pub fn connect_error_reply(failure: &ConnectError, connector: &Connector) -> Reply {
    match failure {
        ConnectError::Refused(..) if connector.answers_as_srt => srt_reply::for_request(),
        ConnectError::Refused(_, policy::Refusal::Unlisted(rule)) => {
            error_reply(StatusCode::FORBIDDEN, format_args!("{failure}, or with no restart: ralph-box allow {rule}"))
        }
        ConnectError::Refused(..) => error_reply(StatusCode::FORBIDDEN, failure),
        ConnectError::Unreachable(..) => error_reply(StatusCode::BAD_GATEWAY, failure),
    }
}
