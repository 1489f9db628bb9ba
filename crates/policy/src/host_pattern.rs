//! Hosts, parsed once: the value that is matched is the value that is resolved and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

/// The ports of a rule that names none.
pub const WEB_PORTS: [u16; 2] = [443, 80];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    #[error("that is a URL; write its host alone: {0}")]
    Url(String),
    #[error("that is not a host; write it like example.com, *.example.com, example.com:22 or [2001:db8::1]")]
    Malformed,
    #[error("a port is a number from 1 to 65535; write it like example.com:22")]
    Port,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Host {
    /// In lower-case ASCII, with no final dot.
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address = inner.parse::<Ipv6Addr>().map_err(|_| HostError::Malformed)?;
            return Ok(Self::Address(address.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        let ascii = idna::domain_to_ascii(text).map_err(|_| HostError::Malformed)?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
        };
        // The system's resolver would read 127.1 or 0x7f000001 as an address.
        let is_number = |label: &str| match label.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|b| b.is_ascii_hexdigit()),
            None => label.bytes().all(|b| b.is_ascii_digit()),
        };
        if name.len() > 253 || !name.split('.').all(is_label) || name.rsplit('.').next().is_some_and(is_number) {
            return Err(HostError::Malformed);
        }
        Ok(Self::Name(name.to_owned()))
    }
}

impl Host {
    /// Programs dial 127.0.0.1 for `localhost`, and go on to call it by that name.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self == other || (self.to_string() == "localhost" && other.is_loopback())
    }

    /// Whether it means this machine by its very spelling.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name.rsplit('.').next() == Some("localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => out.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(out, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
        }
    }
}

/// Where a connection is meant to go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, HostError> {
        let (host, port) = split_port(authority)?;
        Ok(Self { host: host.parse()?, port: port.or(default_port).ok_or(HostError::Port)? })
    }

    /// The shortest rule that matches it.
    pub fn rule(&self) -> String {
        if WEB_PORTS.contains(&self.port) { self.host.to_string() } else { self.to_string() }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPattern {
    hosts: Hosts,
    pub port: Option<u16>,
    /// Written as `:*`.
    every_port: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Hosts {
    Any,
    Beneath(String),
    Exact(Host),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Exact(exact), _) => exact == host,
            (Hosts::Beneath(parent), Host::Name(name)) => {
                name.strip_suffix(parent).is_some_and(|own| own.ends_with('.'))
            }
            (Hosts::Beneath(_), Host::Address(_)) => false,
        }
    }

    pub fn exact(&self) -> Option<&Host> {
        if let Hosts::Exact(host) = &self.hosts { Some(host) } else { None }
    }

    /// Whether it opens `target` as an allow rule.
    pub fn opens(&self, target: &Target) -> bool {
        self.matches(&target.host) && (self.every_port || self.ports().contains(&target.port))
    }

    /// Whether it applies as a restriction, which with no port of its own covers every port.
    pub fn closes(&self, host: &Host, port: Option<u16>) -> bool {
        self.matches(host) && (self.port.is_none() || self.port == port)
    }

    pub fn is_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    /// Whether anyone can get a host that it covers: `*`, or all beneath a top-level name.
    pub fn is_open_to_all(&self) -> bool {
        let is_public =
            |name: &str| !name.contains('.') && !["test", "internal", "local", "corp", "lan"].contains(&name);
        self.is_any_host() || matches!(&self.hosts, Hosts::Beneath(parent) if is_public(parent))
    }

    /// Whether it opens a port that ssh may be on.
    pub fn is_beyond_web(&self) -> bool {
        self.every_port || self.port.is_some_and(|port| !WEB_PORTS.contains(&port))
    }

    /// Whether it opens all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let hosts = match &other.hosts {
            Hosts::Exact(host) => self.matches(host),
            Hosts::Beneath(parent) => self.matches(&Host::Name(format!("*.{parent}"))),
            Hosts::Any => self.hosts == Hosts::Any,
        };
        hosts && (self.every_port || !other.every_port && other.ports().iter().all(|port| self.ports().contains(port)))
    }

    /// The ports that it opens to programs that ignore the proxy, each of which takes a listener.
    pub fn ports(&self) -> &[u16] {
        if self.port.is_some() { self.port.as_slice() } else { &WEB_PORTS }
    }
}

impl FromStr for HostPattern {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if text.contains('/') {
            let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
            let authority = rest.split(['/', '?', '#']).next().and_then(|first| first.rsplit('@').next());
            return Err(match authority.map(str::parse::<Self>) {
                // 10.0.0.0/8 is a range, not a URL.
                Some(Ok(pattern)) if rest != text || !matches!(pattern.exact(), Some(Host::Address(_))) => {
                    HostError::Url(pattern.to_string())
                }
                _ => HostError::Malformed,
            });
        }
        let every_port = text.ends_with(":*");
        let (host, port) = text.strip_suffix(":*").map_or_else(|| split_port(text), |host| Ok((host, None)))?;
        let hosts = match host.strip_prefix("*.").map(str::parse) {
            None if host == "*" => Hosts::Any,
            None => Hosts::Exact(host.parse()?),
            Some(Ok(Host::Name(parent))) => Hosts::Beneath(parent),
            Some(_) => return Err(HostError::Malformed),
        };
        Ok(Self { hosts, port, every_port })
    }
}

impl From<Target> for HostPattern {
    fn from(target: Target) -> Self {
        Self { hosts: Hosts::Exact(target.host), port: Some(target.port), every_port: false }
    }
}

impl TryFrom<String> for HostPattern {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

impl Serialize for HostPattern {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => out.write_str("*")?,
            Hosts::Beneath(parent) => write!(out, "*.{parent}")?,
            Hosts::Exact(host) => write!(out, "{host}")?,
        }
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))?;
        out.write_str(if self.every_port { ":*" } else { "" })
    }
}

fn split_port(text: &str) -> Result<(&str, Option<u16>), HostError> {
    match text.rsplit_once(':') {
        Some((host, _)) if host.contains(':') && !host.starts_with('[') => Err(HostError::Malformed),
        Some((host, digits)) if !text.ends_with(']') => {
            let port = digits.parse().ok().filter(|&port| port != 0 && !digits.starts_with('+'));
            Ok((host, Some(port.ok_or(HostError::Port)?)))
        }
        _ => Ok((text, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_host_gives_one_value() {
        for (text, expected) in [
            ("Example.COM.", "example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("example。com", "example.com"),
            ("a_b.example:22", "a_b.example:22"),
            ("*.Example.com", "*.example.com"),
            ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
            ("[2001:DB8::1]", "[2001:db8::1]"),
            ("*:22", "*:22"),
            ("A.b:*", "a.b:*"),
        ] {
            assert_eq!(text.parse::<HostPattern>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn what_a_resolver_might_read_otherwise_is_rejected() {
        let long = "a".repeat(64);
        for text in [
            "",
            ".",
            "a..b",
            ".a",
            "a.b..",
            "a\0.b",
            "a\n.b",
            "a b",
            "a%2eb",
            "u@a.b",
            "127.1",
            "2130706433",
            "0x7f000001",
            "0177.0.0.1",
            "127.0.0.1.",
            "::1",
            "[::1%eth0]",
            "a.*.b",
            "*a.b",
            "*.1.2.3.4",
            "10.0.0.0/8",
            &long,
        ] {
            assert_eq!(text.parse::<HostPattern>(), Err(HostError::Malformed), "{text:?}");
        }
        for text in ["a.b:", "a.b:0", "a.b:65536", "a.b:+1", "a.b:http"] {
            assert_eq!(text.parse::<HostPattern>(), Err(HostError::Port), "{text:?}");
        }
        assert_eq!("https://u@A.b:8/x".parse::<HostPattern>(), Err(HostError::Url("a.b:8".into())));
    }

    #[test]
    fn a_rule_covers_only_what_lies_wholly_within_it() {
        for (outer, inner, expected) in [
            ("*.a.b", "x.a.b:443", true),
            ("*.a.b", "*.x.a.b", true),
            ("*.a.b", "*.a.b", true),
            ("*.a.b", "*.b", false),
            ("*.a.b", "a.b", false),
            ("a.b", "*.a.b", false),
            ("a.b", "*", false),
            ("a.b:443", "a.b", false),
            ("a.b", "a.b:*", false),
            ("*:*", "a.b:22", true),
        ] {
            let covers = outer.parse::<HostPattern>().unwrap().covers(&inner.parse().unwrap());
            assert_eq!(covers, expected, "{outer} {inner}");
        }
    }

    #[test]
    fn a_wildcard_matches_on_label_boundaries() {
        let pattern: HostPattern = "*.example.com".parse().unwrap();
        let hosts = ["a.example.com", "a.b.example.com", "example.com", "aexample.com", "a.example.com.test"];
        assert_eq!(hosts.map(|host| pattern.matches(&host.parse().unwrap())), [true, true, false, false, false]);
    }
}
