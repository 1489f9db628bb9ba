//! The rules that only a box on macOS needs: the parts of the system that it may use, and its ports on the Mac's loopback.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;

use clap::ValueEnum;
use policy::{Host, HostPattern, MacosRules, Network, Origin, Service, Tier};

use super::builder::PolicyBuilder;
use super::{Error, HostCommand};
use crate::config::work::ServiceSpec;

/// `specs` are the services that the box starts.
pub fn add(builder: &mut PolicyBuilder<'_>, network: &Network, specs: &[ServiceSpec]) -> Result<MacosRules, Error> {
    let config = builder.config;
    if !config.is_for_macos() {
        return Ok(MacosRules::default());
    }
    let services: Vec<Service> = config.list(|layer| &layer.macos_allow).copied().collect();
    for (service, origin) in config.sourced(|layer| &layer.macos_may_need).filter(|(it, _)| !services.contains(it)) {
        let flag = flag_for(*service);
        builder.agent.one_time_notices.push(format!("if the tools of the {origin} profile fail on macOS, add: {flag}"));
    }
    let own_ports: BTreeSet<u16> = specs.iter().map(|spec| spec.port).chain(network.publish.iter().copied()).collect();
    let opens_all = services.contains(&Service::Localhost);
    let (cause, risk) = match own_ports.first() {
        _ if opens_all => (flag_for(Service::Localhost), "the box can reach each server that you start later, and "),
        Some(port) => (format!("a server on port {port}"), ""),
        None => return Ok(MacosRules { services, ..MacosRules::default() }),
    };
    let mut closed_ports = blocked_ports(network, &cause)?;
    closed_ports.extend(listening_ports(builder)?.into_iter().filter(|port| opens_all || own_ports.contains(port)));
    builder.agent.one_time_notices.push(format!("with {cause} on macOS, {risk}other machines can reach the box"));
    Ok(MacosRules { services, own_ports, closed_ports })
}

/// Opens the keychains' files, if the user has allowed the keychain. This must come before the ceilings have their say.
pub fn grant_keychains(builder: &mut PolicyBuilder<'_>) {
    if builder.config.is_for_macos()
        && builder.config.list(|layer| &layer.macos_allow).any(|it| *it == Service::Keychain)
    {
        let folders = [builder.host_env.real_home.join("Library/Keychains"), PathBuf::from("/Library/Keychains")];
        folders.into_iter().filter(|it| it.is_dir()).for_each(|it| builder.files.add(it, Tier::Auth, Origin::FLAG));
    }
}

pub fn flag_for(service: Service) -> String {
    format!("--macos-allow {}", service.to_possible_value().as_ref().map_or("", |value| value.get_name()))
}

/// Returns the loopback's blocked ports. Connections there bypass the proxy, so Seatbelt must refuse each of them.
/// A box that may listen can exchange data with any machine, so this fails if the hosts are limited. `cause` is why it may.
fn blocked_ports(network: &Network, cause: &str) -> Result<BTreeSet<u16>, Error> {
    let addresses = [Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()];
    let hosts = [Host::Address(addresses[0]), Host::Address(addresses[1]), Host::Name("localhost".into())];
    let closes = |rule: &HostPattern, port| hosts.iter().any(|host| rule.closes(host, port));
    let by_rule = network.block.iter().find(|(rule, _)| closes(rule, None)).map(|(_, origin)| *origin);
    let by_range = network.block_ranges.iter().find(|(range, _)| addresses.iter().any(|it| range.contains(it)));
    match by_rule.or(by_range.map(|(_, origin)| *origin)).or(network.ceilings.first().map(|ceiling| ceiling.origin)) {
        Some(ceiling) => Err(Error::Ceiling { rule: cause.into(), ceiling, says: "limits the hosts".into() }),
        None => {
            Ok(network.block.iter().filter_map(|(rule, _)| rule.port.filter(|_| closes(rule, rule.port))).collect())
        }
    }
}

/// Returns the TCP ports on which any program of any user listens.
fn listening_ports(builder: &PolicyBuilder<'_>) -> Result<BTreeSet<u16>, Error> {
    let netstat = HostCommand::of_system(builder, &["netstat", "-an", "-p", "tcp"])?;
    // A list that lacks this listener of our own can't be believed.
    let control = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(|_| Error::NoListeners)?;
    let output = netstat.command().output().map_err(|_| Error::NoListeners)?;
    let mut ports = parse_listeners(&String::from_utf8_lossy(&output.stdout));
    control.local_addr().is_ok_and(|own| ports.remove(&own.port())).then_some(ports).ok_or(Error::NoListeners)
}

fn parse_listeners(table: &str) -> BTreeSet<u16> {
    let port = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, local, _, "LISTEN", ..] => local.rsplit('.').next()?.parse().ok(),
        _ => None,
    };
    table.lines().filter_map(port).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_listeners_of_netstats_table_count() {
        let table = "Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
            tcp4       0      0  127.0.0.1.5432         *.*                    LISTEN
            tcp6       0      0  fe80::1%lo0.631        *.*                    LISTEN
            tcp46      0      0  *.3000                 *.*                    LISTEN
            tcp4       0      0  192.0.2.7.50123        192.0.2.1.443          ESTABLISHED";
        assert_eq!(super::parse_listeners(table), [631, 3000, 5432].into());
    }
}
