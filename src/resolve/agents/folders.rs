//! An agent's folders: the box's own in place of the host's, and what carries over from those.

use std::path::{Path, PathBuf};

use policy::{Login, Origin, Private, Tier};
use serde_json::{Map, Value};
use sys::disk::{self, FileType, Resolved};

use crate::config::Agent;
use crate::config::agent::{self, Folder, Seed};
use crate::resolve::HostEnv;
use crate::resolve::builder::PolicyBuilder;

/// An agent's own configuration grows with its history.
const LARGEST_SEED: u64 = 256 << 20;
const ORIGIN: Origin = Origin::BuiltIn("agent profile");

pub fn add(builder: &mut PolicyBuilder<'_>, agent: &Agent) {
    let is_set = |name: &String| {
        let by_flag = builder
            .config
            .layers
            .iter()
            .any(|(_, layer)| layer.env.set.get(name).is_some_and(|value| !value.is_empty()));
        let is_fetched =
            builder.config.value(|layer| layer.secrets.get(name).filter(|secret| !secret.command.is_empty()));
        by_flag || is_fetched.is_some() || builder.host_env.variable(name).is_some()
    };
    let with_key = agent.login.as_ref().is_some_and(|login| login.unless.iter().any(is_set));
    for (number, folder) in agent.folders.iter().enumerate() {
        add_folder(builder, agent, folder, number, with_key);
    }
}

fn add_folder(builder: &mut PolicyBuilder<'_>, agent: &Agent, folder: &Folder, number: usize, with_key: bool) {
    let host_env = builder.host_env;
    let usual = host_env.absolute(folder.path.as_str().as_ref());
    let named = moved(host_env, folder, &usual).unwrap_or_else(|| usual.clone());
    let host = disk::resolve(&named).real;
    if builder.files.rule_on(&host).is_some_and(|rule| rule.tier != Tier::Denied) {
        // The user chose to share the host's own folder.
        return lead(builder, &usual, &host);
    }
    let is_open = !is_shut(builder, &host);
    let stored = builder.project.agent(&agent.command, with_key, number);
    let copied = folder.copied.iter().filter(|_| is_open).map(agent::Name::as_str);
    let mut seeds: Vec<_> =
        copied.filter_map(|name| Some((name.into(), copy_of(builder, &named.join(name))?))).collect();
    if number == 0 {
        if let Some(login) = agent.login.as_ref().filter(|_| is_open && !with_key) {
            add_login(builder, &agent.command, login, &named, &stored);
        }
        let seed = agent.seed.as_ref().filter(|seed| disk::kind(&stored.join(seed.file.as_str())).is_none());
        seeds.extend(seed.and_then(|seed| Some((seed.file.as_str().into(), seed_content(builder, seed)?))));
    }

    // An agent that no variable can tell looks in the usual place.
    let replaces = take_place(builder, disk::resolve(if folder.variable.is_some() { &named } else { &usual }));
    if replaces.is_none() && folder.variable.is_none() {
        let (command, path) = (&agent.command, folder.path.as_str());
        builder.warnings.push(format!("the box can't have its own {path} for {command}; make that a plain folder"));
    }
    for name in folder.shared.iter().filter(|_| is_open).map(agent::Name::as_str) {
        let shown = share(builder, &named.join(name));
        if let Some((shown, place)) = shown.zip(replaces.as_ref().filter(|place| **place != host)) {
            builder.files.links.insert(place.join(name), shown);
        }
    }
    let variable = folder.variable.as_ref().map(|variable| variable.as_str().to_owned());
    builder.private.push(Private { stored, replaces, variable, seeds });
}

/// Where the host's environment puts the folder.
fn moved(host_env: &HostEnv, folder: &Folder, usual: &Path) -> Option<PathBuf> {
    let value =
        |name: &Option<agent::Variable>| Some(host_env.absolute(host_env.variable(name.as_ref()?.as_str())?.as_ref()));
    value(&folder.variable).or_else(|| Some(value(&folder.parent_variable)?.join(usual.file_name()?)))
}

/// Whether a rule denies `host`. One on the home or above it does not count, since that is denied anyway.
fn is_shut(builder: &PolicyBuilder<'_>, host: &Path) -> bool {
    builder.files.rule_for(host).is_some_and(|(path, rule)| {
        rule.tier == Tier::Denied && rule.origin != Origin::Private && !builder.host_env.real_home.starts_with(path)
    })
}

/// Leads the agent from the usual place to a folder that the host's environment moved.
fn lead(builder: &mut PolicyBuilder<'_>, usual: &Path, host: &Path) {
    let usual = disk::resolve(usual);
    if !host.starts_with(&usual.real) && builder.files.unlisted(&usual.real) && builder.planted_link(&usual).is_none() {
        builder.files.links.extend(usual.links);
        builder.files.links.insert(usual.real, host.to_owned());
    }
}

/// Hides the host's folder at `place`, if one of the box's own can stand there.
fn take_place(builder: &mut PolicyBuilder<'_>, place: Resolved) -> Option<PathBuf> {
    let has_room =
        place.kind == Some(FileType::Directory) || (place.kind.is_none() && !builder.files.readable(&place.real));
    if !has_room || builder.planted_link(&place).is_some() || builder.host_env.real_home.starts_with(&place.real) {
        return None;
    }
    // Beneath a denial, this rule would make the folder's content count as merely unlisted.
    if !is_shut(builder, &place.real) {
        builder.files.add(place.real.clone(), Tier::Denied, Origin::Private);
    }
    builder.files.links.extend(place.links);
    Some(place.real)
}

/// Returns where `path` leads, if the box can read that.
fn share(builder: &mut PolicyBuilder<'_>, path: &Path) -> Option<PathBuf> {
    builder.show(path, ORIGIN);
    let shown = Some(disk::resolve(path).real).filter(|real| builder.files.readable(real))?;
    // Skills are often links into a checkout.
    disk::links_in(&shown).for_each(|link| builder.show(&link, ORIGIN));
    Some(shown)
}

fn add_login(builder: &mut PolicyBuilder<'_>, command: &str, login: &agent::Login, host: &Path, stored: &Path) {
    let file = disk::resolve(&host.join(login.file.as_str()));
    if let Some(fix) = login.without_keychain.as_ref().filter(|_| cfg!(target_os = "macos") && file.kind.is_none()) {
        builder.warnings.push(format!("{command}'s login is in the keychain, which the box can't open; {fix}"));
    }
    // A rule on the file replaces the profile's.
    let has_own_rule = builder.files.rule_on(&file.real).is_some_and(|rule| rule.origin.is_user());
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

fn copy_of(builder: &PolicyBuilder<'_>, path: &Path) -> Option<Vec<u8>> {
    let file = disk::resolve(path);
    let may_read = !is_shut(builder, &file.real) && builder.planted_link(&file).is_none();
    may_read.then(|| disk::read(&file.real, disk::SMALL_FILE).ok())?
}

fn seed_content(builder: &PolicyBuilder<'_>, seed: &Seed) -> Option<Vec<u8>> {
    let holder =
        builder.config.value(|layer| layer.agent.as_ref()?.seed.as_ref().filter(|other| std::ptr::eq(*other, seed)));
    let is_users = holder.is_none_or(|(_, origin)| origin.is_user());
    let read = |path: PathBuf| {
        let file = disk::resolve(&path);
        let is_denied = |above: &Path| {
            let rule = builder
                .files
                .rule_on(above)
                .filter(|rule| rule.tier == Tier::Denied && !builder.host_env.real_home.starts_with(above));
            // Only a built-in list of keys is known to leave a secret's tokens out.
            rule.is_some_and(|rule| rule.origin.is_user() || rule.is_secret() && is_users)
        };
        let may_read = builder.planted_link(&file).is_none() && !file.real.ancestors().any(is_denied);
        disk::read(&file.real, LARGEST_SEED).ok().filter(|_| may_read)
    };
    let bytes = seed.from.iter().filter_map(|path| builder.host_env.expand(path)).find_map(read)?;
    let mut content: Map<String, Value> = serde_json::from_slice(&bytes).ok()?;
    content.retain(|key, _| seed.keys.contains(key));
    serde_json::to_vec(&content).ok()
}
