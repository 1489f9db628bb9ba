//! Gives the box each stack's package registry settings, and asks the stack's tools which registries to allow.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use policy::Origin;
use sys::disk;

use super::Error;
use super::registry_tool::Tool;
use crate::config::stack::Stack;
use crate::config::{Config, Layer};
use crate::report;
use crate::resolve::HostEnv;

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
        let (known, mut hosts) = (found.len(), BTreeSet::new());
        for query in &stack.registries {
            let Some(tool) = Tool::find(&lookup, query) else { continue };
            let mut answer = Layer { is_public_registry: !tool.has_settings(), ..Layer::default() };
            let mut own = tool.registries()?;
            hosts.extend(own.iter().cloned());
            own.extend(tool.download_hosts(&hosts)?);
            hosts.extend(own.iter().cloned());
            answer.network.allow = own.iter().flat_map(|host| host.parse()).collect();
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

pub struct RegistryLookup<'a> {
    pub config: &'a Config,
    pub host_env: &'a HostEnv,
    pub profile: &'a Layer,
    pub stack: &'a Stack,
    pub excluded: &'a [PathBuf],
    /// The filtered content of each settings file, by its path in the private home.
    pub copies: BTreeMap<&'a Path, Option<String>>,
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
}
