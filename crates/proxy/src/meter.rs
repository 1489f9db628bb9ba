//! Counts the tokens that an agent loop uses, from the `usage` objects in a model API's replies as they stream past. It
//! also records when the API reports a rate limit or rejects the login.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderMap};
use memchr::memmem;
use policy::ApiError;
use serde::Deserialize;

use crate::connector::Connector;
use crate::http_util::{Body, Reply};

/// The model's own text can't match these keys, because inside a JSON string the quotes would be escaped.
const KEYS: [&str; 2] = ["\"usage\"", "\"usageMetadata\""];
const KEY_START: &str = "\"usage";
const MAX_USAGE_SIZE: usize = 16 << 10;
const BYTES_PER_TOKEN: u64 = 4;
/// A stream's first event reports fewer output tokens than this, so a lower count means that the last event is missing.
const FIRST_EVENTS_OUTPUT: u64 = 10;
/// The most events in a stream that carry no token.
const FRAMING_EVENTS: u64 = 10;

/// Wraps the reply's body, so that its tokens are counted. `request_size` is the length of the request's body.
pub fn watch(reply: Reply, request_size: u64, connector: Arc<Connector>) -> Reply {
    let error = match reply.status() {
        StatusCode::TOO_MANY_REQUESTS => Some(ApiError::Limit { until: reset_time(reply.headers()) }),
        StatusCode::UNAUTHORIZED => Some(ApiError::Login),
        status if status.is_success() => None,
        _ => return reply,
    };
    if error.is_some() {
        connector.update_usage(|usage| usage.api_error = error);
        return reply;
    }
    let is_stream =
        reply.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let estimate = is_stream.then_some(Estimate { input: request_size / BYTES_PER_TOKEN, events: 0 });
    reply.map(|body| MeteredBody { body, connector, counter: TokenCounter::default(), estimate }.boxed())
}

/// When the rate limit ends, in seconds since the Unix epoch.
fn reset_time(headers: &HeaderMap) -> Option<u64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.trim().parse::<u64>().ok();
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs() + 1;
    number("retry-after").map(|seconds| now.saturating_add(seconds)).or(number("anthropic-ratelimit-unified-reset"))
}

/// A `usage` object from Anthropic, OpenAI or Google. Only Anthropic's `input_tokens` leaves out the cached tokens.
#[derive(Deserialize)]
struct UsageObject {
    input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
}

/// Counts one reply's tokens. A stream repeats its counts as they grow, so the highest value of each is kept.
#[derive(Default)]
pub(super) struct TokenCounter {
    /// The tokens of input, of cache writes, of cache reads and of output.
    parts: [u64; 4],
    total: u64,
    /// The last bytes so far, if they may be the start of a `usage` object.
    pending: Vec<u8>,
}

impl TokenCounter {
    pub(super) fn tokens(&self) -> u64 {
        self.parts.into_iter().fold(0, u64::saturating_add).max(self.total)
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(bytes);
        let unfinished = memmem::find_iter(&pending, KEY_START).find(|&at| !self.read_usage(&pending[at..]));
        pending.drain(..unfinished.unwrap_or(pending.len().saturating_sub(KEY_START.len())));
        self.pending = pending;
    }

    /// Estimates the tokens that a stream used but did not report. Anthropic's first event reports the input and one
    /// token of output, and only its last event reports the remaining output.
    fn unreported(&self, estimate: &Estimate) -> u64 {
        let [.., output] = self.parts;
        match self.tokens() {
            0 => estimate.input + estimate.events,
            _ if self.total == 0 && output < FIRST_EVENTS_OUTPUT => {
                estimate.events.saturating_sub(FRAMING_EVENTS + output)
            }
            _ => 0,
        }
    }

    /// Records the `usage` object at the start of `text`, if there is one. Returns false if more bytes are needed.
    fn read_usage(&mut self, text: &[u8]) -> bool {
        let Some(rest) = KEYS.iter().find_map(|key| text.strip_prefix(key.as_bytes())) else {
            return !KEYS.iter().any(|key| key.as_bytes().starts_with(text));
        };
        let is_long = rest.len() > MAX_USAGE_SIZE;
        let rest = rest[..rest.len().min(MAX_USAGE_SIZE)].trim_ascii_start();
        let Some(value) = rest.strip_prefix(b":") else { return is_long || !rest.is_empty() };
        // Trim a number that is cut off after one of these bytes, which serde_json would call invalid, not incomplete.
        let value = &value[..value.iter().rposition(|byte| !b"+-.eE".contains(byte)).map_or(0, |last| last + 1)];
        match UsageObject::deserialize(&mut serde_json::Deserializer::from_slice(value)) {
            Ok(counts) => {
                let UsageObject {
                    input_tokens,
                    cache_creation_input_tokens: written,
                    cache_read_input_tokens: read,
                    ..
                } = counts;
                for (part, count) in self.parts.iter_mut().zip([input_tokens, written, read, counts.output_tokens]) {
                    *part = count.unwrap_or(0).max(*part);
                }
                self.total = counts.total_tokens.unwrap_or(0).max(self.total);
                true
            }
            Err(cause) => is_long || !cause.is_eof(),
        }
    }
}

struct MeteredBody {
    body: Body,
    connector: Arc<Connector>,
    counter: TokenCounter,
    estimate: Option<Estimate>,
}

/// The basis for an estimate, in case a stream ends before its counts or has none.
struct Estimate {
    input: u64,
    /// The number of events so far. Each counts as one token.
    events: u64,
}

impl hyper::body::Body for MeteredBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            let before = self.counter.tokens();
            self.counter.feed(data);
            let new = self.counter.tokens() - before;
            self.estimate
                .iter_mut()
                .for_each(|estimate| estimate.events += memmem::find_iter(data, "data:").count() as u64);
            self.charge(new);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        self.body.size_hint()
    }
}

impl MeteredBody {
    fn charge(&self, tokens: u64) {
        if tokens > 0 {
            self.connector
                .update_usage(|usage| (usage.tokens, usage.api_error) = (usage.tokens.saturating_add(tokens), None));
        }
    }
}

impl Drop for MeteredBody {
    /// Charges the estimate here, so that it also applies when the box disconnects before the counts arrive.
    fn drop(&mut self) {
        self.charge(self.estimate.as_ref().map_or(0, |estimate| self.counter.unreported(estimate)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_providers_counts_are_found_however_the_reply_is_cut_up() {
        let anthropic = r#"data: {"message":{"usage":{"input_tokens":10,"cache_read_input_tokens":90,"output_tokens":1}}}
            data: {"delta":{"text":"\"usage\":{\"input_tokens\":999}"},"kind":"usage"}
            data: {"usage":{"input_tokens":null,"output_tokens":25}}"#;
        let responses = r#"data: {"usage":null} data: {"usage" : {"input_tokens":100,
            "input_tokens_details":{"cached_tokens":90},"output_tokens":25,"total_tokens":125}}"#;
        let chat = r#"{"usage":{"prompt_tokens":100,"completion_tokens":25,"total_tokens":125}}"#;
        let google = r#"[{"usageMetadata": {"totalTokenCount": 101}}, {"usageMetadata": {"totalTokenCount": 125}}]"#;
        let priced = r#"{"usage":{"cost":0.25,"discount":-1e-3,"total_tokens":125}}"#;
        for reply in [anthropic, responses, chat, google, priced] {
            for size in 1..=reply.len() {
                let mut counter = TokenCounter::default();
                reply.as_bytes().chunks(size).for_each(|piece| counter.feed(piece));
                assert_eq!(counter.tokens(), 125, "in pieces of {size}: {reply}");
            }
        }
    }

    #[test]
    fn a_stream_that_is_cut_off_is_estimated() {
        let (mut counter, estimate) = (TokenCounter::default(), Estimate { input: 100, events: 5011 });
        assert_eq!(counter.unreported(&estimate), 5111);
        counter.feed(br#"{"usage":{"input_tokens":90,"output_tokens":1}}"#);
        assert_eq!(counter.unreported(&estimate), 5000);
        counter.feed(br#"{"usage":{"output_tokens":4000}}"#);
        assert_eq!(counter.unreported(&estimate), 0);
    }

    #[test]
    fn a_usage_object_that_never_ends_is_not_buffered() {
        let mut counter = TokenCounter::default();
        counter.feed(br#""usage":{"a":""#);
        (0..100).for_each(|_| counter.feed(&[b'a'; 1000]));
        assert!(counter.pending.len() <= MAX_USAGE_SIZE);
    }
}
