//! Lets a model's host take only the user's own credential. With somebody else's, a box could upload the project to that
//! person's account.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::{self, HeaderMap, HeaderValue};
use policy::{HostPattern, Target, UrlPath};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::http_util::{Body, Reply};

const HEADERS: [&str; 4] = ["authorization", "x-api-key", "x-goog-api-key", "api-key"];
const PARAMETERS: [&str; 3] = ["key", "api_key", "access_token"];
/// A reply that issues a token is short.
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_ISSUED: usize = 4096;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ModelHosts {
    /// The hosts that take no other credential than those in `own`.
    pub hosts: Vec<HostPattern>,
    /// What the user has given the box: the stand-ins, and the values of its variables.
    pub own: HashSet<String>,
    /// The paths at which a login could be revoked, or turned into a key that the box would then hold.
    pub closed_paths: Vec<(HostPattern, String)>,
}

pub struct OwnCredentials {
    hosts: Mutex<ModelHosts>,
    /// The limit on [`ModelHosts::own`].
    most: usize,
}

impl OwnCredentials {
    pub fn new(hosts: ModelHosts) -> Arc<Self> {
        let most = hosts.own.len() + MAX_ISSUED;
        Arc::new(Self { hosts: Mutex::new(hosts), most })
    }

    fn hosts(&self) -> MutexGuard<'_, ModelHosts> {
        self.hosts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The user has allowed these hosts by a rule of their own.
    pub fn lift(&self, rule: &HostPattern) {
        self.hosts().hosts.retain(|host| !rule.covers(host));
    }

    /// Removes the cookies that the host has not set. Returns whether the request has the user's credential, so that
    /// [`Self::learn_from`] is due. The error says why the request is refused.
    pub fn check(&self, target: &Target, request: &mut Request<Body>) -> Result<bool, String> {
        let ModelHosts { hosts, own, closed_paths } = &*self.hosts();
        for (_, closed) in closed_paths.iter().filter(|(host, _)| host.opens(target)) {
            if UrlPath::new(request.uri().path()).is_none_or(|path| path.decoded.to_lowercase().starts_with(closed)) {
                return Err("a box may not use your login for this; do it outside the box".into());
            }
        }
        if !hosts.iter().any(|host| host.opens(target)) {
            return Ok(false);
        }
        let values = HEADERS.iter().flat_map(|name| request.headers().get_all(*name));
        let mut sent: Vec<String> = values.map(|value| without_scheme(value).into()).collect();
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        sent.extend(query.filter(|(name, _)| PARAMETERS.contains(&&**name)).map(|(_, value)| value.into()));
        sent.retain(|value| !value.is_empty());
        if !sent.iter().all(|value| own.contains(value)) {
            let rule = target.rule();
            return Err(format!(
                "the request has a credential that is not your own; log in outside the box, or to allow any: --allow {rule}"
            ));
        }
        let cookies = request.headers().get_all(header::COOKIE).iter().flat_map(HeaderValue::to_str);
        let kept: Vec<&str> =
            cookies.flat_map(|all| all.split(';')).map(str::trim).filter(|cookie| own.contains(*cookie)).collect();
        let kept = HeaderValue::try_from(kept.join("; ")).ok().filter(|value| !value.is_empty());
        request.headers_mut().remove(header::COOKIE);
        request.headers_mut().extend(kept.map(|value| (header::COOKIE, value)));
        Ok(!sent.is_empty())
    }

    /// Takes the cookies and the tokens that `reply` issues for the user's own.
    pub fn learn_from(self: &Arc<Self>, reply: Reply) -> Reply {
        let cookies = reply.headers().get_all(header::SET_COOKIE).iter().flat_map(HeaderValue::to_str);
        self.add(cookies.filter_map(|cookie| cookie.split(';').next()).map(str::trim));
        if !reply.status().is_success() || !is_json(reply.headers()) {
            return reply;
        }
        let (own, mut seen) = (self.clone(), Vec::new());
        reply.map(|body| {
            body.map_frame(move |frame| {
                if let Some(data) = frame.data_ref().filter(|data| seen.len() + data.len() <= MAX_REPLY_BYTES) {
                    seen.extend_from_slice(data);
                    if seen.trim_ascii_end().ends_with(b"}") {
                        own.add(issued(&serde_json::from_slice(&seen).unwrap_or_default()));
                    }
                }
                frame
            })
            .boxed()
        })
    }

    fn add<'a>(&self, values: impl Iterator<Item = &'a str>) {
        let own = &mut self.hosts().own;
        let room = self.most.saturating_sub(own.len());
        own.extend(values.take(room).map(String::from));
    }
}

/// A value that is not text is never taken for an empty one.
fn without_scheme(value: &HeaderValue) -> &str {
    let text = value.to_str().unwrap_or("\0").trim();
    let (scheme, rest) = text.split_once(' ').unwrap_or((text, ""));
    if scheme.eq_ignore_ascii_case("bearer") { rest.trim() } else { text }
}

fn is_json(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"))
}

/// Only a reply's top-level fields count. Deeper down, a box could have the model or its own metadata say anything.
fn issued(reply: &Value) -> impl Iterator<Item = &str> {
    let is_token = |name: &str| ["token", "jwt", "secret"].iter().any(|end| name.to_lowercase().ends_with(end));
    reply.as_object().into_iter().flatten().filter(move |(name, _)| is_token(name)).filter_map(|(_, it)| it.as_str())
}
