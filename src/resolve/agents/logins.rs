//! Decides what a box gets of an agent's login: stand-ins if the profile describes the login's tokens, and else a copy.

use std::path::{Path, PathBuf};

use policy::{Credential, Login, Network, Origin};
use sha2::{Digest, Sha256};
use sys::disk;

use super::folders;
use crate::config::Agent;
use crate::config::login::{self, FileText, Token};
use crate::launch::secrets::{Renewable, Source};
use crate::login::{KeychainItem, LoginFile, LoginToken, StandInFile, Store, stand_in};
use crate::report;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::system_program;

pub fn holds(FileText { file, text }: &FileText, folder: &Path) -> bool {
    let content = disk::read(&disk::resolve(&folder.join(file.as_str())).real, disk::SMALL_FILE).unwrap_or_default();
    String::from_utf8_lossy(&content)
        .lines()
        .any(|line| line.contains(text) && !line.trim_start().starts_with(['#', '/']))
}

/// `host` is the agent's folder on the host, and `stored` the box's own.
pub fn add(builder: &mut PolicyBuilder<'_>, command: &str, login: &login::Login, host: &Path, stored: &Path) {
    let file = disk::resolve(&host.join(login.file.as_str()));
    let is_in_closed_keychain = builder.config.is_for_macos() && login.keychain_item.is_none();
    let is_in_keyring =
        file.kind.is_none() && login.keyring.as_ref().map_or(is_in_closed_keychain, |it| holds(it, host));
    if let Some(fix) = login.without_keychain.as_ref().filter(|_| is_in_keyring) {
        builder.warnings.push(format!("{command}'s login is in the system's keyring, which the box can't open; {fix}"));
    }
    // If the user has a rule on the login file, that rule replaces the profile's handling of it.
    let has_own_rule = builder.files.rule_on(&file.real).is_some_and(|rule| rule.origin.is_user());
    builder.agent.has_real_credential |= has_own_rule && builder.files.readable(&file.real);
    if let Some(link) = builder.planted_link(&file) {
        let link = builder.host_env.typed(link);
        builder.warnings.push(format!(
            "left {command}'s login out, since a box could have made the link {link}; replace the link by the file"
        ));
    } else if !has_own_rule {
        builder.logins.push(Login {
            agent: command.to_owned(),
            host: file.real,
            copy: stored.join(login.file.as_str()),
        });
    }
}

/// Takes the logins that can stay outside out of the policy, and gives their tokens to the proxy. Call it after the
/// ceilings have had their say.
pub fn keep_outside(builder: &mut PolicyBuilder<'_>, network: &mut Network) -> Vec<StandInFile> {
    let mut files = Vec::new();
    for login in std::mem::take(&mut builder.logins) {
        let agent = builder.config.agents().find(|agent| agent.command == login.agent);
        match agent.filter(|agent| agent.login.as_ref().is_some_and(|it| !it.tokens.is_empty())) {
            Some(agent) => {
                let store =
                    keychain_store(builder, agent, &login.host).unwrap_or(Store::File(login.host.as_path().into()));
                let content = stand_ins(builder, agent, &store, network).unwrap_or_else(|problem| {
                    let place = describe(builder, &store);
                    builder
                        .warnings
                        .push(format!("{}'s login in {place} {problem}; log in again outside the box", login.agent));
                    None
                });
                files.push(StandInFile { agent: login.agent, host: login.host, copy: login.copy, content });
            }
            None => {
                let notice = format!(
                    "{}'s login is inside the box, where any program can read it; an API key would stay outside",
                    login.agent
                );
                builder.warnings.extend(login.host.exists().then_some(notice));
                builder.agent.has_real_credential |= login.host.exists();
                builder.logins.push(login);
            }
        }
    }
    files
}

/// Returns the keychain's item, if the agent keeps its login there. It uses `file` only if the keychain has no such item.
fn keychain_store(builder: &PolicyBuilder<'_>, agent: &Agent, file: &Path) -> Option<Store> {
    let host_env = builder.host_env;
    let name = agent.login.as_ref()?.keychain_item.as_ref().filter(|_| builder.config.is_for_macos())?;
    // An agent whose folder has been moved adds a digest of the variable that moved it.
    let moved = agent.folders.first()?.variable.as_ref().and_then(|variable| host_env.variable(variable.as_str()));
    let suffix = moved.map(|folder| format!("-{}", hex::encode(&Sha256::digest(folder.as_encoded_bytes())[..4])));
    let store = Store::Keychain(KeychainItem {
        program: system_program("security")?.as_path().into(),
        home: host_env.home.as_path().into(),
        service: format!("{name}{}", suffix.unwrap_or_default()),
        account: host_env.variable("USER")?.to_str()?.into(),
    });
    (!file.exists() || store.read().is_ok()).then_some(store)
}

fn describe(builder: &PolicyBuilder<'_>, store: &Store) -> String {
    match store {
        Store::File(path) => builder.host_env.typed(&PathBuf::from(path.clone())),
        Store::Keychain(_) => store.to_string(),
    }
}

/// Returns the content of the box's file, or `None` if the user has not logged in. The error follows the file's name.
fn stand_ins(
    builder: &mut PolicyBuilder<'_>,
    agent: &Agent,
    store: &Store,
    network: &mut Network,
) -> Result<Option<Vec<u8>>, String> {
    let Some(real) = LoginFile::read(store).map_err(|cause| format!("can't be read ({cause})"))? else {
        return Ok(None);
    };
    let described = agent.login.iter().flat_map(|login| &login.tokens);
    let present: Vec<_> = described.clone().filter_map(|token| Some((token, real.secret(&token.at)?))).collect();
    let has_key = |token: &Token, key: &String| {
        let mut pointers = token.kept.iter().chain([&token.at]).chain(token.refresh.iter().flat_map(|it| &it.time));
        pointers.any(|at| at.as_str().split('/').nth(1) == Some(key))
    };
    let others: Vec<String> =
        real.keys().filter(|key| !present.iter().any(|(it, _)| has_key(it, key))).cloned().collect();
    if present.is_empty() && described.clone().any(|token| real.get(&token.at).is_some_and(|it| !it.is_null())) {
        return Err("has no token".into());
    } else if !present.is_empty() && present.iter().all(|(token, _)| real.is_dead(token)) {
        return Err("has expired".into());
    } else if !others.is_empty() {
        let mut notice = format!("left {} out of {}'s login", report::some_of(&others, 5), agent.command);
        if let Store::File(_) = store {
            notice += &format!("; to let the box read the whole file: --auth {}", describe(builder, store));
        }
        builder.agent.one_time_notices.push(notice);
    }

    let folder = agent.folders.first().map(|it| folders::location(builder.host_env, it)).unwrap_or_default();
    let origin = builder.config.value(|layer| layer.agent.as_ref().filter(|it| it.command == agent.command));
    let mut file = LoginFile::default();
    for (token, value) in &present {
        let name = format!("{}:{}", agent.command, token.at.as_str());
        let (origin, stand_in) = (origin.map_or(Origin::FLAG, |(_, origin)| origin), stand_in(&name, value));
        file.add_stand_in(&real, token, &stand_in);
        let login = LoginToken {
            agent: agent.command.clone(),
            store: store.clone(),
            folder: disk::resolve(&folder).real.as_path().into(),
            token: (*token).clone(),
        };
        builder.renewables.push(Renewable {
            name: name.clone(),
            expires: real.expiry(token),
            source: Source::Login(login.into()),
        });
        network.credentials.push(Credential {
            except: Vec::new(),
            name,
            hosts: token.hosts.clone(),
            origin,
            value: Some(value.clone()),
            stand_in,
        });
    }
    Ok((!present.is_empty()).then(|| file.bytes()))
}
