//! Finds the upstream proxy, in the configuration or the environment.

use policy::{Network, Upstream};

use super::Error;
use super::builder::PolicyBuilder;

pub fn find(builder: &PolicyBuilder<'_>, network: &Network) -> Result<Upstream, Error> {
    let named = |names: &[&str]| {
        let mut spellings = names.iter().flat_map(|name| [name.to_lowercase(), name.to_string()]);
        spellings.find_map(|name| Some((builder.host_env.variable(&name)?.to_string_lossy().into_owned(), name)))
    };
    let written =
        builder.config.value(|layer| layer.network.upstream.clone()).map(|(upstream, _)| upstream).unwrap_or_default();
    let choose = |written: Option<String>, names| -> Result<Option<String>, Error> {
        let Some((url, name)) = written.map(|url| (url, "`upstream` in [network]".into())).or(named(names)) else {
            return Ok(None);
        };
        let uri = url
            .parse::<hyper::Uri>()
            .ok()
            // An unescaped `#` or `/` in the password would make the parser take the user name for the host.
            .filter(|uri| url.contains('@') == uri.authority().is_some_and(|part| part.as_str().contains('@')))
            .filter(|uri| uri.host().is_some() && uri.scheme_str().is_none_or(|scheme| scheme == "http"));
        // An invalid URL is an error, since connecting without the proxy might break the rules of the user's network.
        if uri.is_none() && !url.is_empty() && !network.allow.is_empty() {
            return Err(Error::Url { name, like: "http://user:pass%23word@proxy.example.com:3128" });
        }
        Ok(uri.map(|_| url))
    };
    Ok(Upstream {
        https: choose(written.https.or(written.http.clone()), &["HTTPS_PROXY", "ALL_PROXY"])?,
        http: choose(written.http, &["HTTP_PROXY", "ALL_PROXY"])?,
        no_proxy: written.no_proxy.or(named(&["NO_PROXY"]).map(|(hosts, _)| hosts)),
    })
}
