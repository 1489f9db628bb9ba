//! Decides which of an agent's hosts take only the user's own credential.

use std::collections::BTreeMap;
use std::ffi::OsString;

use policy::{Credential, HostPattern, Network, Origin, Tier};
use proxy::ModelHosts;

use crate::launch::secrets::Source;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::credentials::is_passed;

/// `env` is the box's environment.
pub fn choose(builder: &PolicyBuilder<'_>, network: &mut Network, env: &BTreeMap<OsString, OsString>) -> ModelHosts {
    let config = builder.config;
    let tokens = config.agents().flat_map(|agent| &agent.login).flat_map(|login| &login.tokens);
    let paths = tokens.flat_map(|it| {
        it.hosts.iter().flat_map(|host| it.closed_paths.iter().map(|path| (host.clone(), path.to_lowercase())))
    });
    let is_login = |host: &HostPattern| {
        builder
            .renewables
            .iter()
            .any(|it| matches!(&it.source, Source::Login(login) if login.token.hosts.contains(host)))
    };
    let closed_paths = paths.filter(|(host, _)| is_login(host)).collect();

    // With a real credential in the box, the user's own can't be told from another.
    let opens_project_secret =
        builder.files.rules().any(|(path, rule)| rule.tier == Tier::Auth && path.starts_with(&builder.root));
    if builder.agent.has_real_credential || opens_project_secret {
        return ModelHosts { closed_paths, ..ModelHosts::default() };
    }
    let passed = config.layers.iter().flat_map(|(_, layer)| &layer.secrets).filter(|(name, _)| is_passed(config, name));
    let mut exempt: Vec<HostPattern> = passed.flat_map(|(_, source)| source.hosts.clone()).collect();
    exempt.extend(config.allowed().filter(|(_, origin)| origin.is_user()).map(|(rule, _)| rule));
    let of_agents = config.layers.iter().filter(|(origin, layer)| !origin.is_user() && layer.agent.is_some());
    let hosts: Vec<HostPattern> = of_agents
        .flat_map(|(_, layer)| &layer.network.allow)
        .filter(|host| network.models.contains(host) && !exempt.iter().any(|rule| rule.covers(host)))
        .cloned()
        .collect();

    let mut own: Vec<String> = network.credentials.iter().map(|credential| credential.stand_in.clone()).collect();
    own.extend(env.values().filter(|_| !hosts.is_empty()).filter_map(|value| value.to_str()).map(String::from));
    own.extend(config.agents().flat_map(|agent| agent.public_keys.clone()));
    // The proxy reads the requests only to a host that has a secret.
    let mut unread = hosts.clone();
    unread.retain(|host| !network.credentials.iter().any(|credential| credential.hosts.contains(host)));
    if !unread.is_empty() {
        let (origin, stand_in) = (Origin::BuiltIn("agent profile"), crate::stand_in::make("none", None));
        network.credentials.push(Credential {
            name: "none".into(),
            hosts: unread,
            except: Vec::new(),
            origin,
            value: None,
            stand_in,
        });
    }
    ModelHosts { hosts, own: own.into_iter().collect(), closed_paths }
}
