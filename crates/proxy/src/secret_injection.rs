//! The box holds only a stand-in for each secret. This module replaces the stand-in with the real secret in a request's
//! headers, and redacts the secret from the reply.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderMap, HeaderValue};
use memchr::memmem;
use policy::Credential;

use crate::http_util::{Body, Reply};

/// No secret is put in a header whose name starts with one of these. They never carry a credential, and a server may
/// store or echo them, which could show the secret to the box.
const EXCLUDED_HEADER_PREFIXES: [&str; 16] = [
    "cache-control",
    "idempotency-key",
    "x-amz-meta-",
    "x-amz-tagging",
    "x-goog-meta-",
    "x-ms-meta-",
    "host",
    "origin",
    "referer",
    "user-agent",
    "content-",
    "accept",
    "range",
    "if-",
    "access-control-",
    "x-request-id",
];

/// The secrets that were put in one request, and the byte strings to redact from its reply.
#[derive(Default)]
pub struct InjectedSecrets {
    /// The names of the secrets, for the log.
    pub names: Vec<String>,
    /// Each secret in the forms in which it was sent: plain, or within base64 for Basic authentication.
    patterns: Vec<Vec<u8>>,
}

/// Replaces the stand-ins of `credentials` in `headers`. The caller passes only those that are meant for this host.
pub fn inject<'a>(headers: &mut HeaderMap, credentials: impl Iterator<Item = &'a Credential>) -> InjectedSecrets {
    let mut injected = InjectedSecrets::default();
    for (credential, secret) in credentials.filter_map(|credential| Some((credential, credential.value.as_ref()?))) {
        let swap = |text: &str| {
            text.contains(&credential.stand_in).then(|| text.replace(&credential.stand_in, secret.reveal()))
        };
        let mut is_used = false;
        for (name, value) in headers
            .iter_mut()
            .filter(|(name, _)| !EXCLUDED_HEADER_PREFIXES.iter().any(|start| name.as_str().starts_with(start)))
        {
            let Ok(text) = value.to_str() else { continue };
            let basic = text
                .split_once(' ')
                .filter(|(scheme, _)| name == header::AUTHORIZATION && scheme.eq_ignore_ascii_case("basic"));
            let basic = basic
                .and_then(|(_, encoded)| swap(str::from_utf8(&BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?));
            let basic = basic.map(|pair| BASE64_STANDARD.encode(pair));
            let swapped = basic.as_ref().map(|encoded| format!("Basic {encoded}")).or_else(|| swap(text));
            if let Some(Ok(swapped)) = swapped.map(HeaderValue::try_from) {
                (*value, is_used) = (swapped, true);
                injected.patterns.extend(basic.map(String::into_bytes));
            }
        }
        injected.names.extend(is_used.then(|| credential.name.clone()));
        // Redact the secret even if this request does not use it: the server may have stored it from an earlier one.
        injected.patterns.extend(secret.is_distinct().then(|| secret.reveal().into()));
    }
    if !injected.patterns.is_empty() {
        // Ask for no compression, since a compressed reply could not be searched for the secrets.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    injected
}

impl InjectedSecrets {
    /// Adds the upstream proxy's credentials to a plain request. They are redacted too, as an error may quote them.
    pub fn add_proxy_credentials(&mut self, headers: &mut HeaderMap, value: &HeaderValue) {
        self.patterns.extend(value.as_bytes().rsplit(|&byte| byte == b' ').next().map(Vec::from));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.insert(header::PROXY_AUTHORIZATION, value.clone());
    }

    /// Redacts the secrets from the reply's headers and body. An API's error message often quotes the key.
    pub fn redact(self, mut reply: Reply) -> Reply {
        if self.patterns.is_empty() {
            return reply;
        }
        self.redact_headers(reply.headers_mut());
        reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        reply.map(|body| RedactedBody { body: Some(body), injected: self, pending: Vec::new() }.boxed())
    }

    fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.redact_bytes(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Overwrites each secret with as many asterisks, so that the reply's `Content-Length` stays correct.
    fn redact_bytes(&self, bytes: &mut [u8]) {
        for text in &self.patterns {
            memmem::find_iter(bytes, text)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|at| bytes[at..at + text.len()].fill(b'*'));
        }
    }

    /// How many of the last bytes may be the start of a secret.
    fn partial_match_length(&self, bytes: &[u8]) -> usize {
        let started = |text: &Vec<u8>| (1..text.len()).rev().find(|&length| bytes.ends_with(&text[..length]));
        self.patterns.iter().filter_map(started).max().unwrap_or(0)
    }
}

/// A body that is redacted as it streams. Bytes that may be the start of a secret wait in `pending` for the next piece.
struct RedactedBody {
    body: Option<Body>,
    injected: InjectedSecrets,
    pending: Vec<u8>,
}

impl hyper::body::Body for RedactedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, injected, pending } = &mut *self;
        while let Some(source) = body {
            // Trailers are dropped, so they need no redaction.
            match ready!(Pin::new(source).poll_frame(context)).transpose()?.and_then(|frame| frame.into_data().ok()) {
                Some(data) => pending.extend_from_slice(&data),
                None => *body = None,
            }
            injected.redact_bytes(pending);
            let rest =
                pending.split_off(pending.len() - body.as_ref().map_or(0, |_| injected.partial_match_length(pending)));
            let ready_bytes = std::mem::replace(pending, rest);
            if !ready_bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(ready_bytes.into()))));
            }
        }
        Poll::Ready(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Pieces(std::vec::IntoIter<Bytes>);

    impl hyper::body::Body for Pieces {
        type Data = Bytes;
        type Error = hyper::Error;

        fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
            Poll::Ready(self.0.next().map(Frame::data).map(Ok))
        }
    }

    #[tokio::test]
    async fn a_secret_is_redacted_however_the_reply_is_cut_up() {
        let text = b"a sesesame12 ses";
        for size in 1..=text.len() {
            let injected = InjectedSecrets { names: Vec::new(), patterns: vec![b"sesame12".into()] };
            let pieces: Vec<Bytes> = text.chunks(size).map(Bytes::copy_from_slice).collect();
            let reply = injected.redact(Reply::new(Pieces(pieces.into_iter()).boxed()));
            assert_eq!(reply.into_body().collect().await.unwrap().to_bytes(), "a se******** ses");
        }
    }
}
