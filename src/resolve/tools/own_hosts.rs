//! The names and addresses that mean the box itself, for which a program must not use the proxy.

use std::io::Read;
use std::net::IpAddr;

use policy::{Host, Network};

pub const ALWAYS: [&str; 4] = ["localhost", "127.0.0.1", "::1", "0.0.0.0"];
/// People list their own names first. Some add a hundred thousand after those, to block advertisements.
const MAX_HOSTS_FILE_BYTES: u64 = 16 << 10;
const MAX_NAMES: usize = 30;

pub struct OwnHosts {
    /// The machine's name, and the others that its /etc/hosts has for the loopback.
    names: Vec<String>,
    addresses: Vec<String>,
    /// The names that would take an allowed host from the proxy, as `NO_PROXY` also matches the ends of names.
    ambiguous: Vec<String>,
}

impl OwnHosts {
    pub fn find(network: &Network) -> Self {
        let mut text = Vec::new();
        let _ =
            std::fs::File::open("/etc/hosts").and_then(|file| file.take(MAX_HOSTS_FILE_BYTES).read_to_end(&mut text));
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self::parse(&machine, &String::from_utf8_lossy(&text), network)
    }

    fn parse(machine: &str, text: &str, network: &Network) -> Self {
        let (mut names, mut addresses) = (vec![machine.to_owned()], Vec::new());
        // A name that a rule allows is left to the proxy, which says what flag reaches the host's own server.
        let is_free = |name: &&str| matches!(name.parse(), Ok(host @ Host::Name(_)) if !network.allow.iter().any(|rule| rule.matches(&host)));
        for line in text.lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            if let Some(address) = words.next().filter(|word| word.parse().is_ok_and(|it: IpAddr| it.is_loopback())) {
                addresses.push(address.to_owned());
                names.extend(words.filter(is_free).map(String::from));
            }
        }
        for list in [&mut names, &mut addresses] {
            let mut seen = std::collections::HashSet::from(ALWAYS.map(String::from));
            list.retain(|entry| seen.insert(entry.clone()));
            list.truncate(MAX_NAMES);
        }
        let allowed: Vec<String> = network.allow.iter().map(|rule| format!(".{rule}:")).collect();
        let is_end_of_allowed = |name: &&String| allowed.iter().any(|rule| rule.contains(&format!(".{name}:")));
        Self { ambiguous: names.iter().filter(is_end_of_allowed).cloned().collect(), names, addresses }
    }

    /// The value for `NO_PROXY`.
    pub fn list(&self) -> String {
        let others = self.addresses.iter().chain(self.names.iter().filter(|name| !self.ambiguous.contains(name)));
        ALWAYS.into_iter().chain(others.map(String::as_str)).collect::<Vec<_>>().join(",")
    }

    /// The text for the box's /etc/hosts.
    pub fn hosts_file(&self) -> String {
        format!("127.0.0.1 localhost {}\n::1 localhost ip6-localhost\n", self.names.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_loopbacks_names_count_and_none_hides_an_allowed_host() {
        let text =
            "127.0.0.1 localhost app.test # x.test\r\n127.0.1.1\tdev api.example.com\n10.0.0.1 nas\n0.0.0.0 ads.test";
        let allow = ["api.example.com", "web.dev"].map(|rule| rule.parse().unwrap()).into();
        let own = OwnHosts::parse("dev", text, &Network { allow, ..Network::default() });
        assert_eq!(own.list(), "localhost,127.0.0.1,::1,0.0.0.0,127.0.1.1,app.test");
        assert!(own.hosts_file().starts_with("127.0.0.1 localhost dev app.test\n"));
    }
}
