//! Whether a rule may be added to a running box, by `ralph-box allow`.

use std::str::FromStr;

use super::{Host, HostPattern, Network, Refusal, Target};

#[derive(Debug, thiserror::Error)]
pub enum Inadmissible {
    #[error("{0}")]
    Malformed(<HostPattern as FromStr>::Err),
    #[error("refused {0}{1}")]
    Refused(String, Refusal),
    #[error("a port of this machine opens only at a start; add: --host-port {}", .0.map_or("PORT".into(), |port| port.to_string()))]
    Loopback(Option<u16>),
}

impl Network {
    /// The rule in `text`, unless it could open nothing.
    pub fn admit(&self, text: &str) -> Result<HostPattern, Inadmissible> {
        let rule: HostPattern = text.parse().map_err(Inadmissible::Malformed)?;
        if let Some(ceiling) = self.ceilings.iter().find(|ceiling| !ceiling.hosts.iter().any(|host| host.covers(&rule)))
        {
            return Err(Inadmissible::Refused(rule.to_string(), Refusal::Ceiling(ceiling.origin)));
        }
        let host = rule.exact().cloned().unwrap_or(Host::Name(rule.to_string()));
        if host.is_loopback() {
            return Err(Inadmissible::Loopback(rule.port));
        }
        let verdicts = rule.ports().iter().map(|&port| self.check(&Target { host: host.clone(), port }));
        let blocks: Option<Vec<_>> =
            verdicts.map(|verdict| verdict.err().filter(|why| !matches!(why, Refusal::Unlisted(_)))).collect();
        match blocks.into_iter().flatten().next() {
            Some(refusal) => Err(Inadmissible::Refused(rule.to_string(), refusal)),
            None => Ok(rule),
        }
    }
}
