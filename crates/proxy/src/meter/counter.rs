//! Finds the `usage` objects in a model's reply as it streams past, and adds up their tokens.

use memchr::memmem;
use serde::Deserialize;

use crate::usage::Tokens;

/// The model's own text can't match these keys, because inside a JSON string the quotes would be escaped.
const KEYS: [&str; 2] = ["\"usage\"", "\"usageMetadata\""];
const KEY_START: &str = "\"usage";
const MAX_USAGE_SIZE: usize = 16 << 10;
/// A stream's first event reports fewer output tokens than this, so a lower count means that the last event is missing.
const FIRST_EVENTS_OUTPUT: u64 = 10;
/// The most events in a stream that carry no token.
const FRAMING_EVENTS: u64 = 10;

/// A `usage` object from Anthropic, OpenAI or Google. Only Anthropic's `input_tokens` leaves out the cached tokens, and
/// only it has no total.
#[derive(Deserialize)]
struct UsageObject {
    #[serde(rename = "type")]
    kind: Option<String>,
    input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    #[serde(alias = "cachedContentTokenCount")]
    cache_read_input_tokens: Option<u64>,
    input_tokens_details: Option<InputDetails>,
    prompt_tokens_details: Option<InputDetails>,
    output_tokens: Option<u64>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<u64>,
    #[serde(rename = "thoughtsTokenCount")]
    thinking_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
    /// Anthropic's steps within one reply. The counts above leave out all but those of the kind `message`, such as a
    /// compaction or an advisor's answer.
    iterations: Option<Vec<UsageObject>>,
}

#[derive(Deserialize)]
struct InputDetails {
    cached_tokens: Option<u64>,
}

/// The tokens of input, of cache writes, of cache reads and of output.
type Parts = [u64; 4];

impl UsageObject {
    fn parts(&self) -> Parts {
        let details = self.input_tokens_details.as_ref().or(self.prompt_tokens_details.as_ref());
        let cached_input = details.and_then(|details| details.cached_tokens).unwrap_or(0);
        [
            self.input_tokens.unwrap_or(0).saturating_sub(cached_input),
            self.cache_creation_input_tokens.unwrap_or(0),
            self.cache_read_input_tokens.unwrap_or(cached_input),
            self.output_tokens
                .or(self.completion_tokens)
                .unwrap_or(0)
                .saturating_add(self.thinking_tokens.unwrap_or(0)),
        ]
    }
}

fn sum(parts: Parts) -> Tokens {
    Tokens { total: parts.into_iter().fold(0, u64::saturating_add), cached: parts[2], output: parts[3] }
}

/// The basis for an estimate, in case a reply ends before its counts or has none.
#[derive(Default)]
pub struct Estimate {
    pub input: u64,
    /// The number of a stream's events so far. Each counts as one token.
    pub events: u64,
}

/// Counts one reply's tokens. A stream repeats its counts as they grow, so the highest value of each is kept.
#[derive(Default)]
pub struct TokenCounter {
    /// Whether the reply has the results of a batch, whose `usage` objects are all to be added.
    is_batch: bool,
    parts: Parts,
    total: u64,
    /// The tokens that `parts` and `total` leave out.
    others: Tokens,
    /// The last bytes so far, if they may be the start of a `usage` object.
    pending: Vec<u8>,
}

impl TokenCounter {
    pub fn new(is_batch: bool) -> Self {
        Self { is_batch, ..Self::default() }
    }

    pub fn tokens(&self) -> Tokens {
        let own = sum(self.parts);
        let own = Tokens { total: self.total.max(own.total), ..own };
        own.combine(self.others, u64::saturating_add)
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(bytes);
        let unfinished = memmem::find_iter(&pending, KEY_START).find(|&at| !self.read_usage(&pending[at..]));
        // Fewer bytes than the key's start are kept, so that no object is read twice.
        pending.drain(..unfinished.unwrap_or(pending.len().saturating_sub(KEY_START.len() - 1)));
        self.pending = pending;
    }

    /// Estimates the tokens that a reply used but did not report. Anthropic's first event reports the input and one
    /// token of output, and only its last event reports the remaining output.
    pub fn unreported(&self, estimate: &Estimate) -> Tokens {
        let [.., output] = self.parts;
        let (input, output) = match self.tokens().total {
            0 => (estimate.input, estimate.events),
            _ if self.total == 0 && output < FIRST_EVENTS_OUTPUT => {
                (0, estimate.events.saturating_sub(FRAMING_EVENTS + output))
            }
            _ => (0, 0),
        };
        sum([input, 0, 0, output])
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
                self.record(&counts);
                true
            }
            Err(cause) => is_long || !cause.is_eof(),
        }
    }

    fn record(&mut self, counts: &UsageObject) {
        let steps =
            counts.iterations.iter().flatten().filter(|step| step.kind.as_ref().is_some_and(|it| it != "message"));
        let steps = steps.fold(Tokens::default(), |all, step| all.combine(sum(step.parts()), u64::saturating_add));
        if self.is_batch {
            (self.others, self.parts, self.total) = (self.tokens().combine(steps, u64::saturating_add), [0; 4], 0);
        }
        self.others = self.others.combine(steps, u64::max);
        self.parts.iter_mut().zip(counts.parts()).for_each(|(part, count)| *part = count.max(*part));
        self.total = counts.total_tokens.unwrap_or(0).max(self.total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_counts(reply: &str, is_batch: bool, expected: Tokens) {
        for size in 1..=reply.len() {
            let mut counter = TokenCounter::new(is_batch);
            reply.as_bytes().chunks(size).for_each(|piece| counter.feed(piece));
            assert_eq!(counter.tokens(), expected, "in pieces of {size}: {reply}");
        }
    }

    #[test]
    fn each_providers_counts_are_found_however_the_reply_is_cut_up() {
        let anthropic = r#"data: {"message":{"usage":{"input_tokens":10,"cache_read_input_tokens":90,"output_tokens":1}}}
            data: {"delta":{"text":"\"usage\":{\"input_tokens\":999}"},"kind":"usage"}
            data: {"usage":{"input_tokens":null,"output_tokens":25}}"#;
        let responses = r#"data: {"usage":null} data: {"usage" : {"input_tokens":100,
            "input_tokens_details":{"cached_tokens":90},"output_tokens":25,"total_tokens":125}}"#;
        let chat = r#"{"usage":{"prompt_tokens":100,"completion_tokens":25,"total_tokens":125,"discount":-1e-3,
            "prompt_tokens_details":{"cached_tokens":90},"cost":0.25}}"#;
        let google = r#"[{"usageMetadata": {"totalTokenCount": 101}}, {"usageMetadata": {"totalTokenCount": 125,
            "cachedContentTokenCount": 90, "candidatesTokenCount": 20, "thoughtsTokenCount": 5}}]"#;
        for reply in [anthropic, responses, chat, google] {
            assert_counts(reply, false, Tokens { total: 125, cached: 90, output: 25 });
        }
    }

    #[test]
    fn compaction_an_advisor_and_every_result_of_a_batch_count() {
        let reply = r#"{"usage":{"input_tokens":230,"output_tokens":10,"iterations":[
            {"type":"compaction","input_tokens":1800,"output_tokens":35},
            {"type":"advisor_message","input_tokens":20,"output_tokens":5},
            {"type":"message","input_tokens":230,"output_tokens":10}]}}"#;
        assert_counts(&reply.repeat(2), false, Tokens { total: 2100, cached: 0, output: 50 });
        assert_counts(&reply.repeat(2), true, Tokens { total: 4200, cached: 0, output: 100 });
    }

    #[test]
    fn a_stream_that_is_cut_off_is_estimated() {
        let (mut counter, estimate) = (TokenCounter::default(), Estimate { input: 100, events: 5011 });
        assert_eq!(counter.unreported(&estimate).total, 5111);
        counter.feed(br#"{"usage":{"input_tokens":90,"output_tokens":1}}"#);
        assert_eq!(counter.unreported(&estimate).total, 5000);
        counter.feed(br#"{"usage":{"output_tokens":4000}}"#);
        assert_eq!(counter.unreported(&estimate).total, 0);
    }

    #[test]
    fn a_usage_object_that_never_ends_is_not_buffered() {
        let mut counter = TokenCounter::default();
        counter.feed(br#""usage":{"a":""#);
        (0..100).for_each(|_| counter.feed(&[b'a'; 1000]));
        assert!(counter.pending.len() <= MAX_USAGE_SIZE);
    }
}
