//! Being the client of an HTTP proxy: an upstream one from outside the box, or ours from inside.

use std::io;
use std::net::IpAddr;

use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use policy::{Target, Upstream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::dial::dial;

const LONGEST_ANSWER: usize = 16 << 10;

pub struct UpstreamProxy(Matcher);

pub struct Hop {
    host: String,
    port: u16,
    pub credentials: Option<HeaderValue>,
}

impl UpstreamProxy {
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
        let (host, port) = (proxy.uri().host()?.to_owned(), proxy.uri().port_u16().unwrap_or(80));
        Some(Hop { host, port, credentials: proxy.basic_auth().cloned() })
    }
}

impl Hop {
    pub async fn dial(&self, look_up: impl AsyncFnOnce(String) -> io::Result<Vec<IpAddr>>) -> io::Result<TcpStream> {
        let addresses = match self.host.trim_matches(['[', ']']).parse() {
            Ok(address) => vec![address],
            Err(_) => look_up(self.host.clone()).await.map_err(|cause| self.says(cause))?,
        };
        dial(addresses.into_iter().map(|address| (address, self.port).into()).collect())
            .await
            .map_err(|cause| self.says(cause))
    }

    /// Asks for a tunnel to `target` on a `stream` from [`Self::dial`].
    pub async fn tunnel(&self, mut stream: TcpStream, target: &Target) -> io::Result<TcpStream> {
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
        io::Error::other(format!("the proxy {}:{} failed ({problem})", self.host, self.port))
    }
}

/// For a command in a box: connects to `target` through the proxy at `url`, or directly if that is not for it.
pub fn connect_through(url: Option<String>, target: &Target) -> io::Result<std::net::TcpStream> {
    let Some(proxy) = UpstreamProxy::new(&Upstream { http: url.clone(), https: url, no_proxy: None }).proxy_for(target)
    else {
        return std::net::TcpStream::connect(target.to_string());
    };
    let look_up = async |name| Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let stream = runtime.block_on(async { proxy.tunnel(proxy.dial(look_up).await?, target).await?.into_std() })?;
    stream.set_nonblocking(false).map(|()| stream)
}
