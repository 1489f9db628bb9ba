//! The layers that a policy is made from, and what they come to together.

pub mod agent;
mod document;
pub mod embedded;
pub mod import;
pub mod looping;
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
pub use self::document::{Document, nearest, read_text};
use self::schema::GuardScope;
pub use self::schema::Layer;
pub use self::sources::{ConfigPaths, PROJECT_FILE, built_in, profile_names, source, user_profile_names};
use crate::state;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}no {kind} is called `{name}`; did you mean `{nearest}`? Choose from: {known}", place(*origin))]
    Unknown { kind: &'static str, name: String, origin: Origin, nearest: String, known: String },
    #[error("{}: {problem}", path.display())]
    Unfit { path: PathBuf, problem: String },
    #[error("{}:{line}: {problem}", path.display())]
    Fault { path: PathBuf, line: usize, problem: String },
    #[error("{} widens the box ({keys}) and is new or changed; read it, then run: ralph-box trust", path.display())]
    Untrusted { path: PathBuf, keys: String },
    #[error("{}{wanted} exceeds what {ceiling} permits ({permitted}); leave it out", place(*origin))]
    Ceiling { origin: Origin, wanted: String, ceiling: Origin, permitted: String },
    #[error(transparent)]
    State(#[from] state::Error),
}

/// How a message about something that `origin` says starts.
pub fn place(origin: Origin) -> String {
    if origin == Origin::FLAG { String::new() } else { format!("{origin}: ") }
}

/// The layers of one run, lowest first.
pub struct Config {
    pub layers: Vec<(Origin, Layer)>,
    /// The files that they were read from.
    pub files: Vec<PathBuf>,
    /// By the secret's name, what its command gave. `None` if an optional one gave nothing.
    pub fetched: BTreeMap<String, Option<Secret>>,
}

impl Config {
    /// One list, added up over the layers.
    pub fn list<'a, T: 'a>(&'a self, field: fn(&Layer) -> &Vec<T>) -> impl Iterator<Item = &'a T> {
        self.sourced(field).map(|(item, _)| item)
    }

    /// The same, each item with its origin.
    pub fn sourced<'a, T: 'a>(&'a self, field: fn(&Layer) -> &Vec<T>) -> impl Iterator<Item = (&'a T, Origin)> {
        self.layers.iter().flat_map(move |(origin, layer)| field(layer).iter().map(|item| (item, *origin)))
    }

    /// One value, from the highest layer that has it.
    pub fn value<'a, T>(&'a self, field: impl Fn(&'a Layer) -> Option<T>) -> Option<(T, Origin)> {
        self.layers.iter().rev().find_map(|(origin, layer)| Some((field(layer)?, *origin)))
    }

    /// A higher layer's agent replaces a lower one's of the same command.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        let all: Vec<&Agent> = self.layers.iter().filter_map(|(_, layer)| layer.agent.as_ref()).collect();
        let is_last = |place: usize| all[place + 1..].iter().all(|later| later.command != all[place].command);
        (0..all.len()).filter(|&place| is_last(place)).map(|place| all[place]).collect::<Vec<_>>().into_iter()
    }

    /// The profile of the program that `command` starts.
    pub fn agent_of(&self, command: &[OsString]) -> Option<&Agent> {
        let program = command.first()?;
        self.agents().find(|agent| is_called(program, &agent.command))
    }

    /// The rules under `allow`, and those that `host_ports` stands for.
    pub fn allowed(&self) -> impl Iterator<Item = (HostPattern, Origin)> {
        let ports = self.sourced(|layer| &layer.network.host_ports).flat_map(|(port, origin)| {
            let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(Host::Address);
            let hosts = addresses.into_iter().chain([Host::Name("localhost".into())]);
            hosts.map(move |host| (Target { host, port: port.get() }.into(), origin))
        });
        self.sourced(|layer| &layer.network.allow).map(|(rule, origin)| (rule.clone(), origin)).chain(ports)
    }

    /// All of it but the secrets and the company's proxy, which depend on the machine.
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
            publish: self.list(|layer| &layer.network.publish).map(|port| port.get()).collect(),
            meter: self.value(|layer| layer.network.meter).map(|(meter, _)| meter),
            models: self.list(|layer| &layer.network.models).cloned().collect(),
            ..Network::default()
        }
    }

    pub fn limits(&self) -> Limits {
        self.layers.iter().fold(Limits::default(), |lower, (_, layer)| {
            if layer.only_tightens || layer.ceiling.is_managed {
                layer.limits.within(lower)
            } else {
                layer.limits.over(lower)
            }
        })
    }

    /// With where it comes from, unless it is the default.
    pub fn isolation(&self) -> (Isolation, Option<Origin>) {
        let chosen = self.required_isolation().or(self.value(|layer| layer.isolation));
        chosen.map_or((Isolation::Auto, None), |(isolation, origin)| (isolation, Some(origin)))
    }

    /// Which files are guarded. A choice that a ceiling forbids was refused when the layers were loaded.
    pub fn guards(&self) -> GuardScope {
        self.value(|layer| layer.project.guards).map(|(scope, _)| scope).unwrap_or_default()
    }

    /// The layer that forbids an agent's no-questions flags, if any.
    pub fn yolo_forbidden_by(&self) -> Option<Origin> {
        self.value(|layer| layer.ceiling.yolo.filter(|allowed| !allowed)).map(|(_, origin)| origin)
    }

    /// For a rule of the user's. A profile's hosts are only held back when a connection is made.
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

    /// Only `full` can be required: the others would let a file that counts as tightening weaken the box.
    fn required_isolation(&self) -> Option<(Isolation, Origin)> {
        self.value(|layer| layer.ceiling.isolation.filter(|&isolation| isolation == Isolation::Full))
    }

    /// The managed file's own `project.guards` is a ceiling too, so that a flag is refused rather than ignored.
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

    /// What can be judged without the machine. `resolve` judges the paths.
    fn check_ceilings(&self) -> Result<(), Error> {
        self.check_guards()?;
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
            return Err(Error::Unfit { path: origin.to_string().into(), problem });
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

pub fn is_called(program: &OsStr, name: &str) -> bool {
    Path::new(program).file_name() == Some(name.as_ref())
}
