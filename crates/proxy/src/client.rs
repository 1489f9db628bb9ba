//! Makes one HTTPS request for ralph-box itself, such as the refresh of a login. It runs outside the proxy's process, but
//! obeys the same rules and uses the same upstream proxy.

use std::io;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Uri, header};
use policy::{Network, Target};
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use crate::ca;
use crate::connector::{Payload, check_and_dial};
use crate::host_check::ConnectError;
use crate::messages::RenewalError;
use crate::server_connection::http1_handshake;
use crate::upstream::UpstreamProxies;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Sends `body`, which is of the media type `kind`. Returns the reply's status and body. `roots` are in PEM.
pub fn post(
    network: &Network,
    roots: &[String],
    url: &Uri,
    kind: &str,
    body: String,
) -> Result<(u16, Vec<u8>), RenewalError> {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let target = Target::parse(authority, Some(443)).map_err(|cause| RenewalError::Refused(cause.to_string()))?;
    let unreachable = |cause| ConnectError::Unreachable(target.clone(), cause);
    let look_up = |name| async { Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect()) };
    let exchange = async |stream| -> io::Result<(u16, Vec<u8>)> {
        let name = ServerName::try_from(ca::tls_name(&target.host)).map_err(io::Error::other)?;
        let mut sender =
            http1_handshake(TlsConnector::from(ca::client_config(roots)?).connect(name, stream).await?).await?;
        let request = Request::post(url.path())
            .header(header::HOST, authority)
            .header(header::CONTENT_TYPE, kind)
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, concat!("ralph-box/", env!("CARGO_PKG_VERSION")))
            .body(Full::from(body).map_err(|never| match never {}).boxed());
        let reply = sender.send_request(request.map_err(io::Error::other)?).await.map_err(io::Error::other)?;
        let status = reply.status().as_u16();
        let body = Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await.map_err(io::Error::other)?;
        Ok((status, body.to_bytes().into()))
    };
    let whole = async {
        let upstream = UpstreamProxies::new(&network.upstream);
        let (stream, _) = check_and_dial(network, &upstream, &target, Payload::Tunnel, look_up).await?;
        exchange(stream).await.map_err(unreachable)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(unreachable);
    let timed = runtime.and_then(|runtime| {
        runtime
            .block_on(async { tokio::time::timeout(TIMEOUT, whole).await })
            .map_err(|late| unreachable(late.into()))?
    });
    timed.map_err(|error| match error {
        ConnectError::Refused(..) => RenewalError::Refused(error.to_string()),
        ConnectError::Unreachable(..) => RenewalError::Unavailable(error.to_string()),
    })
}
