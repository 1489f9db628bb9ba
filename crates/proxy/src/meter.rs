//! Counts a loop's tokens from the models' replies as they stream by, and notes a rate limit or a refused login.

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
use crate::replies::{Body, Reply};

/// In a string of the model's, the quotes would be escaped.
const KEYS: [&str; 2] = ["\"usage\"", "\"usageMetadata\""];
const KEY_START: &str = "\"usage";
const LONGEST_USAGE: usize = 16 << 10;
const BYTES_A_TOKEN: u64 = 4;
/// More output than a stream's first event reports, and more events than a reply has that carry no token.
const FIRST_EVENTS_OUTPUT: u64 = 10;
const FRAMING_EVENTS: u64 = 10;

/// `sent` is the length of the request's body.
pub fn watch(reply: Reply, sent: u64, connector: Arc<Connector>) -> Reply {
    let snag = match reply.status() {
        StatusCode::TOO_MANY_REQUESTS => Some(ApiError::Limit { until: reset(reply.headers()) }),
        StatusCode::UNAUTHORIZED => Some(ApiError::Login),
        status if status.is_success() => None,
        _ => return reply,
    };
    if snag.is_some() {
        connector.note_usage(|usage| usage.snag = snag);
        return reply;
    }
    let is_stream =
        reply.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let guess = is_stream.then_some(Guess { input: sent / BYTES_A_TOKEN, events: 0 });
    reply.map(|body| Metered { body, connector, tally: Tally::default(), guess }.boxed())
}

/// In seconds since 1970.
fn reset(headers: &HeaderMap) -> Option<u64> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.trim().parse::<u64>().ok();
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs() + 1;
    number("retry-after").map(|seconds| now.saturating_add(seconds)).or(number("anthropic-ratelimit-unified-reset"))
}

/// Anthropic's, OpenAI's and Google's names. Only Anthropic's input leaves out what came from its cache.
#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
}

/// One reply's tokens. A stream repeats its counts as they grow, so the highest of each holds.
#[derive(Default)]
pub(super) struct Tally {
    parts: [u64; 4],
    total: u64,
    held: Vec<u8>,
}

impl Tally {
    pub(super) fn tokens(&self) -> u64 {
        self.parts.into_iter().fold(0, u64::saturating_add).max(self.total)
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        let mut held = std::mem::take(&mut self.held);
        held.extend_from_slice(bytes);
        let unfinished = memmem::find_iter(&held, KEY_START).find(|&at| !self.take(&held[at..]));
        held.drain(..unfinished.unwrap_or(held.len().saturating_sub(KEY_START.len())));
        self.held = held;
    }

    /// Anthropic's first event has the input and one token of output, and only its last has the rest.
    fn missed(&self, guess: &Guess) -> u64 {
        let [.., output] = self.parts;
        match self.tokens() {
            0 => guess.input + guess.events,
            _ if self.total == 0 && output < FIRST_EVENTS_OUTPUT => {
                guess.events.saturating_sub(FRAMING_EVENTS + output)
            }
            _ => 0,
        }
    }

    /// False if more bytes are needed.
    fn take(&mut self, text: &[u8]) -> bool {
        let Some(rest) = KEYS.iter().find_map(|key| text.strip_prefix(key.as_bytes())) else {
            return !KEYS.iter().any(|key| key.as_bytes().starts_with(text));
        };
        let is_long = rest.len() > LONGEST_USAGE;
        let rest = rest[..rest.len().min(LONGEST_USAGE)].trim_ascii_start();
        let Some(value) = rest.strip_prefix(b":") else { return is_long || !rest.is_empty() };
        // serde_json calls a number that is cut after one of these invalid, not unfinished.
        let value = &value[..value.iter().rposition(|byte| !b"+-.eE".contains(byte)).map_or(0, |last| last + 1)];
        match Counts::deserialize(&mut serde_json::Deserializer::from_slice(value)) {
            Ok(counts) => {
                let Counts {
                    input_tokens, cache_creation_input_tokens: written, cache_read_input_tokens: read, ..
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

struct Metered {
    body: Body,
    connector: Arc<Connector>,
    tally: Tally,
    guess: Option<Guess>,
}

/// For a stream that ends before its counts, or has none.
struct Guess {
    input: u64,
    /// One token each.
    events: u64,
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            let before = self.tally.tokens();
            self.tally.feed(data);
            let new = self.tally.tokens() - before;
            self.guess.iter_mut().for_each(|guess| guess.events += memmem::find_iter(data, "data:").count() as u64);
            self.charge(new);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        self.body.size_hint()
    }
}

impl Metered {
    fn charge(&self, tokens: u64) {
        if tokens > 0 {
            self.connector.note_usage(|usage| (usage.tokens, usage.snag) = (usage.tokens.saturating_add(tokens), None));
        }
    }
}

impl Drop for Metered {
    /// Also when the box hangs up before the counts come.
    fn drop(&mut self) {
        self.charge(self.guess.as_ref().map_or(0, |guess| self.tally.missed(guess)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_makers_counts_are_found_however_the_reply_is_cut_up() {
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
                let mut tally = Tally::default();
                reply.as_bytes().chunks(size).for_each(|piece| tally.feed(piece));
                assert_eq!(tally.tokens(), 125, "in pieces of {size}: {reply}");
            }
        }
    }

    #[test]
    fn a_stream_that_is_cut_off_is_estimated() {
        let (mut tally, guess) = (Tally::default(), Guess { input: 100, events: 5011 });
        assert_eq!(tally.missed(&guess), 5111);
        tally.feed(br#"{"usage":{"input_tokens":90,"output_tokens":1}}"#);
        assert_eq!(tally.missed(&guess), 5000);
        tally.feed(br#"{"usage":{"output_tokens":4000}}"#);
        assert_eq!(tally.missed(&guess), 0);
    }

    #[test]
    fn counts_that_never_end_are_not_held() {
        let mut tally = Tally::default();
        tally.feed(br#""usage":{"a":""#);
        (0..100).for_each(|_| tally.feed(&[b'a'; 1000]));
        assert!(tally.held.len() <= LONGEST_USAGE);
    }
}
