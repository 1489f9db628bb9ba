//! Decides whether a request may be sent, by the policy's rules on methods and paths and by its push guard.

use hyper::Request;
use policy::{Network, Target, UrlPath};

use crate::http_util::{Body, Refused};
use crate::push_check;

/// Some servers let these headers override the method or the path that was checked, so they are removed.
const OVERRIDE_HEADERS: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

/// Returns the request to send. If any rule applies, its path is replaced by the normalised path that was checked.
pub async fn check(network: &Network, target: &Target, mut request: Request<Body>) -> Result<Request<Body>, Refused> {
    let has_rules = network.has_rules_for(target);
    if !has_rules && network.push.is_none() {
        return Ok(request);
    }
    let (method, written) = (request.method(), request.uri().path());
    let path =
        UrlPath::new(written).ok_or_else(|| format!("servers differ on what {written} means; write it plainly"))?;
    let mut rules = network.rules.iter().filter(|rule| rule.governs(target));
    if has_rules && !rules.any(|rule| rule.accepts(method.as_str(), &path)) {
        let why = format!("no rule accepts {method} {}; to allow it, add one under [[network.rules]]", path.sent);
        return Err(why.into());
    }
    OVERRIDE_HEADERS.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", path.sent).parse().map_err(|_| "its path is malformed".to_owned())?;
    let Some(guard) = &network.push else { return Ok(request) };
    let checked = push_check::check(guard, target, &path, request).await;
    checked.map_err(|refused| Refused { why: format!("a push, as {}", refused.why), ..refused })
}
