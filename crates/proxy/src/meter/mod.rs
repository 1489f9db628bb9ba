//! Watches the requests to a model's API and their replies, to count tokens and to notice when the API refuses.

mod api_error;
mod counter;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderMap};
use hyper::{Method, Request, StatusCode};
use memchr::memmem;

use self::counter::Estimate;
pub use self::counter::TokenCounter;
use crate::connector::Connector;
use crate::http_util::{Body, Reply};
use crate::usage::{ApiError, Tokens};

const BYTES_PER_TOKEN: u64 = 4;
const MAX_ERROR_BYTES: usize = 16 << 10;
/// The ends of the paths at which the providers generate text, in lower case.
const GENERATING_PATHS: [&str; 5] =
    ["/messages", "/responses", "/responses/compact", "/completions", "generatecontent"];
/// Anthropic reports this in a stream whose status was 200.
const OVERLOADED: &str = r#""type":"overloaded_error""#;

/// One request to a model's host, and its reply. When it is dropped, it charges an estimate for what the reply did not
/// report. That includes a reply that the box did not wait for, since the provider bills that too.
pub struct Exchange {
    connector: Arc<Connector>,
    is_generating: bool,
    /// The path, if the request fetches the result of an earlier one. Fetching it again costs nothing.
    fetched: Option<String>,
    counter: TokenCounter,
    charged: Tokens,
    request_size: u64,
    estimate: Option<Estimate>,
    /// The status, the headers and the body so far, if the API has refused the request.
    refusal: Option<(StatusCode, HeaderMap, Vec<u8>)>,
}

impl Exchange {
    /// Returns `None` for a request that can't use or report any tokens.
    pub fn begin(request: &Request<Body>, connector: &Arc<Connector>) -> Option<Self> {
        let (path, is_post) = (request.uri().path().to_lowercase(), request.method() == Method::POST);
        let is_batch = path.ends_with("/results") || (path.contains("/files/") && path.ends_with("/content"));
        let is_fetch = request.method() == Method::GET && (is_batch || path.contains("/responses/"));
        let is_generating = is_post && GENERATING_PATHS.iter().any(|end| path.ends_with(end));
        let request_size = hyper::body::Body::size_hint(request.body()).lower();
        (is_post || is_fetch).then(|| Self {
            connector: connector.clone(),
            is_generating,
            fetched: is_fetch.then_some(path),
            counter: TokenCounter::new(is_batch),
            charged: Tokens::default(),
            request_size,
            estimate: is_generating.then_some(Estimate { input: request_size / BYTES_PER_TOKEN, events: 0 }),
            refusal: None,
        })
    }

    /// Call this if the request did not reach the server, or was refused. It then costs nothing.
    pub fn note_failure(&mut self) {
        self.estimate = None;
    }

    pub fn watch(mut self, reply: Reply) -> Reply {
        let kind = reply.headers().get(header::CONTENT_TYPE);
        if !reply.status().is_success() {
            self.refusal = Some((reply.status(), reply.headers().clone(), Vec::new()));
            self.read(&[]);
        } else if self.fetched.is_none() && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            self.estimate = Some(Estimate { input: self.request_size / BYTES_PER_TOKEN, events: 0 });
        }
        reply.map(|body| MeteredBody { body, exchange: self }.boxed())
    }

    fn read(&mut self, data: &[u8]) {
        let error = match &mut self.refusal {
            Some((_, _, body)) if body.len() > MAX_ERROR_BYTES => None,
            Some((status, headers, body)) => {
                body.extend_from_slice(data);
                api_error::classify(*status, headers, body, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
            }
            None => {
                self.counter.feed(data);
                self.estimate.iter_mut().for_each(|it| it.events += memmem::find_iter(data, "data:").count() as u64);
                self.charge(self.counter.tokens());
                memmem::find(data, OVERLOADED.as_bytes()).map(|_| ApiError::Outage)
            }
        };
        // A provider's other services, such as its telemetry, can fail while its models work.
        if error.is_some_and(|error| self.is_generating || error != ApiError::Outage) {
            self.estimate = None;
            self.connector.update_usage(|usage| usage.api_error = error);
        }
    }

    /// Brings the amount that this exchange has been charged up to `tokens`.
    fn charge(&mut self, tokens: Tokens) {
        if tokens.total <= self.charged.total {
            return;
        }
        let before = self.fetched.as_ref().map_or(self.charged, |path| self.connector.note_fetched(path, tokens));
        self.charged = tokens.combine(before, u64::max);
        let new = tokens.combine(before, u64::saturating_sub);
        self.connector.update_usage(|usage| {
            (usage.tokens, usage.api_error) = (usage.tokens.combine(new, u64::saturating_add), None);
        });
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let unreported = self.estimate.as_ref().map(|it| self.counter.unreported(it)).unwrap_or_default();
        if unreported.total > 0 {
            self.connector.update_usage(|usage| usage.tokens = usage.tokens.combine(unreported, u64::saturating_add));
        }
    }
}

struct MeteredBody {
    body: Body,
    exchange: Exchange,
}

impl hyper::body::Body for MeteredBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.exchange.read(data);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        self.body.size_hint()
    }
}
