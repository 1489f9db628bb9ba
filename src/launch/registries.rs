//! Gives the box each stack's package registry settings, and asks the stack's tools which registries to allow.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use policy::{Origin, Target, Wildcard};
use sha2::{Digest, Sha256};
use sys::disk;
use tracing::debug;

use super::{Error, Job};
use crate::config::stack::{RegistryQuery, Stack};
use crate::config::{self, Config, Layer};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, shell};
use crate::supervisor::Role;

/// The folder in which a tool is asked. Every system has it, and it holds no project's configuration.
const NEUTRAL_FOLDER: &str = "/usr/bin";
const QUERY_TIMEOUT: &str = "30s";

/// Adds the registries of the active stacks to `config`, and copies their settings into the private home.
pub fn add(config: &mut Config, host_env: &HostEnv) -> Result<(), Error> {
    look_up(config, host_env, |lookup| lookup.copy_settings_to_home())
}

/// Like [`add`], but leaves the private home unchanged. It is for a configuration that is only explained.
pub fn add_hosts(config: &mut Config, host_env: &HostEnv) -> Result<(), Error> {
    look_up(config, host_env, |_| ())
}

/// Adds a layer with the hosts that each tool reports. The answers are cached, so a box is started only for a new
/// query.
fn look_up(config: &mut Config, host_env: &HostEnv, prepare: impl Fn(&RegistryLookup<'_>)) -> Result<(), Error> {
    if config.layers.iter().all(|(_, layer)| layer.stack.is_none()) {
        return Ok(());
    }
    let excluded = excluded(config, host_env)?;
    let mut found = Vec::new();
    for (origin, layer) in &config.layers {
        let Some(stack) = &layer.stack else { continue };
        // A user's own profile may not copy from secret files. Only the built-in lists of keys are known to leave out
        // the tokens.
        let secrets = config
            .list(|layer| &layer.filesystem.secrets)
            .filter(|_| origin.is_user())
            .filter_map(|path| host_env.expand(path));
        let unreadable: Vec<PathBuf> =
            secrets.map(|path| disk::resolve(&path).real).chain(excluded.iter().cloned()).collect();
        let copies = stack.settings.iter().map(|file| (file.to.as_path(), host_env.registry_file(file, &unreadable)));
        let lookup =
            RegistryLookup { config, host_env, profile: layer, stack, excluded: &excluded, copies: copies.collect() };
        prepare(&lookup);
        let known = found.len();
        for query in &stack.registries {
            let mut answer = Layer::default();
            answer.network.allow = lookup.hosts(query)?.iter().flat_map(|host| host.parse()).collect();
            if !answer.network.allow.is_empty() {
                found.push((Origin::BuiltIn(format!("registry lookup ({})", query.tool).leak()), answer));
            }
        }
        // Give no advice to a user who allows hosts already, since they have probably named the registry.
        let lists_hosts = config.sourced(|layer| &layer.network.allow).any(|(_, origin)| origin.is_user());
        if found.len() == known && !stack.registries.is_empty() && !lists_hosts {
            let tools: Vec<&str> = stack.registries.iter().map(|query| query.tool.as_str()).collect();
            report::notice(format_args!(
                "{origin} allows no registry, since {} is missing or reported none; to find it: ralph-box init --learn, \
                 or name it: --allow HOST",
                tools.join(" or ")
            ));
        }
    }
    let place = config.layers.iter().take_while(|(_, layer)| !layer.ceiling.is_managed).count();
    config.layers.splice(place..place, found);
    Ok(())
}

/// Returns the paths that must not influence an answer: everything that a box could have written, and what the user
/// denies.
fn excluded(config: &Config, host_env: &HostEnv) -> Result<Vec<PathBuf>, Error> {
    let written = host_env.state().path_history()?.writable.into_iter().chain([host_env.project_root()]);
    // Ignore the denials of untrusted files. By hiding the user's settings, one could make a tool report the public
    // registry instead of the user's mirror.
    let denied = config.layers.iter().filter(|(_, layer)| !layer.only_tightens).flat_map(|(_, layer)| {
        layer.filesystem.deny.iter().map(|path| disk::resolve(&host_env.written(layer.base.as_deref(), path)).real)
    });
    Ok(written.chain(denied).filter(|folder| !host_env.real_home.starts_with(folder)).collect())
}

struct RegistryLookup<'a> {
    config: &'a Config,
    host_env: &'a HostEnv,
    profile: &'a Layer,
    stack: &'a Stack,
    excluded: &'a [PathBuf],
    /// The filtered content of each settings file, by its path in the private home.
    copies: BTreeMap<&'a Path, Option<String>>,
}

impl RegistryLookup<'_> {
    /// A failure is only reported. If it refused the run, a box could lock the user out by damaging its private home.
    fn copy_settings_to_home(&self) {
        let host_env = self.host_env;
        let project = host_env.project();
        for (place, text) in &self.copies {
            // If the user has a rule for this path, that rule decides what the box sees there.
            let has_user_rule =
                self.config.layers.iter().filter(|(_, layer)| !layer.only_tightens).any(|(_, layer)| {
                    let mut rules =
                        layer.filesystem.rules().map(|(_, path)| host_env.written(layer.base.as_deref(), path));
                    rules.any(|path| host_env.home.join(place).starts_with(path))
                });
            if let Err(error) = project.copy_settings(place, text.as_deref().filter(|_| !has_user_rule)) {
                report::print(format_args!("the box lacks your settings in ~/{}: {error}", place.display()));
            }
        }
    }

    /// Returns the host rules for the tool's registries. The list is empty if the tool is missing or reports none.
    fn hosts(&self, query: &RegistryQuery) -> Result<Vec<String>, Error> {
        let (host_env, state) = (self.host_env, self.host_env.state());
        let folders = std::env::split_paths(host_env.variable("PATH").unwrap_or_default());
        let folders: Vec<PathBuf> = folders
            .filter(|folder| folder.is_absolute() && host_env.resolve_avoiding(folder, self.excluded).is_some())
            .collect();
        let Some(tool) = folders
            .iter()
            .map(|folder| folder.join(&query.tool))
            .filter(|tool| crate::resolve::is_program(tool))
            .find_map(|tool| host_env.resolve_avoiding(&tool, self.excluded))
        else {
            debug!(tool = ?query.tool, "not asking for a registry: PATH has no such tool out of every box's reach");
            return Ok(Vec::new());
        };
        let mut variables = host_env.registry_variables(self.stack);
        variables.insert("PATH".into(), std::env::join_paths(folders).unwrap_or_default());
        let cache_key = self.cache_key(query, tool, &variables);
        if let Some(hosts) = state.registries(&cache_key)? {
            debug!(tool = ?query.tool, ?hosts, "using the stored registries");
            return Ok(hosts);
        }
        // Another run may have stored the answer while we waited for the lock, so look again.
        let _lock = state.lock_registries()?;
        if let Some(hosts) = state.registries(&cache_key)? {
            return Ok(hosts);
        }
        let hosts = hosts_in(&self.ask(query, variables)?);
        debug!(tool = ?query.tool, ?hosts, "asked a tool for its registries");
        if !hosts.is_empty() {
            state.save_registries(cache_key, hosts.clone())?;
        }
        Ok(hosts)
    }

    /// Returns a digest of everything that can change the tool's answer.
    fn cache_key(&self, query: &RegistryQuery, tool: PathBuf, variables: &BTreeMap<String, OsString>) -> String {
        let files = query.depends_on.iter().filter_map(|path| self.host_env.expand(path)).chain([tool]);
        let stamp = |path: &Path| path.metadata().ok().map(|file| (file.len(), file.ctime(), file.ctime_nsec()));
        let stamps: Vec<_> = files.map(|path| (stamp(&path), path)).collect();
        let env = &self.profile.env;
        let passed: Vec<_> =
            self.host_env.variables.iter().filter(|(name, _)| Wildcard::any(&env.pass, name)).collect();
        let all = format!("{:?}", (&query.ask, stamps, variables, passed, &env.set, &self.copies));
        hex::encode(Sha256::digest(all))
    }

    /// Runs the query in a box with no network, no project, and a home that holds only the copied settings.
    fn ask(&self, query: &RegistryQuery, variables: BTreeMap<String, OsString>) -> Result<String, Error> {
        let mut layer = Layer { isolation: Some(self.config.isolation().0), ..Layer::default() };
        layer.project.writable = Some(false);
        layer.limits.timeout = QUERY_TIMEOUT.parse().ok();
        layer.filesystem.secrets = self.excluded.to_vec();
        layer.filesystem.read_only.clone_from(&self.profile.filesystem.read_only);
        layer.toolchains.managers.clone_from(&self.profile.toolchains.managers);
        layer.env.pass.clone_from(&self.profile.env.pass);
        layer.env.set = self.profile.env.set.clone().into_iter().chain(variables).collect();
        let layers = config::built_in("default")?.into_iter().chain([(Origin::BuiltIn("registry lookup"), layer)]);
        let config = Config::from_layers(layers.collect(), Vec::new())?;

        let host_env =
            HostEnv { folder: disk::resolve(NEUTRAL_FOLDER.as_ref()).real, copy: None, ..self.host_env.clone() };
        let project = host_env.project();
        disk::remove_tree(&project.home());
        self.copies.iter().try_for_each(|(place, text)| project.copy_settings(place, text.as_deref()))?;
        let command = shell(&query.ask);
        let outcome = super::output(&Job {
            role: Role::HelperJob,
            ..Job::new(&config, &host_env, RunRequest { command, ..RunRequest::default() })
        });
        disk::remove_tree(&project.home());
        // Ignore a box that fails to start. The real run will fail in the same way, and report why.
        Ok(outcome.map(|(_, bytes)| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default())
    }
}

/// Returns a rule for the host of each HTTP or HTTPS URL in `text`. A wildcard is never returned.
fn hosts_in(text: &str) -> Vec<String> {
    let rests = ["https://", "http://"].into_iter().flat_map(|scheme| text.split(scheme).skip(1));
    let targets = rests.filter_map(|rest| {
        let authority = rest.split(|character: char| character.is_whitespace() || "/?#".contains(character)).next()?;
        let host = authority.rsplit('@').next()?.split(['"', '\'', '`', ',', '|', ')', '\\']).next()?;
        Target::parse(host, Some(443)).ok()
    });
    targets.map(|target| target.rule()).collect::<BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_url_gives_its_host_and_never_a_wildcard() {
        let text =
            "`sparse+https://u:p,q@A.test/x` http://b.test:81,https://c.test|direct https://*.test file:///d.test";
        assert_eq!(hosts_in(text), ["a.test", "b.test:81", "c.test"]);
    }
}
