//! Swaps a stand-in for its secret in a request's headers, and keeps the secret out of the reply.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderMap, HeaderValue};
use memchr::memmem;
use policy::Credential;

use crate::replies::{Body, Reply};

/// How the names of headers start that servers store or repeat, and that never carry a credential.
const NEVER_IN: [&str; 16] = [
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

/// What one request was given.
#[derive(Default)]
pub struct Given {
    pub names: Vec<String>,
    /// Each as it was sent.
    texts: Vec<Vec<u8>>,
}

pub fn put_in<'a>(headers: &mut HeaderMap, credentials: impl Iterator<Item = &'a Credential>) -> Given {
    let mut given = Given::default();
    for (credential, secret) in credentials.filter_map(|credential| Some((credential, credential.value.as_ref()?))) {
        let swap = |text: &str| {
            text.contains(&credential.stand_in).then(|| text.replace(&credential.stand_in, secret.reveal()))
        };
        let mut is_used = false;
        for (name, value) in
            headers.iter_mut().filter(|(name, _)| !NEVER_IN.iter().any(|start| name.as_str().starts_with(start)))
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
                given.texts.extend(basic.map(String::into_bytes));
            }
        }
        given.names.extend(is_used.then(|| credential.name.clone()));
        // Also if it is not used now: the server may have stored it from an earlier request.
        given.texts.extend(secret.is_distinct().then(|| secret.reveal().into()));
    }
    if !given.texts.is_empty() {
        // A compressed reply could not be searched.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    given
}

impl Given {
    /// For the upstream proxy, which may quote a plain request too.
    pub fn show_password(&mut self, headers: &mut HeaderMap, value: &HeaderValue) {
        self.texts.extend(value.as_bytes().rsplit(|&byte| byte == b' ').next().map(Vec::from));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.insert(header::PROXY_AUTHORIZATION, value.clone());
    }

    /// An error message often quotes the key.
    pub fn take_out(self, mut reply: Reply) -> Reply {
        if self.texts.is_empty() {
            return reply;
        }
        self.blank_headers(reply.headers_mut());
        reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        reply.map(|body| Blanked { body: Some(body), given: self, held: Vec::new() }.boxed())
    }

    fn blank_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.blank(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Keeps the length, which the reply may have stated.
    fn blank(&self, bytes: &mut [u8]) {
        for text in &self.texts {
            memmem::find_iter(bytes, text)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|at| bytes[at..at + text.len()].fill(b'*'));
        }
    }

    /// How many of the last bytes may be the start of a secret.
    fn undecided(&self, bytes: &[u8]) -> usize {
        let started = |text: &Vec<u8>| (1..text.len()).rev().find(|&length| bytes.ends_with(&text[..length]));
        self.texts.iter().filter_map(started).max().unwrap_or(0)
    }
}

struct Blanked {
    body: Option<Body>,
    given: Given,
    held: Vec<u8>,
}

impl hyper::body::Body for Blanked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, given, held } = &mut *self;
        while let Some(source) = body {
            // Trailers are dropped.
            match ready!(Pin::new(source).poll_frame(context)).transpose()?.and_then(|frame| frame.into_data().ok()) {
                Some(data) => held.extend_from_slice(&data),
                None => *body = None,
            }
            given.blank(held);
            let rest = held.split_off(held.len() - body.as_ref().map_or(0, |_| given.undecided(held)));
            let decided = std::mem::replace(held, rest);
            if !decided.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(decided.into()))));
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
    async fn a_secret_is_blanked_however_the_reply_is_cut_up() {
        let text = b"a sesesame12 ses";
        for size in 1..=text.len() {
            let given = Given { names: Vec::new(), texts: vec![b"sesame12".into()] };
            let pieces: Vec<Bytes> = text.chunks(size).map(Bytes::copy_from_slice).collect();
            let reply = given.take_out(Reply::new(Pieces(pieces.into_iter()).boxed()));
            assert_eq!(reply.into_body().collect().await.unwrap().to_bytes(), "a se******** ses");
        }
    }
}
