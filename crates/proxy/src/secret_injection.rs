//! The box holds only a stand-in for each secret. This module replaces the stand-in with the real secret in a request's
//! headers, and notes what to redact from the reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{self, HeaderMap, HeaderValue};
use policy::Credential;

use crate::http_util::Reply;
use crate::redaction;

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
        headers.remove("grpc-accept-encoding");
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

    /// Redacts the secrets from the reply. An API's error message often quotes the key.
    pub fn redact(self, reply: Reply) -> Reply {
        if self.patterns.is_empty() { reply } else { redaction::redact(reply, &self.patterns) }
    }
}
