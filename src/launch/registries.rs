//! Gives the box each stack's registry settings, and asks the stack's tools which registry they use.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use policy::{Origin, Target, Wildcard};
use sha2::{Digest, Sha256};
use sys::disk;
use tracing::debug;

use super::{Error, Job};
use crate::config::stack::{Question, Stack};
use crate::config::{self, Config, Layer};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, shell};
use crate::supervisor::Role;

/// Where a tool is asked: a folder that every system has, and that holds no project's configuration.
const NEUTRAL_FOLDER: &str = "/usr/bin";
const PATIENCE: &str = "30s";

/// Adds the registries of the active stacks to `config`, and copies their settings into the private home.
pub fn add(config: &mut Config, host_env: &HostEnv) -> Result<(), Error> {
    inquire(config, host_env, |inquiry| inquiry.furnish_home())
}

/// The same for a configuration that no box will run with. It leaves the home alone.
pub fn add_hosts(config: &mut Config, host_env: &HostEnv) -> Result<(), Error> {
    inquire(config, host_env, |_| ())
}

/// Only an answer that is not stored starts a box.
fn inquire(config: &mut Config, host_env: &HostEnv, prepare: impl Fn(&Inquiry<'_>)) -> Result<(), Error> {
    if config.layers.iter().all(|(_, layer)| layer.stack.is_none()) {
        return Ok(());
    }
    let shunned = shunned(config, host_env)?;
    let mut found = Vec::new();
    for (origin, layer) in &config.layers {
        let Some(stack) = &layer.stack else { continue };
        // Only the built-in lists of keys are known to leave the tokens out.
        let secrets = config
            .list(|layer| &layer.filesystem.secrets)
            .filter(|_| origin.is_user())
            .filter_map(|path| host_env.expand(path));
        let unread: Vec<PathBuf> =
            secrets.map(|path| disk::resolve(&path).real).chain(shunned.iter().cloned()).collect();
        let copies = stack.settings.iter().map(|file| (file.to.as_path(), host_env.registry_file(file, &unread)));
        let inquiry = Inquiry { config, host_env, profile: layer, stack, shunned: &shunned, copies: copies.collect() };
        prepare(&inquiry);
        let known = found.len();
        for question in &stack.registries {
            let mut answer = Layer::default();
            answer.network.allow = inquiry.hosts(question)?.iter().flat_map(|host| host.parse()).collect();
            if !answer.network.allow.is_empty() {
                found.push((Origin::BuiltIn(format!("registry lookup ({})", question.tool).leak()), answer));
            }
        }
        // Someone who lists hosts has taken the advice.
        let lists_hosts = config.sourced(|layer| &layer.network.allow).any(|(_, origin)| origin.is_user());
        if found.len() == known && !stack.registries.is_empty() && !lists_hosts {
            let tools: Vec<&str> = stack.registries.iter().map(|question| question.tool.as_str()).collect();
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

/// What must have no say in an answer: all that a box could have written, and what the user denies.
fn shunned(config: &Config, host_env: &HostEnv) -> Result<Vec<PathBuf>, Error> {
    let written = host_env.state().path_history()?.writable.into_iter().chain([host_env.project_root()]);
    // By denying the user's settings, a file that nobody has trusted could swap a mirror for the public registry.
    let denied = config.layers.iter().filter(|(_, layer)| !layer.only_tightens).flat_map(|(_, layer)| {
        layer.filesystem.deny.iter().map(|path| disk::resolve(&host_env.written(layer.base.as_deref(), path)).real)
    });
    Ok(written.chain(denied).filter(|folder| !host_env.real_home.starts_with(folder)).collect())
}

struct Inquiry<'a> {
    config: &'a Config,
    host_env: &'a HostEnv,
    profile: &'a Layer,
    stack: &'a Stack,
    shunned: &'a [PathBuf],
    /// By their place in the home.
    copies: BTreeMap<&'a Path, Option<String>>,
}

impl Inquiry<'_> {
    /// A failure is no reason to refuse the run, or a box could lock the user out by spoiling its home.
    fn furnish_home(&self) {
        let host_env = self.host_env;
        let project = host_env.project();
        for (place, text) in &self.copies {
            // The user's own rule decides what the box finds there.
            let is_ruled = self.config.layers.iter().filter(|(_, layer)| !layer.only_tightens).any(|(_, layer)| {
                let mut rules = layer.filesystem.rules().map(|(_, path)| host_env.written(layer.base.as_deref(), path));
                rules.any(|path| host_env.home.join(place).starts_with(path))
            });
            if let Err(error) = project.copy_settings(place, text.as_deref().filter(|_| !is_ruled)) {
                report::print(format_args!("the box lacks your settings in ~/{}: {error}", place.display()));
            }
        }
    }

    /// As rules. Empty if the tool is missing or names none.
    fn hosts(&self, question: &Question) -> Result<Vec<String>, Error> {
        let (host_env, state) = (self.host_env, self.host_env.state());
        let folders = std::env::split_paths(host_env.variable("PATH").unwrap_or_default());
        let folders: Vec<PathBuf> =
            folders.filter(|folder| folder.is_absolute() && host_env.reach(folder, self.shunned).is_some()).collect();
        let Some(tool) = folders.iter().find_map(|folder| host_env.reach(&folder.join(&question.tool), self.shunned))
        else {
            debug!(tool = ?question.tool, "not asking for a registry: PATH has no such tool out of every box's reach");
            return Ok(Vec::new());
        };
        let mut variables = host_env.registry_variables(self.stack);
        variables.insert("PATH".into(), std::env::join_paths(folders).unwrap_or_default());
        let key = self.key(question, tool, &variables);
        if let Some(hosts) = state.registries(&key)? {
            debug!(tool = ?question.tool, ?hosts, "using the stored registries");
            return Ok(hosts);
        }
        let _turn = state.turn_to_ask()?;
        if let Some(hosts) = state.registries(&key)? {
            return Ok(hosts);
        }
        let hosts = hosts_in(&self.ask(question, variables)?);
        debug!(tool = ?question.tool, ?hosts, "asked a tool for its registries");
        if !hosts.is_empty() {
            state.save_registries(key, hosts.clone())?;
        }
        Ok(hosts)
    }

    fn key(&self, question: &Question, tool: PathBuf, variables: &BTreeMap<String, OsString>) -> String {
        let files = question.depends_on.iter().filter_map(|path| self.host_env.expand(path)).chain([tool]);
        let stamp = |path: &Path| path.metadata().ok().map(|file| (file.len(), file.ctime(), file.ctime_nsec()));
        let stamps: Vec<_> = files.map(|path| (stamp(&path), path)).collect();
        let env = &self.profile.env;
        let passed: Vec<_> =
            self.host_env.variables.iter().filter(|(name, _)| Wildcard::any(&env.pass, name)).collect();
        let all = format!("{:?}", (&question.ask, stamps, variables, passed, &env.set, &self.copies));
        hex::encode(&Sha256::digest(all))
    }

    /// Runs the question in a box with no network, no project and a home that holds only the copies.
    fn ask(&self, question: &Question, variables: BTreeMap<String, OsString>) -> Result<String, Error> {
        let mut layer = Layer { isolation: Some(self.config.isolation().0), ..Layer::default() };
        layer.project.writable = Some(false);
        layer.limits.timeout = PATIENCE.parse().ok();
        layer.filesystem.secrets = self.shunned.to_vec();
        layer.filesystem.read_only.clone_from(&self.profile.filesystem.read_only);
        layer.toolchains.managers.clone_from(&self.profile.toolchains.managers);
        layer.env.pass.clone_from(&self.profile.env.pass);
        layer.env.set = self.profile.env.set.clone().into_iter().chain(variables).collect();
        let layers = config::built_in("default")?.into_iter().chain([(Origin::BuiltIn("registry lookup"), layer)]);
        let config = Config::from_layers(layers.collect(), Vec::new())?;

        let host_env = HostEnv { folder: disk::resolve(NEUTRAL_FOLDER.as_ref()).real, ..self.host_env.clone() };
        let project = host_env.project();
        disk::remove_tree(&project.home());
        self.copies.iter().try_for_each(|(place, text)| project.copy_settings(place, text.as_deref()))?;
        let command = shell(&question.ask);
        let outcome = super::output(&Job {
            role: Role::HelperJob,
            ..Job::new(&config, &host_env, RunRequest { command, ..RunRequest::default() })
        });
        disk::remove_tree(&project.home());
        // If no box can start, the run itself will say why.
        Ok(outcome.map(|(_, bytes)| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default())
    }
}

/// The host of each web URL in `text`, as a rule. None is a wildcard.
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
