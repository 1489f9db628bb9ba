//! What the network takes from the machine: secrets, the company's proxy and the certificate authorities.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::Error;
use super::draft::Draft;
use super::outside::Outside;
use crate::config::Config;
use crate::config::schema::SecretSource;
use crate::disk;
use crate::policy::{Bundle, Credential, Host, HostPattern, Network, Origin, Secret, Target, Upstream, tokens};

type Env = BTreeMap<OsString, OsString>;

const LARGEST_BUNDLE: u64 = 8 << 20;
/// How many of a key's last characters an agent remembers it by.
const REMEMBERED_END: usize = 20;

/// A secret whose command is still to be run.
pub struct Unfetched {
    pub name: String,
    pub command: Outside,
    /// A built-in profile's: the run can do without.
    pub is_optional: bool,
}

/// Puts a stand-in for each secret into `env`.
pub fn add(draft: &mut Draft<'_>, env: &mut Env) -> Result<(Network, Vec<Unfetched>), Error> {
    let config = draft.config;
    let (mut network, mut unfetched) = (config.network(), Vec::new());
    let mut merged: BTreeMap<&String, (SecretSource, Origin, Option<&PathBuf>)> = BTreeMap::new();
    for &(origin, ref layer) in &config.layers {
        for (name, source) in &layer.secrets {
            let moved = moved_to(draft, name, source)?;
            network.allow.extend(moved.clone());
            // A profile passes its own. Without it, the client would go to the usual host.
            let urls = source.base_url.iter().filter(|_| origin.is_user());
            env.extend(urls.filter_map(|name| Some((name.into(), variable(draft, name)?.to_owned()))));
            network.models.extend(moved.clone().filter(|_| layer.agent.is_some()));
            let (all, highest, base) = merged.entry(name).or_insert((SecretSource::default(), origin, None));
            all.hosts.extend(moved.map_or(source.hosts.clone(), |host| vec![host]));
            if !source.command.is_empty() || !source.from.is_empty() {
                (all.from, all.command, *base) = (source.from.clone(), source.command.clone(), layer.base.as_ref());
            }
            *highest = origin;
        }
    }
    for (name, (mut source, origin, base)) in merged {
        let unfit = |problem: &str| Error::Credential { name: tokens::mask(name), origin, problem: problem.into() };
        if is_passed(config, name) && !origin.is_user() {
            network.allow.extend(source.hosts);
            continue;
        }
        if source.hosts.is_empty() || source.hosts.iter().any(HostPattern::is_open_to_all) {
            return Err(unfit("it needs hosts of its own, and `*` or `*.com` would give it to anyone; list them"));
        }
        source.from.extend((source.from.is_empty() && source.command.is_empty()).then(|| name.clone()));
        let value = match (source.from.iter().find_map(|name| variable(draft, name)), config.fetched.get(name)) {
            (Some(text), _) => Some(
                Secret::new(text.as_encoded_bytes())
                    .ok_or_else(|| unfit("it is not one line of ASCII text; correct it"))?,
            ),
            (None, Some(Some(fetched))) => Some(fetched.clone()),
            (None, None) if !source.command.is_empty() => {
                let command = Outside::new(draft, &source.command, base.map(PathBuf::as_path));
                match command {
                    Err(Error::NoProgram(_)) if !origin.is_user() => {
                        draft.warnings.push(format!("{origin} found no {name}, so the box has none; set it"));
                        continue;
                    }
                    command => unfetched.push(Unfetched {
                        name: name.clone(),
                        command: command?,
                        is_optional: !origin.is_user(),
                    }),
                }
                None
            }
            _ if origin.is_user() => {
                return Err(unfit("that variable is empty or not set; export it, or give it a `command`"));
            }
            _ => continue,
        };
        network.allow.extend(source.hosts.iter().cloned());
        network.credentials.push(Credential::new(name.clone(), source.hosts, origin, value));
    }
    for credential in &network.credentials {
        stand_in(credential, env);
        let seeds = draft.private.iter_mut().flat_map(|private| &mut private.seeds);
        seeds.for_each(|(_, content)| stand_in_seed(credential, content));
    }
    network.upstream = upstream(draft, &network)?;
    check_ports(draft, &network)?;
    warn_of_idle_rules(draft, &network);
    Ok((network, unfetched))
}

/// Whether the user wants the variable itself in the box.
fn is_passed(config: &Config, name: &str) -> bool {
    config.sourced(|layer| &layer.env.pass).any(|(passed, origin)| origin.is_user() && passed.to_string() == name)
}

/// As the user sets it for the box, or else has it outside.
fn variable<'a>(draft: &Draft<'a>, name: &str) -> Option<&'a OsStr> {
    let set = draft.config.value(|layer| layer.env.set.get(name)).map(|(value, _)| value.as_os_str());
    set.or(draft.machine.variable(name)).filter(|value| !value.is_empty())
}

fn moved_to(draft: &mut Draft<'_>, name: &str, source: &SecretSource) -> Result<Option<HostPattern>, Error> {
    let Some((holder, url)) = source.base_url.iter().find_map(|name| Some((name, variable(draft, name)?))) else {
        return Ok(None);
    };
    let url = url.to_str().and_then(|url| url.trim().parse::<hyper::Uri>().ok());
    let port = url
        .as_ref()
        .and_then(|url| [("https", 443), ("http", 80)].into_iter().find(|known| Some(known.0) == url.scheme_str()));
    let target = url
        .as_ref()
        .zip(port)
        .and_then(|(url, (_, port))| Target::parse(url.authority()?.as_str().rsplit('@').next()?, Some(port)).ok());
    let target = target.ok_or_else(|| Error::Url { name: holder.clone(), like: "https://gateway.example.com" })?;
    if (port.is_some_and(|(scheme, _)| scheme == "http") || target.host.is_loopback())
        && variable(draft, name).is_some()
        && !is_passed(draft.config, name)
    {
        draft.warnings.push(format!(
            "{holder} is plain HTTP or on this machine, so it may get only a stand-in for {name}; to put the real one in the box: --env {name}"
        ));
    }
    // Programs dial `localhost` by its address, and no name may lead to this machine.
    let host = if target.host.is_loopback() { Host::Address([127, 0, 0, 1].into()) } else { target.host };
    Ok(Some(Target { host, port: target.port }.into()))
}

/// Also in any other variable that holds the value.
fn stand_in(credential: &Credential, env: &mut Env) {
    if let Some(secret) = credential.value.as_ref().filter(|secret| secret.is_distinct()) {
        for value in env.values_mut().filter(|value| value.to_string_lossy().contains(secret.reveal())) {
            *value = value.to_string_lossy().replace(secret.reveal(), &credential.stand_in).into();
        }
    }
    env.insert(credential.name.clone().into(), credential.stand_in.clone().into());
}

/// An agent's first settings may hold the key, or its end as a note that the user approved it.
fn stand_in_seed(credential: &Credential, content: &mut Vec<u8>) {
    let Some(secret) = credential.value.as_ref().filter(|secret| secret.is_distinct()) else { return };
    let Ok(text) = str::from_utf8(content) else { return };
    let end = |key: &str| format!("\"{}\"", &key[key.len().saturating_sub(REMEMBERED_END)..]);
    let (real, stand_in) = (secret.reveal(), &credential.stand_in);
    *content = text.replace(&end(real), &end(stand_in)).replace(real, stand_in).into();
}

fn upstream(draft: &Draft<'_>, network: &Network) -> Result<Upstream, Error> {
    let named = |names: &[&str]| {
        let mut spellings = names.iter().flat_map(|name| [name.to_lowercase(), name.to_string()]);
        spellings.find_map(|name| Some((draft.machine.variable(&name)?.to_string_lossy().into_owned(), name)))
    };
    let written =
        draft.config.value(|layer| layer.network.upstream.clone()).map(|(upstream, _)| upstream).unwrap_or_default();
    let choose = |written: Option<String>, names| -> Result<Option<String>, Error> {
        let Some((url, name)) = written.map(|url| (url, "`upstream` in [network]".into())).or(named(names)) else {
            return Ok(None);
        };
        let uri = url
            .parse::<hyper::Uri>()
            .ok()
            // A `#` or `/` in the password would make the user's name the host.
            .filter(|uri| url.contains('@') == uri.authority().is_some_and(|part| part.as_str().contains('@')))
            .filter(|uri| uri.host().is_some() && uri.scheme_str().is_none_or(|scheme| scheme == "http"));
        // Dialling past it instead might break the company's rules.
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

fn check_ports(draft: &mut Draft<'_>, network: &Network) -> Result<(), Error> {
    let loopback = network.loopback();
    if let Some(both) = loopback.iter().find(|address| network.publish.contains(&address.port())) {
        return Err(Error::BothWays(both.port()));
    }
    let by_name = draft
        .config
        .list(|layer| &layer.network.allow)
        .filter(|rule| rule.exact().is_some_and(|host| host.to_string() == "localhost"));
    draft.warnings.extend(by_name.filter(|_| loopback.is_empty()).map(|rule| {
        let port = rule.port.map_or("PORT".into(), |port| port.to_string());
        format!("--allow {rule} opens nothing, since no name may lead to this machine; to reach it: --host-port {port}")
    }));
    Ok(())
}

/// A mistyped host would leave the real one open, and a blocked port would be shut without a word.
fn warn_of_idle_rules(draft: &mut Draft<'_>, network: &Network) {
    let reaches = |rule: &HostPattern, other: &HostPattern| {
        rule.covers(other) || other.exact().is_some_and(|host| rule.closes(host, rule.port))
    };
    for rule in network.rules.iter().map(|rule| &rule.host) {
        if !network
            .allow
            .iter()
            .any(|allowed| reaches(rule, allowed) || reaches(allowed, rule) || allowed.is_any_host())
        {
            draft.warnings.push(format!("the request rule for {rule} governs no allowed host; check its name"));
        }
    }
    for port in draft.config.list(|layer| &layer.network.host_ports) {
        if let Err(refusal) = network.check(&Target { host: Host::Address([127, 0, 0, 1].into()), port: port.get() }) {
            draft.warnings.push(format!("--host-port {port} opens nothing{refusal}"));
        }
    }
}

/// The bundles for the box, and the files by which the proxy is to judge the real servers.
pub fn authorities(draft: &Draft<'_>, env: &Env) -> (Vec<Bundle>, Vec<PathBuf>) {
    let (config, machine) = (draft.config, draft.machine);
    let system = config.list(|layer| &layer.authorities.system).find(|path| path.exists()).cloned();
    let inside =
        |name: &str| env.get(OsStr::new(name)).filter(|path| !path.is_empty()).map(|path| machine.folder.join(path));
    let general: Vec<PathBuf> = system.iter().cloned().chain(inside("SSL_CERT_FILE")).collect();
    let replacing = config.list(|layer| &layer.authorities.replacing);
    let replacing = replacing.map(|name| (name, inside(name).map_or(general.clone(), |own| vec![own])));
    let adding = config.list(|layer| &layer.authorities.adding).map(|name| (name, inside(name).into_iter().collect()));
    let mut by_files: BTreeMap<Vec<PathBuf>, Vec<String>> = BTreeMap::new();
    replacing.chain(adding).for_each(|(name, files)| by_files.entry(files).or_default().push(name.clone()));

    let names = by_files.values().flatten().map(String::as_str).chain(["SSL_CERT_DIR"]);
    let users = names.filter_map(|name| variable(draft, name)).map(|path| machine.folder.join(path));
    let is_sound =
        |found: &disk::Resolved| draft.planted_link(found).is_none() && !draft.is_box_made(&found.real.join("file"));
    let trusted = system
        .into_iter()
        .chain(users)
        .map(|path| disk::resolve(&path))
        .filter(is_sound)
        .map(|found| found.real)
        .collect();

    // Only what the box may read anyway is copied in.
    let read = |path: &PathBuf| {
        Some(disk::resolve(path).real)
            .filter(|real| draft.files.readable(real))
            .and_then(|real| disk::read(&real, LARGEST_BUNDLE).ok())
    };
    let pem = |files: Vec<PathBuf>| {
        files.iter().filter_map(read).map(|pem| [pem.as_slice(), b"\n"].concat()).collect::<Vec<_>>().concat()
    };
    (by_files.into_iter().map(|(files, variables)| Bundle { variables, pem: pem(files) }).collect(), trusted)
}
