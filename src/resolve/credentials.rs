//! The secrets that the proxy puts into requests, and the stand-ins that the box gets for them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use policy::{Credential, Host, HostPattern, Network, Origin, Secret, Target, tokens};

use super::Error;
use super::builder::PolicyBuilder;
use super::host_command::HostCommand;
use crate::config::Config;
use crate::config::schema::SecretSource;

type Env = BTreeMap<OsString, OsString>;

/// How many of a key's last characters an agent remembers it by.
const REMEMBERED_END: usize = 20;

/// A secret whose command is still to be run.
pub struct Unfetched {
    pub name: String,
    pub command: HostCommand,
    /// A built-in profile's: the run can do without.
    pub is_optional: bool,
}

/// Puts a stand-in for each secret into `env`.
pub fn add(builder: &mut PolicyBuilder<'_>, network: &mut Network, env: &mut Env) -> Result<Vec<Unfetched>, Error> {
    let config = builder.config;
    let mut unfetched = Vec::new();
    let mut merged: BTreeMap<&String, (SecretSource, Origin, Option<&PathBuf>)> = BTreeMap::new();
    for &(origin, ref layer) in &config.layers {
        for (name, source) in &layer.secrets {
            let moved = moved_to(builder, name, source)?;
            network.allow.extend(moved.clone());
            // A profile passes its own. Without it, the client would go to the usual host.
            let urls = source.base_url.iter().filter(|_| origin.is_user());
            env.extend(urls.filter_map(|name| Some((name.into(), variable(builder, name)?.to_owned()))));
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
        let value = match (source.from.iter().find_map(|name| variable(builder, name)), config.fetched.get(name)) {
            (Some(text), _) => Some(
                Secret::new(text.as_encoded_bytes())
                    .ok_or_else(|| unfit("it is not one line of ASCII text; correct it"))?,
            ),
            (None, Some(Some(fetched))) => Some(fetched.clone()),
            (None, None) if !source.command.is_empty() => {
                let command = HostCommand::new(builder, &source.command, base.map(PathBuf::as_path));
                match command {
                    Err(Error::NoProgram(_)) if !origin.is_user() => {
                        builder.warnings.push(format!("{origin} found no {name}, so the box has none; set it"));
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
        let seeds = builder.private.iter_mut().flat_map(|private| &mut private.seeds);
        seeds.for_each(|(_, content)| stand_in_seed(credential, content));
    }
    Ok(unfetched)
}

/// Whether the user wants the variable itself in the box.
fn is_passed(config: &Config, name: &str) -> bool {
    config.sourced(|layer| &layer.env.pass).any(|(passed, origin)| origin.is_user() && passed.to_string() == name)
}

/// As the user sets it for the box, or else has it outside.
pub(super) fn variable<'a>(builder: &PolicyBuilder<'a>, name: &str) -> Option<&'a OsStr> {
    let set = builder.config.value(|layer| layer.env.set.get(name)).map(|(value, _)| value.as_os_str());
    set.or(builder.host_env.variable(name)).filter(|value| !value.is_empty())
}

fn moved_to(builder: &mut PolicyBuilder<'_>, name: &str, source: &SecretSource) -> Result<Option<HostPattern>, Error> {
    let Some((holder, url)) = source.base_url.iter().find_map(|name| Some((name, variable(builder, name)?))) else {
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
        && variable(builder, name).is_some()
        && !is_passed(builder.config, name)
    {
        builder.warnings.push(format!(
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
