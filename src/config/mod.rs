//! The configuration of a run: its layers (policies, profiles, files and flags), and how they combine.

pub mod agent;
pub mod amounts;
mod document;
pub mod embedded;
pub mod import;
pub mod login;
pub mod looping;
pub mod ports;
pub mod schema;
mod sources;
pub mod stack;
pub mod work;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use policy::{Host, HostCeiling, HostPattern, Isolation, Limits, Network, Origin, PushGuard, Secret, Target};

pub use self::agent::Agent;
pub use self::document::{Document, nearest, read_pipe, read_text, shorten};
use self::schema::GuardScope;
pub use self::schema::Layer;
pub use self::sources::{ConfigPaths, PROJECT_FILE, built_in, profile_names, source, user_profile_names};
use crate::state;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}no {kind} is called `{name}`; did you mean `{nearest}`? Choose from: {known}", origin_prefix(*origin))]
    Unknown { kind: &'static str, name: String, origin: Origin, nearest: String, known: String },
    #[error("{}: {problem}", path.display())]
    Invalid { path: PathBuf, problem: String },
    #[error("{}:{line}: {problem}", path.display())]
    InvalidAtLine { path: PathBuf, line: usize, problem: String },
    #[error("{} widens the box ({keys}) and is new or changed; read it, then run: ralph-box trust", path.display())]
    Untrusted { path: PathBuf, keys: String },
    #[error("{}{wanted} exceeds what {ceiling} permits ({permitted}); leave it out", origin_prefix(*origin))]
    Ceiling { origin: Origin, wanted: String, ceiling: Origin, permitted: String },
    #[error(transparent)]
    State(#[from] state::Error),
}

/// Returns the prefix for a message about a rule from `origin`. A flag needs none.
pub fn origin_prefix(origin: Origin) -> String {
    if origin == Origin::FLAG { String::new() } else { format!("{origin}: ") }
}

/// The layers of one run, lowest first.
pub struct Config {
    pub layers: Vec<(Origin, Layer)>,
    /// The files that the layers were read from.
    pub files: Vec<PathBuf>,
    /// The output of each secret's command, by the secret's name. It is `None` if an optional command failed.
    pub fetched: BTreeMap<String, Option<Secret>>,
}

/// The rules that `--host-port` stands for.
pub fn loopback_rules(port: u16) -> [HostPattern; 3] {
    let [v4, v6] = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(Host::Address);
    [v4, v6, Host::Name("localhost".into())].map(|host| Target { host, port }.into())
}

impl Config {
    /// Returns the items of one list, from all the layers.
    pub fn list<'a, T: 'a>(&'a self, field: fn(&Layer) -> &Vec<T>) -> impl Iterator<Item = &'a T> {
        self.sourced(field).map(|(item, _)| item)
    }

    /// Like [`Self::list`], with the origin of each item.
    pub fn sourced<'a, T: 'a>(&'a self, field: fn(&Layer) -> &Vec<T>) -> impl Iterator<Item = (&'a T, Origin)> {
        self.layers.iter().flat_map(move |(origin, layer)| field(layer).iter().map(|item| (item, *origin)))
    }

    /// Returns one value and its origin, from the highest layer that sets it.
    pub fn value<'a, T>(&'a self, field: impl Fn(&'a Layer) -> Option<T>) -> Option<(T, Origin)> {
        self.layers.iter().rev().find_map(|(origin, layer)| Some((field(layer)?, *origin)))
    }

    /// Returns the agents of all the layers. Of two with the same command, the higher layer's is used.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        let all: Vec<&Agent> = self.layers.iter().filter_map(|(_, layer)| layer.agent.as_ref()).collect();
        let is_last = |index: usize| all[index + 1..].iter().all(|later| later.command != all[index].command);
        (0..all.len()).filter(|&index| is_last(index)).map(|index| all[index]).collect::<Vec<_>>().into_iter()
    }

    /// Returns the profile of the agent that `command` starts, if it starts one.
    pub fn agent_of(&self, command: &[OsString]) -> Option<&Agent> {
        let program = command.first()?;
        self.agents().find(|agent| is_called(program, &agent.command))
    }

    /// Returns the rules under `allow`, and the loopback rules that `host_ports` stands for.
    pub fn allowed(&self) -> impl Iterator<Item = (HostPattern, Origin)> {
        let ports = self.sourced(|layer| &layer.network.host_ports);
        let ports = ports.flat_map(|(port, origin)| loopback_rules(port.get()).map(|rule| (rule, origin)));
        self.sourced(|layer| &layer.network.allow).map(|(rule, origin)| (rule.clone(), origin)).chain(ports)
    }

    /// Returns the network rules, except for the secrets and the upstream proxy. Those depend on the environment, so
    /// `resolve` adds them.
    pub fn network(&self) -> Network {
        let push = self.layers.iter().filter_map(|(_, layer)| layer.git.clone()).reduce(|lower, higher| PushGuard {
            push: [lower.push, higher.push].concat(),
            branches: [lower.branches, higher.branches].concat(),
        });
        let reasons = self.layers.iter().flat_map(|(_, layer)| layer.network.reasons.clone());
        Network {
            allow: self.allowed().map(|(rule, _)| rule).collect(),
            block: self.sourced(|layer| &layer.network.block).map(|(rule, origin)| (rule.clone(), origin)).collect(),
            block_ranges: self
                .sourced(|layer| &layer.network.block_ranges)
                .map(|(&range, origin)| (range, origin))
                .collect(),
            reasons: reasons.collect(),
            private: self.value(|layer| layer.network.private).is_some_and(|(private, _)| private),
            ceilings: self.host_ceilings().collect(),
            rules: self.list(|layer| &layer.network.rules).cloned().collect(),
            push,
            publish: self.list(|layer| &layer.network.publish).map(|port| port.in_box).collect(),
            meter: self.value(|layer| layer.network.meter).map(|(meter, _)| meter),
            models: self.list(|layer| &layer.network.models).cloned().collect(),
            ..Network::default()
        }
    }

    /// Returns the resource limits. A higher layer overrides a lower one, but an untrusted or managed layer can only
    /// lower a limit.
    pub fn limits(&self) -> Limits {
        self.layers.iter().fold(Limits::default(), |lower, (_, layer)| {
            if layer.only_tightens || layer.ceiling.is_managed {
                layer.limits.within(lower)
            } else {
                layer.limits.over(lower)
            }
        })
    }

    /// Returns the isolation to use, and its origin unless it is the default.
    pub fn isolation(&self) -> (Isolation, Option<Origin>) {
        let chosen = self.required_isolation().or(self.value(|layer| layer.isolation));
        chosen.map_or((Isolation::Auto, None), |(isolation, origin)| (isolation, Some(origin)))
    }

    /// Returns which files are guarded. A choice that a ceiling forbids was refused when the layers were loaded.
    pub fn guards(&self) -> GuardScope {
        self.value(|layer| layer.project.guards).map(|(scope, _)| scope).unwrap_or_default()
    }

    /// Whether a run works in a private copy.
    pub fn uses_copy(&self) -> bool {
        self.value(|layer| layer.project.copy).is_some_and(|(copy, _)| copy)
    }

    /// Whether a loop gives each task to a worker with a private copy of its own.
    pub fn is_parallel_loop(&self) -> bool {
        self.layers.iter().any(|(_, layer)| layer.looping.is_parallel())
    }

    /// Returns the layer whose ceiling forbids `--yolo`, if there is one.
    pub fn yolo_forbidden_by(&self) -> Option<Origin> {
        self.value(|layer| layer.ceiling.yolo.filter(|allowed| !allowed)).map(|(_, origin)| origin)
    }

    /// Checks a host rule of the user's against the ceilings. A built-in profile's hosts are not checked here; the
    /// proxy refuses them when a connection is made.
    pub fn check_host(&self, rule: &HostPattern, origin: Origin) -> Result<(), Error> {
        let mut ceilings =
            self.layers.iter().filter_map(|(origin, layer)| Some((*origin, layer.ceiling.hosts.as_ref()?)));
        let Some((ceiling, hosts)) = ceilings.find(|(_, hosts)| !hosts.iter().any(|host| host.covers(rule))) else {
            return Ok(());
        };
        let listed: Vec<String> = hosts.iter().take(10).map(HostPattern::to_string).collect();
        let permitted = if listed.is_empty() { "no host".into() } else { listed.join(", ") };
        Err(Error::Ceiling { origin, wanted: format!("allowing {rule}"), ceiling, permitted })
    }

    fn host_ceilings(&self) -> impl Iterator<Item = HostCeiling> {
        self.layers
            .iter()
            .filter_map(|(origin, layer)| Some(HostCeiling { hosts: layer.ceiling.hosts.clone()?, origin: *origin }))
    }

    /// Only `full` can be required. A ceiling needs no trust, so requiring a weaker backend would let an untrusted file
    /// weaken the box.
    fn required_isolation(&self) -> Option<(Isolation, Origin)> {
        self.value(|layer| layer.ceiling.isolation.filter(|&isolation| isolation == Isolation::Full))
    }

    /// Refuses `git` guards if a ceiling requires `all`. The managed file's `project.guards` counts as a ceiling too,
    /// so that a flag is refused rather than ignored.
    fn check_guards(&self) -> Result<(), Error> {
        let requires_all = |layer: &Layer| {
            let managed = layer.project.guards.filter(|_| layer.ceiling.is_managed);
            [layer.ceiling.guards, managed].contains(&Some(GuardScope::All)).then_some(())
        };
        let chosen = self.value(|layer| layer.project.guards.filter(|_| !layer.ceiling.is_managed));
        match (chosen, self.value(requires_all)) {
            (Some((GuardScope::Git, origin)), Some(((), ceiling))) => {
                Err(Error::Ceiling { origin, wanted: "guards git".into(), ceiling, permitted: "all".into() })
            }
            _ => Ok(()),
        }
    }

    /// Checks everything against the ceilings except the paths. Those need the file system, so `resolve` checks them.
    fn check_ceilings(&self) -> Result<(), Error> {
        self.check_guards()?;
        let required = self.value(|layer| layer.project.copy.filter(|copy| *copy && layer.ceiling.is_managed));
        if let (Some((_, ceiling)), Some((false, origin))) =
            (required, self.value(|layer| layer.project.copy.filter(|_| !layer.ceiling.is_managed)))
        {
            return Err(Error::Ceiling {
                origin,
                wanted: "working in place".into(),
                ceiling,
                permitted: "a copy".into(),
            });
        }
        let mut users = self.sourced(|layer| &layer.network.allow).filter(|(_, origin)| origin.is_user());
        users.try_for_each(|(rule, origin)| self.check_host(rule, origin))?;
        for &(origin, ref layer) in self.layers.iter().filter(|(origin, _)| origin.is_user()) {
            let on_host = |port: &std::num::NonZeroU16| Target {
                host: Host::Address(Ipv4Addr::LOCALHOST.into()),
                port: port.get(),
            };
            let secrets = layer.secrets.values().flat_map(|secret| secret.hosts.clone());
            let mut implied = layer.network.host_ports.iter().map(|port| on_host(port).into()).chain(secrets);
            implied.try_for_each(|rule| self.check_host(&rule, origin))?;
        }
        if let Some((_, origin)) = self.value(|layer| layer.ceiling.isolation.filter(|&kind| kind != Isolation::Full)) {
            let problem = "`isolation` in [ceiling] can only be \"full\"; leave it out".into();
            return Err(Error::Invalid { path: origin.to_string().into(), problem });
        }
        if let (Some((_, ceiling)), Some((Isolation::Landlock, origin))) =
            (self.required_isolation(), self.value(|layer| layer.isolation))
        {
            return Err(Error::Ceiling {
                origin,
                wanted: "isolation landlock".into(),
                ceiling,
                permitted: "full".into(),
            });
        }
        let Some((most, ceiling)) = self.value(|layer| layer.ceiling.is_managed.then_some(layer.limits)) else {
            return Ok(());
        };
        for (origin, layer) in self.layers.iter().filter(|(origin, layer)| origin.is_user() && !layer.only_tightens) {
            let kept = layer.limits.within(most).listed();
            if let Some((key, value)) = layer.limits.listed().into_iter().find(|limit| !kept.contains(limit)) {
                let permitted =
                    kept.into_iter().find(|(kept, _)| *kept == key).map(|(_, most)| most).unwrap_or_default();
                return Err(Error::Ceiling { origin: *origin, wanted: format!("{key} {value}"), ceiling, permitted });
            }
        }
        Ok(())
    }
}

/// Whether the last part of the path `program` is `name`.
pub fn is_called(program: &OsStr, name: &str) -> bool {
    Path::new(program).file_name() == Some(name.as_ref())
}
