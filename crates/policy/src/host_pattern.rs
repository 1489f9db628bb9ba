//! Parses hosts and the patterns that match them. A host is parsed only once, so the value that is checked is also the
//! value that is resolved and connected to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

/// The ports that an allow rule without a port applies to.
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
    /// A domain name in lower-case ASCII, without a trailing dot.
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
    /// Whether this name may be used on a connection to `other`. `localhost` may be used for any loopback host.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self == other || (self.to_string() == "localhost" && other.is_loopback())
    }

    /// Whether the host is known to be this machine without resolving it.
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

/// The destination of a connection, as the box asked for it.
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

    /// Returns the shortest allow rule that matches this target.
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
    /// Whether the port was written as `:*`.
    every_port: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Hosts {
    Any,
    Subdomains(String),
    Exact(Host),
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Exact(exact), _) => exact == host,
            (Hosts::Subdomains(parent), Host::Name(name)) => {
                name.strip_suffix(parent).is_some_and(|own| own.ends_with('.'))
            }
            (Hosts::Subdomains(_), Host::Address(_)) => false,
        }
    }

    pub fn exact(&self) -> Option<&Host> {
        if let Hosts::Exact(host) = &self.hosts { Some(host) } else { None }
    }

    /// Whether this pattern, used as an allow rule, allows `target`.
    pub fn opens(&self, target: &Target) -> bool {
        self.matches(&target.host) && (self.every_port || self.ports().contains(&target.port))
    }

    /// Whether this pattern applies when used as a restriction. Without a port, it then applies to every port.
    pub fn closes(&self, host: &Host, port: Option<u16>) -> bool {
        self.matches(host) && (self.port.is_none() || self.port == port)
    }

    pub fn is_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    /// Whether anyone could register a host that matches, as with `*` or `*.com`.
    pub fn is_open_to_all(&self) -> bool {
        let is_public =
            |name: &str| !name.contains('.') && !["test", "internal", "local", "corp", "lan"].contains(&name);
        self.is_any_host() || matches!(&self.hosts, Hosts::Subdomains(parent) if is_public(parent))
    }

    /// Whether it allows a port other than 80 and 443, which ssh might use.
    pub fn is_beyond_web(&self) -> bool {
        self.every_port || self.port.is_some_and(|port| !WEB_PORTS.contains(&port))
    }

    /// Whether it allows everything that `other` allows.
    pub fn covers(&self, other: &Self) -> bool {
        let hosts = match &other.hosts {
            Hosts::Exact(host) => self.matches(host),
            Hosts::Subdomains(parent) => self.matches(&Host::Name(format!("*.{parent}"))),
            Hosts::Any => self.hosts == Hosts::Any,
        };
        hosts && (self.every_port || !other.every_port && other.ports().iter().all(|port| self.ports().contains(port)))
    }

    /// Returns the ports that get a listener, for programs that ignore the proxy. `:*` gives only the web ports.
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
            Some(Ok(Host::Name(parent))) => Hosts::Subdomains(parent),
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
            Hosts::Subdomains(parent) => write!(out, "*.{parent}")?,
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
