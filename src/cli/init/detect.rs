//! Detects what a project uses, from the names of its files, its manifests and git's configuration. It runs no program.

use std::collections::BTreeSet;
use std::path::Path;

use policy::{Target, Wildcard};
use project::git;
use sys::disk;

use crate::config::embedded::{AGENTS, STACKS};
use crate::config::stack::Stack;
use crate::config::{self, Document};
use crate::resolve::HostEnv;

#[derive(Default)]
pub struct Findings {
    /// The names of the stack profiles that match the project.
    pub stacks: Vec<String>,
    /// The install commands as shell text, at most one for each stack.
    pub installs: Vec<String>,
    /// The servers, such as `postgres`, for which a manifest lists a client library.
    pub servers: BTreeSet<String>,
    /// The commands of the agents that are installed.
    pub agents: Vec<String>,
    pub remote: Option<Remote>,
}

/// The project's git remote. Each variant holds the host rule that would allow it.
#[derive(Debug, PartialEq)]
pub enum Remote {
    Web(String),
    Ssh(String),
}

/// The current folder of `host_env` must be the project's root.
pub fn findings(host_env: &HostEnv) -> Result<Findings, config::Error> {
    let mut profiles = Vec::new();
    // The user's profiles come first, so that their install command wins over a built-in one of the same name.
    let config_paths = host_env.config_paths();
    for name in config::user_profile_names(&config_paths.user) {
        let layer = Document::read(&config_paths.user_profile(&name))?.layer()?;
        profiles.push((name, layer));
    }
    for profile in STACKS.iter().chain(AGENTS) {
        profiles.push((profile.name.into(), profile.parse()?.1));
    }

    let has = |file: &Path| host_env.folder.join(file).symlink_metadata().is_ok();
    let mut found = Findings { remote: remote(host_env), ..Findings::default() };
    for (name, layer) in profiles {
        let stack = layer.stack.filter(|stack| stack.markers.iter().any(|marker| has(marker)));
        found.servers.extend(stack.iter().flat_map(|stack| servers(stack, &host_env.folder)));
        if let Some(stack) = stack.filter(|_| !found.stacks.contains(&name)) {
            found.stacks.push(name);
            let install = stack.installs.into_iter().find(|install| has(&install.lockfile));
            found.installs.extend(install.map(|install| install.run));
        }
        let agent = layer.agent.map(|agent| agent.command);
        found.agents.extend(agent.filter(|command| which::which(command).is_ok() && !found.agents.contains(command)));
    }
    Ok(found)
}

/// Returns the servers whose client libraries the stack's manifests mention. The manifests are searched as plain text,
/// since a false match only adds a commented-out suggestion.
fn servers(stack: &Stack, root: &Path) -> Vec<String> {
    let manifests = stack.markers.iter().filter_map(|marker| disk::read(&root.join(marker), disk::SMALL_FILE).ok());
    let text = String::from_utf8_lossy(&manifests.collect::<Vec<_>>().join(&b'\n')).to_lowercase();
    let words = || text.split(|character: char| !character.is_alphanumeric() && !"-_".contains(character));
    let used = stack.clients.iter().filter(|(_, clients)| words().any(|word| Wildcard::any(clients, word)));
    used.map(|(server, _)| server.clone()).collect()
}

fn remote(host_env: &HostEnv) -> Option<Remote> {
    let config = git::Config::read(&host_env.repository().ok()??.common_dir.join("config"));
    let first = config.entries.iter().find(|(key, _)| key.starts_with("remote.") && key.ends_with(".url"));
    parse_remote(config.last("remote.origin.url").or(first.map(|(_, url)| url))?.to_str()?)
}

fn parse_remote(url: &str) -> Option<Remote> {
    let (scheme, authority) = match url.split_once("://") {
        Some((scheme, rest)) => (scheme, rest.split('/').next()?),
        None => ("ssh", url.split_once(':').filter(|(host, _)| !host.contains('/'))?.0),
    };
    let rule = |port| Some(Target::parse(authority.rsplit('@').next()?, Some(port)).ok()?.rule());
    match scheme {
        "https" | "http" => rule(443).map(Remote::Web),
        "ssh" => rule(22).map(Remote::Ssh),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_gives_one_exact_host_or_none() {
        for (url, expected) in [
            ("https://me:token@A.test/me/app.git", Some(Remote::Web("a.test".into()))),
            ("http://a.test:8080/app", Some(Remote::Web("a.test:8080".into()))),
            ("git@a.test:me/app", Some(Remote::Ssh("a.test:22".into()))),
            ("ssh://git@a.test:2222/app", Some(Remote::Ssh("a.test:2222".into()))),
            ("https://*/app", None),
            ("https://a.test\", \"b.test/app", None),
            ("../a:b", None),
            ("file:///app", None),
        ] {
            assert_eq!(parse_remote(url), expected, "{url}");
        }
    }
}
