//! Completes the network rules with the secrets and the upstream proxy, and warns about rules that have no effect.

use std::collections::BTreeMap;
use std::ffi::OsString;

use policy::{Host, HostPattern, Network, Target};

use super::builder::PolicyBuilder;
use super::credentials::{self, Unfetched};
use super::{Error, upstream};

pub fn add(
    builder: &mut PolicyBuilder<'_>,
    env: &mut BTreeMap<OsString, OsString>,
) -> Result<(Network, Vec<Unfetched>), Error> {
    let mut network = builder.config.network();
    // A registry that the user has set may be a part of a forge, as GitLab's is.
    let public = builder.config.layers.iter().filter(|(_, layer)| layer.is_public_registry);
    let public: Vec<_> = public.map(|(origin, _)| *origin).collect();
    let allowed = builder.config.allowed().enumerate();
    network.without_git = allowed.filter(|(_, (_, origin))| public.contains(origin)).map(|(index, _)| index).collect();
    let unfetched = credentials::add(builder, &mut network, env)?;
    network.upstream = upstream::find(builder, &network)?;
    check_ports(builder, &network)?;
    warn_of_ineffective_rules(builder, &network);
    Ok((network, unfetched))
}

fn check_ports(builder: &mut PolicyBuilder<'_>, network: &Network) -> Result<(), Error> {
    let loopback = network.loopback();
    if let Some(both) = loopback.iter().find(|address| network.publish.contains(&address.port())) {
        return Err(Error::PortConflict(both.port()));
    }
    let by_name = builder
        .config
        .list(|layer| &layer.network.allow)
        .filter(|rule| rule.exact().is_some_and(|host| host.to_string() == "localhost"));
    builder.warnings.extend(by_name.filter(|_| loopback.is_empty()).map(|rule| {
        let port = rule.port.map_or("PORT".into(), |port| port.to_string());
        format!("--allow {rule} opens nothing, since no name may lead to this machine; to reach it: --host-port {port}")
    }));
    Ok(())
}

/// Without these warnings, a typo in a request rule's host would silently leave the real host unrestricted, and a
/// blocked `--host-port` would silently stay closed.
fn warn_of_ineffective_rules(builder: &mut PolicyBuilder<'_>, network: &Network) {
    let reaches = |rule: &HostPattern, other: &HostPattern| {
        rule.covers(other) || other.exact().is_some_and(|host| rule.closes(host, rule.port))
    };
    for rule in network.rules.iter().map(|rule| &rule.host) {
        if !network
            .allow
            .iter()
            .any(|allowed| reaches(rule, allowed) || reaches(allowed, rule) || allowed.is_any_host())
        {
            builder.warnings.push(format!("the request rule for {rule} governs no allowed host; check its name"));
        }
    }
    for port in builder.config.list(|layer| &layer.network.host_ports) {
        if let Err(refusal) = network.check(&Target { host: Host::Address([127, 0, 0, 1].into()), port: port.get() }) {
            builder.warnings.push(format!("--host-port {port} opens nothing{refusal}"));
        }
    }
}
