//! Being the client of an HTTP proxy: the company's from outside the box, or ours from inside.

use std::io;

use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::policy::{Target, Upstream};

const LONGEST_ANSWER: usize = 16 << 10;

pub struct Company(Matcher);

pub struct Hop {
    address: String,
    pub credentials: Option<HeaderValue>,
}

impl Company {
    pub fn new(upstream: &Upstream) -> Self {
        let [http, https, no] =
            [&upstream.http, &upstream.https, &upstream.no_proxy].map(|text| text.clone().unwrap_or_default());
        Self(Matcher::builder().http(http).https(https).no(no).build())
    }

    /// To it, the loopback would be its own.
    pub fn proxy_for(&self, target: &Target) -> Option<Hop> {
        let scheme = if target.port == 80 { "http" } else { "https" };
        let proxy =
            self.0.intercept(&format!("{scheme}://{target}").parse().ok()?).filter(|_| !target.host.is_loopback())?;
        let address = format!("{}:{}", proxy.uri().host()?, proxy.uri().port_u16().unwrap_or(80));
        Some(Hop { address, credentials: proxy.basic_auth().cloned() })
    }
}

impl Hop {
    pub async fn dial(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(&self.address).await.map_err(|cause| self.says(cause))?;
        stream.set_nodelay(true).map(|()| stream)
    }

    pub async fn tunnel(&self, target: &Target) -> io::Result<TcpStream> {
        let mut stream = self.dial().await?;
        let credentials = self
            .credentials
            .iter()
            .flat_map(HeaderValue::to_str)
            .map(|value| format!("Proxy-Authorization: {value}\r\n"));
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", credentials.collect::<String>());
        stream.write_all(request.as_bytes()).await?;
        // Byte by byte, since the server's first words may follow at once.
        let mut answer = Vec::new();
        while answer.len() < LONGEST_ANSWER && !answer.ends_with(b"\r\n\r\n") && !answer.ends_with(b"\n\n") {
            answer.push(stream.read_u8().await.map_err(|cause| self.says(cause))?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut headers);
        match parsed.parse(&answer).ok().filter(httparse::Status::is_complete).and(parsed.code) {
            Some(200..300) => Ok(stream),
            Some(407) if self.credentials.is_some() => Err(self.says("it refused the user and password")),
            Some(407) => Err(self.says("it wants a user and password in its URL")),
            Some(code) => Err(self.says(format_args!("it answered {code}"))),
            None => Err(self.says("its answer is not HTTP")),
        }
    }

    fn says(&self, problem: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!("the proxy {} failed ({problem})", self.address))
    }
}
