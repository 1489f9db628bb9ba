//! Gives the box private folders in place of an agent's state folders, and shares or copies selected files from the
//! host's.

use std::path::{Path, PathBuf};

use policy::{Login, Origin, Private, Tier};
use serde_json::{Map, Value};
use sys::disk::{self, FileType, Resolved};

use crate::config::Agent;
use crate::config::agent::{self, Folder, Seed};
use crate::resolve::HostEnv;
use crate::resolve::builder::PolicyBuilder;

/// This is large because an agent's configuration file grows with its history.
const MAX_SEED_SIZE: u64 = 256 << 20;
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

/// `number` is the folder's index in the profile. `with_key` says that an API key is set, so the login is left out.
fn add_folder(builder: &mut PolicyBuilder<'_>, agent: &Agent, folder: &Folder, number: usize, with_key: bool) {
    let host_env = builder.host_env;
    let usual = host_env.absolute(folder.path.as_str().as_ref());
    let named = moved_location(host_env, folder, &usual).unwrap_or_else(|| usual.clone());
    let host = disk::resolve(&named).real;
    if builder.files.rule_on(&host).is_some_and(|rule| rule.tier != Tier::Denied) {
        // The user chose to share the host's own folder.
        return link_to_moved_folder(builder, &usual, &host);
    }
    let is_open = !is_denied(builder, &host);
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

    // If no variable can point the agent at another folder, the private one has to be in the usual place.
    let replaces = hide_host_folder(builder, disk::resolve(if folder.variable.is_some() { &named } else { &usual }));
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

/// Returns the folder's location if one of the host's variables overrides it.
fn moved_location(host_env: &HostEnv, folder: &Folder, usual: &Path) -> Option<PathBuf> {
    let value =
        |name: &Option<agent::Variable>| Some(host_env.absolute(host_env.variable(name.as_ref()?.as_str())?.as_ref()));
    value(&folder.variable).or_else(|| Some(value(&folder.parent_variable)?.join(usual.file_name()?)))
}

/// Whether a rule denies `host`. A rule on the home or above it does not count, since the home is denied by default.
fn is_denied(builder: &PolicyBuilder<'_>, host: &Path) -> bool {
    builder.files.rule_for(host).is_some_and(|(path, rule)| {
        rule.tier == Tier::Denied && rule.origin != Origin::Private && !builder.host_env.real_home.starts_with(path)
    })
}

/// Adds a link in the box from the folder's usual place to where the host's variables have moved it.
fn link_to_moved_folder(builder: &mut PolicyBuilder<'_>, usual: &Path, host: &Path) {
    let usual = disk::resolve(usual);
    if !host.starts_with(&usual.real) && builder.files.unlisted(&usual.real) && builder.planted_link(&usual).is_none() {
        builder.files.links.extend(usual.links);
        builder.files.links.insert(usual.real, host.to_owned());
    }
}

/// Hides the host's folder at `place`, and returns its real path. Returns `None` if a private folder can't be put
/// there.
fn hide_host_folder(builder: &mut PolicyBuilder<'_>, place: Resolved) -> Option<PathBuf> {
    let has_room =
        place.kind == Some(FileType::Directory) || (place.kind.is_none() && !builder.files.readable(&place.real));
    if !has_room || builder.planted_link(&place).is_some() || builder.host_env.real_home.starts_with(&place.real) {
        return None;
    }
    // Don't add this rule beneath a denial. It would make the content count as merely unlisted, and so open to
    // automatic grants.
    if !is_denied(builder, &place.real) {
        builder.files.add(place.real.clone(), Tier::Denied, Origin::Private);
    }
    builder.files.links.extend(place.links);
    Some(place.real)
}

/// Grants `path` read-only. Returns its real path, if the box can read that.
fn share(builder: &mut PolicyBuilder<'_>, path: &Path) -> Option<PathBuf> {
    builder.grant_read(path, ORIGIN);
    let shown = Some(disk::resolve(path).real).filter(|real| builder.files.readable(real))?;
    // Also grant the targets of the links in it, since skills are often links into a checkout.
    disk::links_in(&shown).for_each(|link| builder.grant_read(&link, ORIGIN));
    Some(shown)
}

fn add_login(builder: &mut PolicyBuilder<'_>, command: &str, login: &agent::Login, host: &Path, stored: &Path) {
    let file = disk::resolve(&host.join(login.file.as_str()));
    if let Some(fix) = login.without_keychain.as_ref().filter(|_| cfg!(target_os = "macos") && file.kind.is_none()) {
        builder.warnings.push(format!("{command}'s login is in the keychain, which the box can't open; {fix}"));
    }
    // If the user has a rule on the login file, that rule replaces the profile's handling of it.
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

/// Reads a host file that is to be copied into the box, unless it is denied or a box could have redirected its path.
fn copy_of(builder: &PolicyBuilder<'_>, path: &Path) -> Option<Vec<u8>> {
    let file = disk::resolve(path);
    let may_read = !is_denied(builder, &file.real) && builder.planted_link(&file).is_none();
    may_read.then(|| disk::read(&file.real, disk::SMALL_FILE).ok())?
}

/// Returns the first content of the agent's seed file: the listed keys of the host's version.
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
            // A secret file may be read only for a built-in profile, whose list of keys is known to leave out the
            // tokens.
            rule.is_some_and(|rule| rule.origin.is_user() || rule.is_secret() && is_users)
        };
        let may_read = builder.planted_link(&file).is_none() && !file.real.ancestors().any(is_denied);
        disk::read(&file.real, MAX_SEED_SIZE).ok().filter(|_| may_read)
    };
    let bytes = seed.from.iter().filter_map(|path| builder.host_env.expand(path)).find_map(read)?;
    let mut content: Map<String, Value> = serde_json::from_slice(&bytes).ok()?;
    content.retain(|key, _| seed.keys.contains(key));
    serde_json::to_vec(&content).ok()
}
