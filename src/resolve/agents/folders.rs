//! An agent's folders: the box's own in place of the host's, and what carries over from those.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::config::Agent;
use crate::config::agent::{self, Folder, Seed};
use crate::disk::{self, FileType, Resolved};
use crate::policy::{Login, Origin, Private, Tier};
use crate::resolve::Machine;
use crate::resolve::draft::Draft;

/// An agent's own configuration grows with its history.
const LARGEST_SEED: u64 = 256 << 20;
const ORIGIN: Origin = Origin::BuiltIn("agent profile");

pub fn add(draft: &mut Draft<'_>, agent: &Agent) {
    let is_set = |name: &String| {
        let by_flag =
            draft.config.layers.iter().any(|(_, layer)| layer.env.set.get(name).is_some_and(|value| !value.is_empty()));
        let is_fetched =
            draft.config.value(|layer| layer.secrets.get(name).filter(|secret| !secret.command.is_empty()));
        by_flag || is_fetched.is_some() || draft.machine.variable(name).is_some()
    };
    let with_key = agent.login.as_ref().is_some_and(|login| login.unless.iter().any(is_set));
    for (number, folder) in agent.folders.iter().enumerate() {
        add_folder(draft, agent, folder, number, with_key);
    }
}

fn add_folder(draft: &mut Draft<'_>, agent: &Agent, folder: &Folder, number: usize, with_key: bool) {
    let machine = draft.machine;
    let usual = machine.absolute(folder.path.as_str().as_ref());
    let named = moved(machine, folder, &usual).unwrap_or_else(|| usual.clone());
    let host = disk::resolve(&named).real;
    if draft.files.rule_on(&host).is_some_and(|rule| rule.tier != Tier::Denied) {
        // The user chose to share the host's own folder.
        return lead(draft, &usual, &host);
    }
    let is_open = !is_shut(draft, &host);
    let stored = draft.project.agent(&agent.command, with_key, number);
    let copied = folder.copied.iter().filter(|_| is_open).map(agent::Name::as_str);
    let mut seeds: Vec<_> = copied.filter_map(|name| Some((name.into(), copy_of(draft, &named.join(name))?))).collect();
    if number == 0 {
        if let Some(login) = agent.login.as_ref().filter(|_| is_open && !with_key) {
            add_login(draft, &agent.command, login, &named, &stored);
        }
        let seed = agent.seed.as_ref().filter(|seed| disk::kind(&stored.join(seed.file.as_str())).is_none());
        seeds.extend(seed.and_then(|seed| Some((seed.file.as_str().into(), seed_content(draft, seed)?))));
    }

    // An agent that no variable can tell looks in the usual place.
    let replaces = take_place(draft, disk::resolve(if folder.variable.is_some() { &named } else { &usual }));
    if replaces.is_none() && folder.variable.is_none() {
        let (command, path) = (&agent.command, folder.path.as_str());
        draft.warnings.push(format!("the box can't have its own {path} for {command}; make that a plain folder"));
    }
    for name in folder.shared.iter().filter(|_| is_open).map(agent::Name::as_str) {
        let shown = share(draft, &named.join(name));
        if let Some((shown, place)) = shown.zip(replaces.as_ref().filter(|place| **place != host)) {
            draft.files.links.insert(place.join(name), shown);
        }
    }
    let variable = folder.variable.as_ref().map(|variable| variable.as_str().to_owned());
    draft.private.push(Private { stored, replaces, variable, seeds });
}

/// Where the host's environment puts the folder.
fn moved(machine: &Machine, folder: &Folder, usual: &Path) -> Option<PathBuf> {
    let value =
        |name: &Option<agent::Variable>| Some(machine.absolute(machine.variable(name.as_ref()?.as_str())?.as_ref()));
    value(&folder.variable).or_else(|| Some(value(&folder.parent_variable)?.join(usual.file_name()?)))
}

/// Whether a rule denies `host`. One on the home or above it does not count, since that is denied anyway.
fn is_shut(draft: &Draft<'_>, host: &Path) -> bool {
    draft.files.rule_for(host).is_some_and(|(path, rule)| {
        rule.tier == Tier::Denied && rule.origin != Origin::Private && !draft.machine.real_home.starts_with(path)
    })
}

/// Leads the agent from the usual place to a folder that the host's environment moved.
fn lead(draft: &mut Draft<'_>, usual: &Path, host: &Path) {
    let usual = disk::resolve(usual);
    if !host.starts_with(&usual.real) && draft.files.unlisted(&usual.real) && draft.planted_link(&usual).is_none() {
        draft.files.links.extend(usual.links);
        draft.files.links.insert(usual.real, host.to_owned());
    }
}

/// Hides the host's folder at `place`, if one of the box's own can stand there.
fn take_place(draft: &mut Draft<'_>, place: Resolved) -> Option<PathBuf> {
    let has_room =
        place.kind == Some(FileType::Directory) || (place.kind.is_none() && !draft.files.readable(&place.real));
    if !has_room || draft.planted_link(&place).is_some() || draft.machine.real_home.starts_with(&place.real) {
        return None;
    }
    // Beneath a denial, this rule would make the folder's content count as merely unlisted.
    if !is_shut(draft, &place.real) {
        draft.files.add(place.real.clone(), Tier::Denied, Origin::Private);
    }
    draft.files.links.extend(place.links);
    Some(place.real)
}

/// Returns where `path` leads, if the box can read that.
fn share(draft: &mut Draft<'_>, path: &Path) -> Option<PathBuf> {
    draft.show(path, ORIGIN);
    let shown = Some(disk::resolve(path).real).filter(|real| draft.files.readable(real))?;
    // Skills are often links into a checkout.
    disk::links_in(&shown).for_each(|link| draft.show(&link, ORIGIN));
    Some(shown)
}

fn add_login(draft: &mut Draft<'_>, command: &str, login: &agent::Login, host: &Path, stored: &Path) {
    let file = disk::resolve(&host.join(login.file.as_str()));
    if let Some(fix) = login.without_keychain.as_ref().filter(|_| cfg!(target_os = "macos") && file.kind.is_none()) {
        draft.warnings.push(format!("{command}'s login is in the keychain, which the box can't open; {fix}"));
    }
    // A rule on the file replaces the profile's.
    let has_own_rule = draft.files.rule_on(&file.real).is_some_and(|rule| rule.origin.is_user());
    if let Some(link) = draft.planted_link(&file) {
        let link = draft.machine.typed(link);
        draft.warnings.push(format!(
            "left {command}'s login out, since a box could have made the link {link}; replace the link by the file"
        ));
    } else if !has_own_rule {
        draft.logins.push(Login { agent: command.to_owned(), host: file.real, copy: stored.join(login.file.as_str()) });
    }
}

fn copy_of(draft: &Draft<'_>, path: &Path) -> Option<Vec<u8>> {
    let file = disk::resolve(path);
    let may_read = !is_shut(draft, &file.real) && draft.planted_link(&file).is_none();
    may_read.then(|| disk::read(&file.real, disk::SMALL_FILE).ok())?
}

fn seed_content(draft: &Draft<'_>, seed: &Seed) -> Option<Vec<u8>> {
    let holder =
        draft.config.value(|layer| layer.agent.as_ref()?.seed.as_ref().filter(|other| std::ptr::eq(*other, seed)));
    let is_users = holder.is_none_or(|(_, origin)| origin.is_user());
    let read = |path: PathBuf| {
        let file = disk::resolve(&path);
        let is_denied = |above: &Path| {
            let rule = draft
                .files
                .rule_on(above)
                .filter(|rule| rule.tier == Tier::Denied && !draft.machine.real_home.starts_with(above));
            // Only a built-in list of keys is known to leave a secret's tokens out.
            rule.is_some_and(|rule| rule.origin.is_user() || rule.is_secret() && is_users)
        };
        let may_read = draft.planted_link(&file).is_none() && !file.real.ancestors().any(is_denied);
        disk::read(&file.real, LARGEST_SEED).ok().filter(|_| may_read)
    };
    let bytes = seed.from.iter().filter_map(|path| draft.machine.expand(path)).find_map(read)?;
    let mut content: Map<String, Value> = serde_json::from_slice(&bytes).ok()?;
    content.retain(|key, _| seed.keys.contains(key));
    serde_json::to_vec(&content).ok()
}
