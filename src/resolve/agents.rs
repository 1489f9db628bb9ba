//! What an agent's profile adds: a state folder, the user's instructions, the login and arguments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::draft::Draft;
use super::{Error, Request};
use crate::config::agent::Seed;
use crate::config::{self, Agent};
use crate::disk::{self, FileType};
use crate::policy::{Login, Origin, Private, Tier};

/// An agent's own configuration grows with its history.
const LARGEST_SEED: u64 = 256 << 20;

/// Returns the command with the agent's arguments.
pub fn add(draft: &mut Draft<'_>, request: &Request) -> Result<Vec<OsString>, Error> {
    draft.config.agents().for_each(|agent| add_state(draft, agent));
    let mut command = request.command.clone();
    let program = command.first().cloned().unwrap_or_default();
    match draft.config.agents().find(|agent| config::is_called(&program, &agent.command)) {
        Some(agent) => {
            let is_given = |flag: &String| {
                command
                    .iter()
                    .any(|word| word.as_encoded_bytes().split(|&byte| byte == b'=').next() == Some(flag.as_bytes()))
            };
            if let Some(flag) = agent.arguments.iter().find(|word| word.starts_with('-') && is_given(word)) {
                let own = agent.arguments.join(" ");
                draft.warnings.push(format!("your {flag} replaces the profile's; put the same in yours: {own}"));
            }
            let yolo = agent.yolo.iter().filter(|_| request.yolo);
            command.splice(1..1, agent.arguments.iter().chain(yolo).map(OsString::from));
        }
        None if request.yolo => return Err(Error::NoAgent(program.to_string_lossy().into_owned())),
        None => {}
    }
    Ok(command)
}

fn add_state(draft: &mut Draft<'_>, agent: &Agent) {
    let machine = draft.machine;
    let named = machine.absolute(machine.variable(&agent.folder_variable).map_or(&agent.folder, Path::new));
    let host = disk::resolve(&named);
    let granted = draft.files.rule_on(&host.real).is_some_and(|rule| rule.tier != Tier::Denied);
    if granted {
        // The user chose to share the host's own folder.
        return;
    }
    let is_set = |name: &String| {
        let by_flag =
            draft.config.layers.iter().any(|(_, layer)| layer.env.set.get(name).is_some_and(|value| !value.is_empty()));
        by_flag || machine.variable(name).is_some()
    };
    let with_key = agent.login.as_ref().is_some_and(|login| login.unless.iter().any(is_set));
    let stored = draft.project.agent(&agent.command, with_key);

    if let Some(login) = agent.login.as_ref().filter(|_| !with_key) {
        let file = disk::resolve(&named.join(&login.file));
        if let Some(fix) = login.without_keychain.as_ref().filter(|_| cfg!(target_os = "macos") && file.kind.is_none())
        {
            draft
                .warnings
                .push(format!("{}'s login is in the keychain, which the box can't open; {fix}", agent.command));
        }
        let denies = |above: &Path| draft.files.rule_on(above).is_some_and(|rule| rule.origin.is_user());
        // A rule on the file or its folder replaces the profile's.
        if let Some(link) = draft.planted_link(&file) {
            let link = machine.typed(link);
            draft.warnings.push(format!(
                "left {}'s login out, since a box could have made the link {link}; replace the link by the file",
                agent.command
            ));
        } else if !denies(&file.real) && !denies(&host.real) {
            draft.logins.push(Login { agent: agent.command.clone(), host: file.real, copy: stored.join(&login.file) });
        }
    }
    let seeds = agent.seed.iter().filter(|seed| disk::kind(&stored.join(&seed.file)).is_none());
    let seeds = seeds.filter_map(|seed| Some((seed.file.clone(), seed_content(draft, seed)?))).collect();
    let has_place =
        host.kind == Some(FileType::Directory) || (host.kind.is_none() && !draft.files.readable(&host.real));
    let replaces = (has_place && draft.planted_link(&host).is_none() && !machine.real_home.starts_with(&host.real))
        .then(|| host.real.clone());
    if let Some(place) = &replaces {
        draft.files.add(place.clone(), Tier::Denied, Origin::Private);
        draft.files.links.extend(host.links);
    }
    draft.private.push(Private { stored, replaces, variable: agent.folder_variable.clone(), seeds });

    for path in agent.shared.iter().map(|name| named.join(name)) {
        draft.show(&path, Origin::BuiltIn("agent profile"));
        // Skills are often links into a checkout.
        let folder = disk::resolve(&path).real;
        if draft.files.readable(&folder) {
            disk::links_in(&folder).for_each(|link| draft.show(&link, Origin::BuiltIn("agent profile")));
        }
    }
}

fn seed_content(draft: &Draft<'_>, seed: &Seed) -> Option<Vec<u8>> {
    let read = |path: PathBuf| {
        let file = disk::resolve(&path);
        disk::read(&file.real, LARGEST_SEED).ok().filter(|_| draft.planted_link(&file).is_none())
    };
    let bytes = seed.from.iter().filter_map(|path| draft.machine.expand(path)).find_map(read)?;
    let mut content: Map<String, Value> = serde_json::from_slice(&bytes).ok()?;
    content.retain(|key, _| seed.keys.contains(key));
    serde_json::to_vec(&content).ok()
}
