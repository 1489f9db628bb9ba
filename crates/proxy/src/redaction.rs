//! Overwrites the secrets in a reply as it streams. Each becomes as many asterisks, so every length stays correct.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{self, HeaderMap, HeaderValue};
use memchr::memmem::Finder;

use crate::http_util::{Body, Reply};

/// A gRPC message can end in any byte, and its reader may not go on until it has them all. So this many bytes that may
/// start a secret are not held back there. If the rest of the secret follows, that is still redacted.
const GRPC_UNHELD: usize = 3;

pub fn redact(mut reply: Reply, secrets: &[Vec<u8>]) -> Reply {
    let secrets = Secrets(secrets.iter().map(|secret| Finder::new(secret).into_owned()).collect());
    secrets.redact_headers(reply.headers_mut());
    reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
    let kind = reply.headers().get(header::CONTENT_TYPE);
    let unheld =
        if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) { GRPC_UNHELD } else { 0 };
    reply.map(|body| {
        RedactedBody { body: Some(body), secrets, unheld, tail: Vec::new(), sent: 0, trailers: None }.boxed()
    })
}

struct Secrets(Vec<Finder<'static>>);

impl Secrets {
    fn redact_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|value| self.occur_in(value.as_bytes())) {
            let mut bytes = value.as_bytes().to_vec();
            self.redact(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    fn occur_in(&self, bytes: &[u8]) -> bool {
        self.0.iter().any(|secret| secret.find(bytes).is_some())
    }

    fn redact(&self, bytes: &mut [u8]) {
        for secret in &self.0 {
            let places: Vec<usize> = secret.find_iter(bytes).collect();
            places.into_iter().for_each(|at| bytes[at..at + secret.needle().len()].fill(b'*'));
        }
    }

    /// How many of the last bytes may be the start of a secret.
    fn partial_match_length(&self, bytes: &[u8]) -> usize {
        let started = |secret: &[u8]| {
            let end = &bytes[bytes.len().saturating_sub(secret.len().checked_sub(1)?)..];
            memchr::memchr_iter(secret[0], end).find(|&at| secret.starts_with(&end[at..])).map(|at| end.len() - at)
        };
        self.0.iter().filter_map(|secret| started(secret.needle())).max().unwrap_or(0)
    }
}

struct RedactedBody {
    /// It is `None` once its data has ended.
    body: Option<Body>,
    secrets: Secrets,
    /// A tail that is no longer than this is sent at once.
    unheld: usize,
    /// The last bytes so far, if they may be the start of a secret.
    tail: Vec<u8>,
    /// How many bytes of the tail have been sent.
    sent: usize,
    trailers: Option<HeaderMap>,
}

impl RedactedBody {
    /// Takes the next piece, and returns what can be sent now.
    fn pass(&mut self, data: Bytes) -> Bytes {
        if self.tail.is_empty() && self.secrets.partial_match_length(&data) == 0 && !self.secrets.occur_in(&data) {
            return data;
        }
        let mut bytes = [&self.tail, &data[..]].concat();
        self.secrets.redact(&mut bytes);
        let start = bytes.len() - self.secrets.partial_match_length(&bytes);
        self.tail = bytes[start..].to_vec();
        let end = if self.tail.len() <= self.unheld { bytes.len() } else { start.max(self.sent) };
        Bytes::from(bytes).slice(std::mem::replace(&mut self.sent, end - start)..end)
    }
}

impl hyper::body::Body for RedactedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        while let Some(body) = &mut self.body {
            let data = match ready!(Pin::new(body).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.pass(data),
                last => {
                    (self.body, self.trailers) = (None, last.and_then(|frame| frame.err()?.into_trailers().ok()));
                    Bytes::from(std::mem::take(&mut self.tail)).slice(self.sent..)
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        let mut trailers = self.trailers.take();
        trailers.iter_mut().for_each(|trailers| self.secrets.redact_headers(trailers));
        Poll::Ready(trailers.map(Frame::trailers).map(Ok))
    }

    /// gRPC sends a failure as headers that end the stream, and a client takes nothing else for one.
    fn is_end_stream(&self) -> bool {
        self.tail.is_empty() && self.trailers.is_none() && self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Frames(std::vec::IntoIter<Frame<Bytes>>);

    impl hyper::body::Body for Frames {
        type Data = Bytes;
        type Error = hyper::Error;

        fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
            Poll::Ready(self.0.next().map(Ok))
        }
    }

    fn redacted(kind: &'static str, frames: Vec<Frame<Bytes>>) -> Body {
        let mut reply = Reply::new(Frames(frames.into_iter()).boxed());
        reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        redact(reply, &[b"sesame12".into()]).into_body()
    }

    #[tokio::test]
    async fn a_secret_is_redacted_however_the_reply_is_cut_up() {
        let text = b"a sesesame12 sesam";
        for size in 1..=text.len() {
            let trailers = HeaderMap::from_iter([(header::WARNING, HeaderValue::from_static("a sesame12"))]);
            let frames = || text.chunks(size).map(Bytes::copy_from_slice).map(Frame::data);
            let whole = redacted("text/plain", frames().chain([Frame::trailers(trailers)]).collect());
            let whole = whole.collect().await.unwrap();
            assert_eq!(whole.trailers().unwrap()[header::WARNING], "a ********");
            assert_eq!(whole.to_bytes(), "a se******** sesam");
            let grpc = redacted("application/grpc", frames().collect()).collect().await.unwrap().to_bytes();
            assert!(
                grpc.len() == text.len() && grpc.starts_with(b"a se") && grpc.ends_with(b"***** sesam"),
                "{grpc:?}"
            );
        }
    }

    #[tokio::test]
    async fn a_grpc_message_that_ends_like_the_start_of_a_secret_does_not_wait() {
        for (kind, first) in [("application/grpc", "yes"), ("text/plain", "ye")] {
            let mut body = redacted(kind, vec![Frame::data("yes".into()), Frame::data("!".into())]);
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), first);
        }
    }
}
