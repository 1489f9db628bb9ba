//! Decides which connections may leave the box. The proxy calls [`Network::check`] on the name that the box asks for,
//! and then [`Network::check_address`] on each address that the name resolves to.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::address_class::{AddressClass, classify};
use super::host_pattern::HostError;
use super::{Credential, Host, HostPattern, Meter, Origin, PushGuard, RequestRule, Target};

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Network {
    pub allow: Vec<HostPattern>,
    /// The blocked hosts, each with the origin of its rule.
    pub block: Vec<(HostPattern, Origin)>,
    pub block_ranges: Vec<(IpNet, Origin)>,
    /// The explanation that the box is given when one of the `block` rules refuses it.
    pub reasons: Vec<(HostPattern, String)>,
    /// Whether a wildcard rule also allows private addresses.
    pub private: bool,
    pub ceilings: Vec<HostCeiling>,
    pub credentials: Vec<Credential>,
    pub rules: Vec<RequestRule>,
    pub push: Option<PushGuard>,
    /// The indexes in `allow` of the rules for the public package registries, which take no push.
    pub without_git: BTreeSet<usize>,
    /// The box's ports that can be reached on the host's loopback.
    pub publish: BTreeSet<u16>,
    pub upstream: Upstream,
    /// The hosts that serve a language model. If `meter` is set, the proxy counts the tokens in their replies.
    pub models: Vec<HostPattern>,
    pub meter: Option<Meter>,
}

/// The URLs of an upstream proxy, and the hosts that bypass it, in the format of `NO_PROXY`.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    pub http: Option<String>,
    pub https: Option<String>,
    pub no_proxy: Option<String>,
}

/// An upper bound on the allow rules. A host that is not listed here is always refused.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct HostCeiling {
    pub hosts: Vec<HostPattern>,
    pub origin: Origin,
}

/// Proof that a target's name is allowed. Its addresses must still be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permit {
    by_exact_name: bool,
    /// The index of the matching rule in `allow`.
    pub rule: usize,
}

/// Why a target was refused. Each message is written to be appended to the target's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("; to allow it: --allow {0}")]
    Unlisted(String),
    #[error("; to allow it, leave out --block {0}")]
    Blocked(HostPattern),
    #[error(": {origin} blocks {rule}{}", reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default())]
    BlockedIn { origin: Origin, rule: String, reason: Option<String> },
    #[error(": it is not among the hosts that {0} lets you allow")]
    Ceiling(Origin),
    #[error(": {} is this machine, its link or a metadata service; to allow it: --allow {}", .0.host, .0.rule())]
    Local(Target),
    #[error(": {address} is a private address, which no wildcard opens; to allow it: --allow {rule}")]
    Private { address: IpAddr, rule: String },
}

/// Why `ralph-box allow` can't add a rule to a running box.
#[derive(Debug, thiserror::Error)]
pub enum AllowError {
    #[error("{0}")]
    Malformed(HostError),
    #[error("refused {0}{1}")]
    Refused(String, Refusal),
    #[error("a port of this machine can be opened only when the box starts; add: --host-port {}", .0.map_or("PORT".into(), |port| port.to_string()))]
    Loopback(Option<u16>),
}

impl Network {
    /// Checks a target's name and port. Blocks and ceilings take precedence over every allow rule.
    pub fn check(&self, target: &Target) -> Result<Permit, Refusal> {
        self.check_blocks(&target.host, Some(target.port))?;
        self.check_ceilings(target)?;
        let matching = self.allow.iter().enumerate().filter(|(_, rule)| rule.opens(target));
        let best = matching.map(|(index, rule)| (rule.exact().is_some(), index)).max();
        best.map(|(by_exact_name, rule)| Permit { by_exact_name, rule }).ok_or_else(|| Refusal::Unlisted(target.rule()))
    }

    /// Checks an address that `target` resolved to. `own` holds this machine's addresses.
    pub fn check_address(
        &self,
        target: &Target,
        permit: Permit,
        address: IpAddr,
        own: &[IpAddr],
    ) -> Result<(), Refusal> {
        let literal = Target { host: Host::Address(address.to_canonical()), port: target.port };
        self.check_blocks(&literal.host, Some(target.port))?;
        match classify(address, own) {
            _ if self.allowing(&literal).any(|rule| rule.exact().is_some()) => Ok(()),
            AddressClass::Local => Err(Refusal::Local(literal)),
            AddressClass::Private if !permit.by_exact_name && !self.private => {
                Err(Refusal::Private { address, rule: target.rule() })
            }
            AddressClass::Private | AddressClass::Public => Ok(()),
        }
    }

    /// Parses a rule for `ralph-box allow`. It fails if adding the rule to the running box would allow nothing.
    pub fn admit(&self, text: &str) -> Result<HostPattern, AllowError> {
        let rule: HostPattern = text.parse().map_err(AllowError::Malformed)?;
        if let Some(ceiling) = self.ceilings.iter().find(|ceiling| !ceiling.hosts.iter().any(|host| host.covers(&rule)))
        {
            return Err(AllowError::Refused(rule.to_string(), Refusal::Ceiling(ceiling.origin)));
        }
        let host = rule.exact().cloned().unwrap_or(Host::Name(rule.to_string()));
        if host.is_loopback() {
            return Err(AllowError::Loopback(rule.port));
        }
        let verdicts = rule.ports().iter().map(|&port| self.check(&Target { host: host.clone(), port }));
        let blocks: Option<Vec<_>> =
            verdicts.map(|verdict| verdict.err().filter(|why| !matches!(why, Refusal::Unlisted(_)))).collect();
        match blocks.into_iter().flatten().next() {
            Some(refusal) => Err(AllowError::Refused(rule.to_string(), refusal)),
            None => Ok(rule),
        }
    }

    /// Whether the proxy must inspect the requests to any host, for which it needs a CA.
    pub fn inspects_any(&self) -> bool {
        !self.credentials.is_empty() || !self.rules.is_empty() || self.push.is_some() || self.meter.is_some()
    }

    /// Whether the proxy must inspect the requests to `target`, and so intercept its TLS.
    pub fn inspects(&self, target: &Target) -> bool {
        self.may_push_to(target)
            || self.has_rules_for(target)
            || self.credentials.iter().any(|secret| secret.is_for(target))
            || self.meter_for(target).is_some()
    }

    /// Whether the push guard needs to see the requests to `target`.
    pub fn may_push_to(&self, target: &Target) -> bool {
        let mut rules = self.allow.iter().enumerate().filter(|(index, _)| !self.without_git.contains(index));
        self.push.as_ref().is_some_and(|guard| guard.names(target) || rules.any(|(_, rule)| rule.opens(target)))
    }

    pub fn meter_for(&self, target: &Target) -> Option<Meter> {
        let is_alias = |model: &HostPattern| {
            target.host.is_loopback()
                && model.exact().is_some_and(Host::is_loopback)
                && model.ports().contains(&target.port)
        };
        self.meter.filter(|_| self.models.iter().any(|model| model.opens(target) || is_alias(model)))
    }

    pub fn reaches_a_model(&self) -> bool {
        self.models.iter().any(|model| self.allow.iter().any(|rule| rule.covers(model) || model.covers(rule)))
    }

    pub fn has_rules_for(&self, target: &Target) -> bool {
        self.rules.iter().any(|rule| rule.governs(target))
    }

    /// Returns the ports on which `host` is allowed.
    pub fn ports(&self, host: &Host) -> Result<BTreeSet<u16>, Refusal> {
        self.check_blocks(host, None)?;
        let listed = self.allow.iter().filter(|rule| rule.matches(host)).flat_map(|rule| rule.ports());
        let ports: BTreeSet<u16> =
            listed.copied().filter(|&port| self.check(&Target { host: host.clone(), port }).is_ok()).collect();
        if ports.is_empty() {
            self.check(&Target { host: host.clone(), port: 443 })?;
        }
        Ok(ports)
    }

    /// Returns the IPv4 loopback addresses that have an exact allow rule. Programs connect to these without a proxy.
    pub fn loopback(&self) -> BTreeSet<SocketAddr> {
        let listed = self.allow.iter().filter_map(|rule| match rule.exact()? {
            Host::Address(IpAddr::V4(address)) if address.is_loopback() => Some((*address, rule.ports())),
            _ => None,
        });
        let listed =
            listed.flat_map(|(address, ports)| ports.iter().map(move |&port| SocketAddr::from((address, port))));
        listed
            .filter(|listed| self.check(&Target { host: Host::Address(listed.ip()), port: listed.port() }).is_ok())
            .collect()
    }

    /// Describes a rule of the user's that works only if the proxy carries the connections to [`Self::loopback`].
    pub fn needs_to_read_loopback(&self) -> Option<&'static str> {
        self.loopback().into_iter().find_map(|address| {
            let target = Target { host: Host::Address(address.ip()), port: address.port() };
            if self.has_rules_for(&target) {
                Some("a request rule for a port of this machine")
            } else if self.credentials.iter().any(|secret| secret.origin.is_user() && secret.is_for(&target)) {
                Some("a secret for a port of this machine")
            } else if self.meter_for(&target).is_some_and(|meter| meter.most.is_some()) {
                Some("--max-tokens for a model on this machine")
            } else {
                self.push.as_ref().map(|_| "--host-port together with [git]")
            }
        })
    }

    fn allowing(&self, target: &Target) -> impl Iterator<Item = &HostPattern> {
        self.allow.iter().filter(|rule| rule.opens(target))
    }

    fn check_ceilings(&self, target: &Target) -> Result<(), Refusal> {
        let exceeded = self.ceilings.iter().find(|ceiling| !ceiling.hosts.iter().any(|rule| rule.opens(target)));
        exceeded.map_or(Ok(()), |ceiling| Err(Refusal::Ceiling(ceiling.origin)))
    }

    /// Checks the block rules. One without a port blocks every port.
    fn check_blocks(&self, host: &Host, port: Option<u16>) -> Result<(), Refusal> {
        let holds = |range: &IpNet| matches!(host, Host::Address(address) if range.contains(address));
        if let Some((range, origin)) = self.block_ranges.iter().find(|(range, _)| holds(range)) {
            return Err(Refusal::BlockedIn { origin: *origin, rule: range.to_string(), reason: None });
        }
        match self.block.iter().find(|(rule, _)| rule.closes(host, port)) {
            None => Ok(()),
            Some((rule, Origin::FLAG)) => Err(Refusal::Blocked(rule.clone())),
            Some((rule, origin)) => {
                let reason = self.reasons.iter().find(|(named, _)| named == rule).map(|(_, reason)| reason.clone());
                Err(Refusal::BlockedIn { origin: *origin, rule: rule.to_string(), reason })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(allow: &str, block: &str, target: &str, address: &str) -> bool {
        let patterns = |text: &str| text.split_whitespace().map(|rule| rule.parse().unwrap()).collect::<Vec<_>>();
        let block = patterns(block).into_iter().map(|rule| (rule, Origin::FLAG)).collect();
        let network = Network { allow: patterns(allow), block, ..Network::default() };
        let target = Target::parse(target, Some(443)).unwrap();
        let check_address = |permit| network.check_address(&target, permit, address.parse().unwrap(), &[]);
        network.check(&target).and_then(check_address).is_ok()
    }

    #[test]
    fn names_and_ports_are_enforced_and_a_block_wins() {
        for (allow, block, target, expected) in [
            ("", "", "a.test", false),
            ("a.test", "", "a.test", true),
            ("a.test", "", "a.test:80", true),
            ("a.test", "", "a.test:22", false),
            ("a.test:22", "", "a.test:22", true),
            ("a.test:22", "", "a.test", false),
            ("*", "", "a.test", true),
            ("a.test:*", "", "a.test:22", true),
            ("a.test", "*.test", "a.test", false),
            ("a.test:22", "a.test", "a.test:22", false),
            ("a.test", "a.test:80", "a.test", true),
            ("a.test", "203.0.113.1", "a.test", false),
        ] {
            assert_eq!(allowed(allow, block, target, "203.0.113.1"), expected, "{allow} / {block} / {target}");
        }
    }

    #[test]
    fn local_addresses_need_listing_and_private_ones_an_exact_name() {
        for (allow, address, expected) in [
            ("a.test", "127.0.0.1", false),
            ("a.test *", "169.254.169.254", false),
            ("a.test 127.0.0.1", "127.0.0.1", true),
            ("a.test 127.0.0.1:22", "127.0.0.1", false),
            ("a.test", "::ffff:127.0.0.1", false),
            ("a.test", "10.0.0.1", true),
            ("*.test", "10.0.0.1", false),
            ("*", "10.0.0.1", false),
            ("*.test 10.0.0.1", "10.0.0.1", true),
        ] {
            assert_eq!(allowed(allow, "", "a.test", address), expected, "{allow} / {address}");
        }
    }
}
