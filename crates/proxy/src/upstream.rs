//! The client side of an HTTP proxy. The proxy uses it to reach the user's upstream proxy, and a command inside the box
//! uses it to reach ours.

use std::io;
use std::net::IpAddr;

use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use policy::{Target, Upstream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::dial::dial;

const MAX_RESPONSE_SIZE: usize = 16 << 10;

/// The configured upstream proxies, with the hosts that bypass them.
pub struct UpstreamProxies(Matcher);

/// One proxy's address, and the `Proxy-Authorization` value that it needs.
pub struct UpstreamProxy {
    host: String,
    port: u16,
    pub credentials: Option<HeaderValue>,
}

impl UpstreamProxies {
    pub fn new(upstream: &Upstream) -> Self {
        let [http, https, no] =
            [&upstream.http, &upstream.https, &upstream.no_proxy].map(|text| text.clone().unwrap_or_default());
        Self(Matcher::builder().http(http).https(https).no(no).build())
    }

    /// The proxy to use for `target`, if any. A loopback target uses none, since the proxy would connect to itself.
    pub fn proxy_for(&self, target: &Target) -> Option<UpstreamProxy> {
        let scheme = if target.port == 80 { "http" } else { "https" };
        let proxy =
            self.0.intercept(&format!("{scheme}://{target}").parse().ok()?).filter(|_| !target.host.is_loopback())?;
        let (host, port) = (proxy.uri().host()?.to_owned(), proxy.uri().port_u16().unwrap_or(80));
        Some(UpstreamProxy { host, port, credentials: proxy.basic_auth().cloned() })
    }
}

impl UpstreamProxy {
    pub async fn dial(&self, look_up: impl AsyncFnOnce(String) -> io::Result<Vec<IpAddr>>) -> io::Result<TcpStream> {
        let addresses = match self.host.trim_matches(['[', ']']).parse() {
            Ok(address) => vec![address],
            Err(_) => look_up(self.host.clone()).await.map_err(|cause| self.error(cause))?,
        };
        dial(addresses.into_iter().map(|address| (address, self.port).into()).collect())
            .await
            .map_err(|cause| self.error(cause))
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
        // Read byte by byte, so as not to consume the server's first bytes, which may follow directly.
        let mut answer = Vec::new();
        while answer.len() < MAX_RESPONSE_SIZE && !answer.ends_with(b"\r\n\r\n") && !answer.ends_with(b"\n\n") {
            answer.push(stream.read_u8().await.map_err(|cause| self.error(cause))?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Response::new(&mut headers);
        match parsed.parse(&answer).ok().filter(httparse::Status::is_complete).and(parsed.code) {
            Some(200..300) => Ok(stream),
            Some(407) if self.credentials.is_some() => Err(self.error("it refused the user and password")),
            Some(407) => Err(self.error("it wants a user and password in its URL")),
            Some(code) => Err(self.error(format_args!("it answered {code}"))),
            None => Err(self.error("its answer is not HTTP")),
        }
    }

    fn error(&self, problem: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!("the proxy {}:{} failed ({problem})", self.host, self.port))
    }
}

/// For a command in a box: connects to `target` through the proxy at `url`. If there is no proxy, or the target is a
/// loopback address, it connects directly.
pub fn connect_through(url: Option<String>, target: &Target) -> io::Result<std::net::TcpStream> {
    let Some(proxy) =
        UpstreamProxies::new(&Upstream { http: url.clone(), https: url, no_proxy: None }).proxy_for(target)
    else {
        return std::net::TcpStream::connect(target.to_string());
    };
    let look_up = async |name| Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let stream = runtime.block_on(async { proxy.tunnel(proxy.dial(look_up).await?, target).await?.into_std() })?;
    stream.set_nonblocking(false).map(|()| stream)
}
