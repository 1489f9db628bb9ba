//! Learns from one package manager which hosts it needs. The tool runs in a box that has no project, and the answers
//! are cached.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use policy::{Origin, Refusal, Target, Wildcard};
use sandbox::ExitStatus;
use sha2::{Digest, Sha256};
use sys::disk;
use tracing::debug;

use super::registries::RegistryLookup;
use super::{Error, Job, Summary};
use crate::config::stack::RegistryQuery;
use crate::config::{self, Config, Layer};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, shell};
use crate::supervisor::Role;

/// The folder in which a tool is asked. Every system has it, and it holds no project's configuration.
const NEUTRAL_FOLDER: &str = "/usr/bin";
const QUERY_TIMEOUT: &str = "30s";

type Hosts = BTreeSet<String>;

/// How long an answer is cached. One that does not last may be more complete later, as when the network is back.
#[derive(Clone, Copy, Debug)]
enum Lifetime {
    Lasting,
    /// The registry has refused the download, as one does that needs a token.
    Week,
    Hour,
}

struct Answer {
    hosts: Hosts,
    lifetime: Lifetime,
}

pub struct Tool<'a> {
    lookup: &'a RegistryLookup<'a>,
    query: &'a RegistryQuery,
    variables: BTreeMap<String, OsString>,
    /// Everything that can change the tool's answers.
    inputs: String,
}

impl<'a> Tool<'a> {
    /// Returns `None` unless PATH has the tool in a place that no box could write.
    pub fn find(lookup: &'a RegistryLookup<'a>, query: &'a RegistryQuery) -> Option<Self> {
        let RegistryLookup { host_env, excluded, profile, .. } = *lookup;
        let folders = std::env::split_paths(host_env.variable("PATH").unwrap_or_default());
        let folders: Vec<PathBuf> = folders
            .filter(|folder| folder.is_absolute() && host_env.resolve_avoiding(folder, excluded).is_some())
            .collect();
        let programs =
            folders.iter().map(|folder| folder.join(&query.tool)).filter(|it| crate::resolve::is_program(it));
        let Some(program) = programs.into_iter().find_map(|it| host_env.resolve_avoiding(&it, excluded)) else {
            debug!(tool = ?query.tool, "not asking for a registry: PATH has no such tool out of every box's reach");
            return None;
        };
        let mut variables = host_env.registry_variables(lookup.stack);
        variables.insert("PATH".into(), std::env::join_paths(folders).unwrap_or_default());

        let files = query.depends_on.iter().filter_map(|path| host_env.expand(path)).chain([program]);
        let stamp = |path: &Path| path.metadata().ok().map(|file| (file.len(), file.ctime(), file.ctime_nsec()));
        let stamps: Vec<_> = files.map(|path| (stamp(&path), path)).collect();
        let passed: Vec<_> =
            host_env.variables.iter().filter(|(name, _)| Wildcard::any(&profile.env.pass, name)).collect();
        let inputs = format!("{:?}", (stamps, &variables, passed, &profile.env.set, &lookup.copies));
        Some(Self { lookup, query, variables, inputs })
    }

    /// Whether the user or the system has a setting that could name a registry. Without one, the tool uses its public one.
    pub fn has_settings(&self) -> bool {
        let paths = self.query.depends_on.iter().filter_map(|path| self.lookup.host_env.expand(path));
        let files = paths.flat_map(|path| disk::read(&disk::resolve(&path).real, disk::SMALL_FILE));
        let texts = files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        self.variables.keys().any(|name| name != "PATH")
            || self.lookup.copies.values().flatten().cloned().chain(texts).any(|text| text.contains("://"))
    }

    /// Returns the hosts of the registries that the tool's settings name.
    pub fn registries(&self) -> Result<Hosts, Error> {
        let Some(script) = &self.query.ask else { return Ok(Hosts::new()) };
        self.cached(script, || {
            let hosts = self.run(script, &Hosts::new())?.map(|(_, output)| hosts_in(&output)).unwrap_or_default();
            Ok(Answer { lifetime: if hosts.is_empty() { Lifetime::Hour } else { Lifetime::Lasting }, hosts })
        })
    }

    /// Returns the hosts besides the `known` ones that the tool turns to for a package.
    pub fn download_hosts(&self, known: &Hosts) -> Result<Hosts, Error> {
        let Some(script) = &self.query.fetch else { return Ok(Hosts::new()) };
        let network = self.lookup.config.network();
        let is_permitted = |host: &String| {
            let verdict = Target::parse(host, Some(443)).map(|target| network.check(&target));
            matches!(verdict, Ok(Ok(_) | Err(Refusal::Unlisted(_))))
        };
        let mut allowed: Hosts = known.iter().filter(|host| is_permitted(host)).cloned().collect();
        // The user's blocks or ceilings close every registry, or a tool that can name its registry has named none.
        if allowed.is_empty() && (self.query.ask.is_some() || !known.is_empty() || !network.ceilings.is_empty()) {
            return Ok(Hosts::new());
        }
        self.cached(&format!("{script} {allowed:?}"), || {
            let mut answer = Answer { hosts: Hosts::new(), lifetime: Lifetime::Hour };
            // A tool with a registry of its own shows that first, and where the downloads are only once it gets there.
            for _ in 0..2 {
                let Some((Summary { ending, traffic, .. }, _)) = self.run(script, &allowed)? else { break };
                let (has_reached, new) = (!traffic.reached.is_empty(), traffic.unlisted);
                answer.lifetime = match (ending, has_reached) {
                    (ExitStatus::Exited(0), _) => Lifetime::Lasting,
                    (_, true) if !new.is_empty() => Lifetime::Lasting,
                    (_, true) => Lifetime::Week,
                    (_, false) => Lifetime::Hour,
                };
                let count = allowed.len();
                allowed.extend(new.iter().filter(|host| is_permitted(host)).cloned());
                answer.hosts.extend(new);
                if has_reached || allowed.len() == count {
                    break;
                }
            }
            if !answer.hosts.is_empty() {
                let hosts = Vec::from_iter(answer.hosts.iter().map(String::as_str)).join(" and ");
                report::notice(format_args!("{} downloads from {hosts}, so its profile allows that", self.query.tool));
            }
            Ok(answer)
        })
    }

    fn cached(&self, question: &str, ask: impl FnOnce() -> Result<Answer, Error>) -> Result<Hosts, Error> {
        let state = self.lookup.host_env.state();
        let hour = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 3600;
        // There is one for each lifetime, in their order.
        let periods = ["ever".into(), format!("week {}", hour / (7 * 24)), format!("hour {hour}")];
        let keys = periods.map(|period| hex::encode(Sha256::digest(format!("{question} {} {period}", self.inputs))));
        if let Some(hosts) = state.registries(&keys)? {
            debug!(tool = ?self.query.tool, ?hosts, "using the stored registries");
            return Ok(hosts);
        }
        // Another run may have stored the answer while we waited for the lock, so look again.
        let _lock = state.lock_registries()?;
        if let Some(hosts) = state.registries(&keys)? {
            return Ok(hosts);
        }
        let Answer { hosts, lifetime } = ask()?;
        debug!(tool = ?self.query.tool, ?hosts, ?lifetime, "asked a tool for its registries");
        state.save_registries(keys[lifetime as usize].clone(), hosts.clone())?;
        Ok(hosts)
    }

    /// Runs `script` in a box with no project, and a home that holds only the copied settings. Returns `None` if the box
    /// fails to start. The real run will then fail in the same way, and report why.
    fn run(&self, script: &str, allowed: &Hosts) -> Result<Option<(Summary, String)>, Error> {
        let RegistryLookup { config, host_env, profile, excluded, .. } = *self.lookup;
        let mut layer = Layer { isolation: Some(config.isolation().0), ..Layer::default() };
        layer.project.writable = Some(false);
        layer.limits.timeout = QUERY_TIMEOUT.parse().ok();
        layer.filesystem.secrets = excluded.to_vec();
        layer.filesystem.read_only.clone_from(&profile.filesystem.read_only);
        layer.toolchains.managers.clone_from(&profile.toolchains.managers);
        layer.env.pass.clone_from(&profile.env.pass);
        layer.env.set = profile.env.set.clone().into_iter().chain(self.variables.clone()).collect();
        layer.network.allow = allowed.iter().flat_map(|host| host.parse()).collect();
        layer.network.block_ranges = config.list(|layer| &layer.network.block_ranges).copied().collect();
        // A project's upstream proxy could name any host as the one with the downloads.
        let upstream = config.value(|layer| layer.network.upstream.clone().filter(|_| !layer.is_project_file));
        layer.network.upstream = upstream.map(|(upstream, _)| upstream);
        let layers = config::built_in("default")?.into_iter().chain([(Origin::BuiltIn("registry lookup"), layer)]);
        let config = Config::from_layers(layers.collect(), Vec::new())?;

        let host_env = HostEnv { folder: disk::resolve(NEUTRAL_FOLDER.as_ref()).real, copy: None, ..host_env.clone() };
        let project = host_env.project();
        disk::remove_tree(&project.home());
        self.lookup.copies.iter().try_for_each(|(place, text)| project.copy_settings(place, text.as_deref()))?;
        let request = RunRequest { command: shell(script), ..RunRequest::default() };
        let mut status = report::StatusLine::default();
        status.show(format_args!("asking {} where its packages are; later runs don't wait for this", self.query.tool));
        let outcome = super::output(&Job { role: Role::HelperJob, ..Job::new(&config, &host_env, request) });
        disk::remove_tree(&project.home());
        Ok(outcome.ok().map(|(summary, bytes)| (summary, String::from_utf8_lossy(&bytes).into_owned())))
    }
}

/// Returns a rule for the host of each HTTP or HTTPS URL in `text`. A wildcard is never returned.
fn hosts_in(text: &str) -> Hosts {
    let rests = ["https://", "http://"].into_iter().flat_map(|scheme| text.split(scheme).skip(1));
    let targets = rests.filter_map(|rest| {
        let authority = rest.split(|character: char| character.is_whitespace() || "/?#".contains(character)).next()?;
        let host = authority.rsplit('@').next()?.split(['"', '\'', '`', ',', '|', ')', '\\']).next()?;
        Target::parse(host, Some(443)).ok()
    });
    targets.map(|target| target.rule()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_url_gives_its_host_and_never_a_wildcard() {
        let text =
            "`sparse+https://u:p,q@A.test/x` http://b.test:81,https://c.test|direct https://*.test file:///d.test";
        assert_eq!(Vec::from_iter(hosts_in(text)), ["a.test", "b.test:81", "c.test"]);
    }
}
