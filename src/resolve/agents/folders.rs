//! Gives the box private folders in place of an agent's state folders, and shares or copies selected files from the
//! host's.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Origin, Private, Tier};
use serde_json::{Map, Value, json};
use sys::disk::{self, FileType, Resolved};

use super::settings::{self, Entry};
use super::{logins, named_files};
use crate::config::Agent;
use crate::config::agent::{self, Folder, Seed};
use crate::config::login::Login;
use crate::conversations;
use crate::resolve::HostEnv;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::credentials;

type Seeds = Vec<(PathBuf, Vec<u8>)>;

/// This is large because an agent's configuration file grows with its history.
const MAX_SEED_SIZE: u64 = 256 << 20;
const ORIGIN: Origin = Origin::BuiltIn("agent profile");

/// `command` is the user's command line, if it starts this agent.
pub fn add(builder: &mut PolicyBuilder<'_>, agent: &Agent, command: &[OsString]) -> Vec<Entry> {
    let seed_of = |number: usize| agent.seed.as_ref().filter(|_| number == 0);
    let seeds: Vec<Seeds> =
        agent.folders.iter().enumerate().map(|(number, it)| seeds_of(builder, it, seed_of(number))).collect();
    let entries: Vec<Entry> =
        seeds.iter().flatten().flat_map(|(name, content)| settings::entries(name, content)).collect();
    settings::add_variables(builder, &entries, agent.settings.as_ref().and_then(|it| it.env.as_ref()));
    let is_set = |name: &String| {
        let is_fetched =
            builder.config.value(|layer| layer.secrets.get(name).filter(|secret| !secret.command.is_empty()));
        is_fetched.is_some() || credentials::variable(builder, name).is_some()
    };
    let with_key = agent.login.as_ref().is_some_and(|login| login.unless.iter().any(is_set));
    let run = AgentRun { agent, with_key, entries: &entries, command };
    for (number, (folder, seeds)) in agent.folders.iter().zip(seeds).enumerate() {
        add_folder(builder, &run, folder, number, seeds);
    }
    entries
}

/// The files that the box gets a copy of.
fn seeds_of(builder: &PolicyBuilder<'_>, folder: &Folder, seed: Option<&Seed>) -> Seeds {
    let named = location(builder.host_env, folder);
    let is_open = !is_denied(builder, &disk::resolve(&named).real);
    let matching = |name: &agent::Name| -> Vec<OsString> {
        let Some(end) = name.as_str().strip_prefix('*') else { return vec![name.as_str().into()] };
        let all = disk::list(&disk::resolve(&named).real).unwrap_or_default().into_iter().map(|(name, _)| name);
        all.filter(|name| name.as_encoded_bytes().ends_with(end.as_bytes())).collect()
    };
    let copied = folder.copied.iter().filter(|_| is_open).flat_map(matching);
    let copies = copied.filter_map(|name| copy_of(builder, &named.join(&name)).map(|content| (name.into(), content)));
    copies.chain(seed.and_then(|seed| Some((seed.file.as_str().into(), seed_content(builder, seed)?)))).collect()
}

struct AgentRun<'a> {
    agent: &'a Agent,
    /// Whether an API key is set, so that the login is left out.
    with_key: bool,
    /// The texts in the user's settings.
    entries: &'a [Entry],
    command: &'a [OsString],
}

/// `number` is the folder's index in the profile.
fn add_folder(builder: &mut PolicyBuilder<'_>, run: &AgentRun<'_>, folder: &Folder, number: usize, seeds: Seeds) {
    let AgentRun { agent, with_key, entries, command } = *run;
    let host_env = builder.host_env;
    let usual = host_env.absolute(folder.path.as_str().as_ref());
    let named = location(host_env, folder);
    let host = disk::resolve(&named).real;
    if builder.files.rule_on(&host).is_some_and(|rule| rule.tier != Tier::Denied) {
        // The user chose to share the host's own folder.
        builder.agent.has_real_credential |= number == 0;
        return link_to_moved_folder(builder, &usual, &host);
    }
    let is_open = !is_denied(builder, &host);
    let stored = builder.project.agent(&agent.command, with_key, number);
    let is_withdrawn = |name: &&str| !is_open || is_denied(builder, &host.join(name));
    let withdrawn: Vec<_> = folder.copied.iter().map(agent::Name::as_str).filter(is_withdrawn).collect();
    builder.agent.withdrawn.extend(withdrawn.into_iter().map(|name| (stored.clone(), name.into())));
    let mut shared: Vec<PathBuf> = folder.shared.iter().map(|name| named.join(name.as_str())).collect();
    if number == 0 && is_open {
        let is_used =
            |login: &&Login| !with_key || login.despite_key.as_ref().is_some_and(|it| logins::holds(it, &named));
        agent.login.iter().filter(is_used).for_each(|it| logins::add(builder, &agent.command, it, &named, &stored));
        if let Some(settings) = &agent.settings {
            let found = named_files::find(builder, settings, entries, &named);
            shared.extend(found.paths.iter().filter(|(_, is_shared)| *is_shared).map(|(path, _)| path.clone()));
            builder.agent.named.push((agent.command.clone(), found));
            builder.agent.has_real_credential |=
                entries.iter().any(|it| it.keys.iter().take(1).any(|key| settings.key_helpers.contains(key)));
        }
        builder.agent.resumed = resumed(agent, command, &host, &stored).or(builder.agent.resumed.take());
    }

    // If no variable can point the agent at another folder, the private one has to be in the usual place.
    let replaces = hide_host_folder(builder, disk::resolve(if folder.variable.is_some() { &named } else { &usual }));
    if replaces.is_none() && folder.variable.is_none() {
        let (command, path) = (&agent.command, folder.path.as_str());
        builder.warnings.push(format!("the box can't have its own {path} for {command}; make that a plain folder"));
    }
    for path in shared.iter().filter(|_| is_open) {
        let shown = share(builder, path);
        let place = replaces.as_ref().filter(|place| **place != host).zip(path.strip_prefix(&named).ok());
        builder.files.links.extend(place.zip(shown).map(|((place, name), shown)| (place.join(name), shown)));
    }
    let variable = folder.variable.as_ref().map(|variable| variable.as_str().to_owned());
    builder.private.push(Private { stored, replaces, variable, seeds });
}

/// Returns the host's conversation that `command` resumes, and its place in the box's folder.
fn resumed(agent: &Agent, command: &[OsString], host: &Path, stored: &Path) -> Option<(PathBuf, PathBuf)> {
    let files = agent.conversations.as_ref()?;
    let words = command.iter().filter_map(|word| word.to_str()).flat_map(|word| word.splitn(2, '='));
    let id =
        words.skip_while(|word| !files.resume.iter().any(|it| it == word)).find(|word| conversations::is_id(word))?;
    let (_, path) = conversations::list(host, files).into_iter().find(|(own, _)| own == id)?;
    Some((host.join(&path), stored.join(path)))
}

/// Returns where the host has the folder, which one of its variables may decide.
pub fn location(host_env: &HostEnv, folder: &Folder) -> PathBuf {
    let usual = host_env.absolute(folder.path.as_str().as_ref());
    let value =
        |name: &Option<agent::Variable>| Some(host_env.absolute(host_env.variable(name.as_ref()?.as_str())?.as_ref()));
    value(&folder.variable).or_else(|| Some(value(&folder.parent_variable)?.join(usual.file_name()?))).unwrap_or(usual)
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

/// Reads a host file that is to be copied into the box, unless it is denied or a box could have redirected its path.
fn copy_of(builder: &PolicyBuilder<'_>, path: &Path) -> Option<Vec<u8>> {
    let file = disk::resolve(path);
    let may_read = !is_denied(builder, &file.real) && builder.planted_link(&file).is_none();
    may_read.then(|| disk::read(&file.real, disk::SMALL_FILE).ok())?
}

/// Returns the content of the agent's seed file: the listed keys of the host's version.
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
    let root = builder.root.to_string_lossy();
    let mut own = content.get("projects").and_then(|all| all.get(&*root)?.as_object()).cloned().unwrap_or_default();
    own.retain(|key, _| seed.project_keys.contains(key));
    content.retain(|key, _| seed.keys.contains(key));
    content.extend((!own.is_empty()).then(|| ("projects".into(), json!({root: own}))));
    serde_json::to_vec(&content).ok()
}
