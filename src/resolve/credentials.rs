//! Collects the tokens that the proxy inserts into requests, and gives the box a stand-in for each.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use policy::{Credential, Host, HostPattern, Network, Origin, Secret, Target};
use text::tokens;

use super::Error;
use super::agents::settings;
use super::builder::PolicyBuilder;
use super::host_command::HostCommand;
use crate::config::Config;
use crate::config::schema::SecretSource;
use crate::launch::secrets::{Renewable, Source};

type Env = BTreeMap<OsString, OsString>;

/// How many of an API key's last characters an agent stores to recognise the key.
const KEY_SUFFIX_LENGTH: usize = 20;

/// A secret whose command has not been run yet.
pub struct Unfetched {
    pub name: String,
    pub command: HostCommand,
    /// The secret comes from a built-in profile, so the run goes on if the command fails.
    pub is_optional: bool,
}

/// Adds each secret to `network`, and its stand-in to `env`. Returns the secrets whose commands still have to run.
pub fn add(builder: &mut PolicyBuilder<'_>, network: &mut Network, env: &mut Env) -> Result<Vec<Unfetched>, Error> {
    let config = builder.config;
    let mut unfetched = Vec::new();
    let mut merged: BTreeMap<&String, (SecretSource, Origin, Option<&PathBuf>)> = BTreeMap::new();
    for &(origin, ref layer) in &config.layers {
        for (name, source) in &layer.secrets {
            let moved = base_url_host(builder, name, source)?;
            network.allow.extend(moved.clone());
            // Pass the URL's variable in, or the client would contact the usual host. A built-in profile does that
            // itself.
            let urls = source.base_url.iter().filter(|_| origin.is_user());
            env.extend(urls.filter_map(|name| Some((name.into(), variable(builder, name)?.to_owned()))));
            network.models.extend(moved.clone().filter(|_| layer.agent.is_some()));
            let (all, highest, base) = merged.entry(name).or_insert((SecretSource::default(), origin, None));
            all.hosts.extend(moved.map_or(source.hosts.clone(), |host| vec![host]));
            all.except.extend(source.except.iter().cloned());
            if !source.command.is_empty() || !source.from.is_empty() {
                (all.from, all.command, *base) = (source.from.clone(), source.command.clone(), layer.base.as_ref());
            }
            *highest = origin;
        }
    }
    for (name, (mut source, origin, base)) in merged {
        let invalid = |problem: &str| Error::Credential { name: tokens::mask(name), origin, problem: problem.into() };
        if is_passed(config, name) && !origin.is_user() {
            network.allow.extend(source.hosts);
            continue;
        }
        if source.hosts.is_empty() || source.hosts.iter().any(HostPattern::is_open_to_all) {
            return Err(invalid("it needs hosts of its own, and `*` or `*.com` would give it to anyone; list them"));
        }
        source.from.extend((source.from.is_empty() && source.command.is_empty()).then(|| name.clone()));
        let value = match (source.from.iter().find_map(|name| variable(builder, name)), config.fetched.get(name)) {
            (Some(text), _) => Some(
                Secret::new(text.as_encoded_bytes())
                    .ok_or_else(|| invalid("it is not one line of ASCII text; correct it"))?,
            ),
            (None, Some(Some(fetched))) => {
                let command = HostCommand::new(builder, &source.command, base.map(PathBuf::as_path)).ok();
                let source = command.filter(|command| command.is_safe_during_run).map(Source::Command);
                builder.renewables.extend(source.map(|source| Renewable { name: name.clone(), expires: None, source }));
                Some(fetched.clone())
            }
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
                return Err(invalid("that variable is empty or not set; export it, or give it a `command`"));
            }
            _ => continue,
        };
        network.allow.extend(source.hosts.iter().cloned());
        let stand_in = crate::stand_in::make(name, value.as_ref());
        network.credentials.push(Credential {
            name: name.clone(),
            hosts: source.hosts,
            except: source.except,
            origin,
            value,
            stand_in,
        });
    }
    settings::remove_tokens(builder, network);
    for credential in &network.credentials {
        replace_in_env(credential, env);
        let seeds = builder.private.iter_mut().flat_map(|private| &mut private.seeds);
        seeds.for_each(|(_, content)| replace_in_seed(credential, content));
    }
    Ok(unfetched)
}

/// Whether the user passes this very variable in, and so wants its real value in the box.
pub(super) fn is_passed(config: &Config, name: &str) -> bool {
    config.sourced(|layer| &layer.env.pass).any(|(passed, origin)| origin.is_user() && passed.to_string() == name)
}

/// Returns the value that the configuration sets for the box, or else that of the agent's settings, or else the host's.
pub(super) fn variable<'a>(builder: &'a PolicyBuilder<'_>, name: &str) -> Option<&'a OsStr> {
    let set = builder.config.value(|layer| layer.env.set.get(name)).map(|(value, _)| value.as_os_str());
    set.or(builder.from_settings.get(name).map(OsStr::new))
        .or(builder.host_env.variable(name))
        .filter(|value| !value.is_empty())
}

/// Returns the host that the secret goes to, if one of its `base_url` variables is set.
fn base_url_host(
    builder: &mut PolicyBuilder<'_>,
    name: &str,
    source: &SecretSource,
) -> Result<Option<HostPattern>, Error> {
    let Some((holder, url)) = source.base_url.iter().find_map(|name| Some((name, variable(builder, name)?))) else {
        return Ok(None);
    };
    let url = url.to_str().and_then(|url| url.trim().parse::<hyper::Uri>().ok());
    let port = url
        .as_ref()
        .and_then(|url| [("https", 443), ("http", 80)].into_iter().find(|known| Some(known.0) == url.scheme_str()));
    let target = url.as_ref().zip(port).and_then(|(url, (_, port))| target_of(url, port));
    let target = target.ok_or_else(|| Error::Url { name: holder.clone(), like: "https://gateway.example.com" })?;
    if (port.is_some_and(|(scheme, _)| scheme == "http") || target.host.is_loopback())
        && variable(builder, name).is_some()
        && !is_passed(builder.config, name)
    {
        builder.warnings.push(format!(
            "{holder} is plain HTTP or on this machine, so it may get only a stand-in for {name}; to put the real one in the box: --env {name}"
        ));
    }
    Ok(Some(as_dialled(target).into()))
}

pub(super) fn target_of(url: &hyper::Uri, default_port: u16) -> Option<Target> {
    Target::parse(url.authority()?.as_str().rsplit('@').next()?, Some(default_port)).ok()
}

/// Programs connect to `localhost` by its address, and the proxy lets no name lead to the loopback.
pub(super) fn as_dialled(target: Target) -> Target {
    if target.host.is_loopback() { Target { host: Host::Address([127, 0, 0, 1].into()), ..target } } else { target }
}

/// Puts the stand-in into the secret's variable, and into any other variable that contains the real value.
fn replace_in_env(credential: &Credential, env: &mut Env) {
    if let Some(secret) = credential.value.as_ref().filter(|secret| secret.is_distinct()) {
        for value in env.values_mut().filter(|value| value.to_string_lossy().contains(secret.reveal())) {
            *value = value.to_string_lossy().replace(secret.reveal(), &credential.stand_in).into();
        }
    }
    env.insert(credential.name.clone().into(), credential.stand_in.clone().into());
}

/// Replaces the key in an agent's seed file. The file may hold the whole key, or its end as a record that the user
/// approved it.
fn replace_in_seed(credential: &Credential, content: &mut Vec<u8>) {
    let Some(secret) = credential.value.as_ref().filter(|secret| secret.is_distinct()) else { return };
    let Ok(text) = str::from_utf8(content) else { return };
    let end = |key: &str| format!("\"{}\"", &key[key.len().saturating_sub(KEY_SUFFIX_LENGTH)..]);
    let (real, stand_in) = (secret.reveal(), &credential.stand_in);
    *content = text.replace(&end(real), &end(stand_in)).replace(real, stand_in).into();
}
