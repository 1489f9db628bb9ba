//! Refuses a host in srt's words, for the scripts that look for them.

use hyper::StatusCode;
use hyper::ext::ReasonPhrase;
use hyper::header::HeaderValue;
use policy::Refusal;

use crate::connector::Connector;
use crate::host_check::ConnectError;
use crate::http_util::{Reply, connect_error_reply, full_reply};

pub fn for_request() -> Reply {
    let mut reply = full_reply(StatusCode::FORBIDDEN, "text/plain", "Connection blocked by network allowlist\n");
    reply.headers_mut().insert("x-proxy-error", HeaderValue::from_static("blocked-by-allowlist"));
    reply
}

/// Clients show only the status line of a refused CONNECT, so the reason is there.
pub fn for_tunnel(failure: &ConnectError, connector: &Connector) -> Reply {
    let mut reply = connect_error_reply(failure, connector);
    let reason = match failure {
        ConnectError::Refused(_, Refusal::Unlisted(_)) => "host is not on the allow list",
        ConnectError::Refused(_, Refusal::BlockedIn { reason, .. }) => {
            reason.as_deref().unwrap_or("host is on the deny list")
        }
        _ => return reply,
    };
    if let Ok(phrase) = ReasonPhrase::try_from(reason.as_bytes()) {
        reply.extensions_mut().insert(phrase);
    }
    reply
}
