//! Checks a target, dials it and tells the user of refusals. Every front end goes through here.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::policy::{Host, Network, Refusal, Target};
use crate::report::{Level, Reporter};

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address has before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// The most different problems that one run prints.
const MOST_NOTICES: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("refused {0}{1}")]
    Refused(Target, Refusal),
    #[error("cannot reach {0}: {1}; check the name and your own connection")]
    Unreachable(Target, io::Error),
}

/// Where the box went, as the rules that would allow it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub reached: BTreeSet<String>,
    pub refusals: u64,
}

pub struct Gate {
    pub network: Network,
    reporter: Arc<Reporter>,
    told: Mutex<HashSet<String>>,
    traffic: Mutex<Traffic>,
}

impl Gate {
    pub fn new(network: Network, reporter: Arc<Reporter>) -> Self {
        Self { network, reporter, told: Mutex::default(), traffic: Mutex::default() }
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub async fn connect(&self, target: &Target) -> Result<TcpStream, Failure> {
        let attempt = async {
            let addresses = checked_addresses(&self.network, target, resolve, own_addresses).await?;
            dial(addresses).await.map_err(|cause| Failure::Unreachable(target.clone(), cause))
        };
        let timed_out = |_| Err(Failure::Unreachable(target.clone(), io::ErrorKind::TimedOut.into()));
        let result = tokio::time::timeout(DIAL_TIMEOUT, attempt).await.unwrap_or_else(timed_out);
        let mut traffic = self.traffic.lock().unwrap_or_else(PoisonError::into_inner);
        traffic.refusals += u64::from(matches!(result, Err(Failure::Refused(..))));
        if result.is_ok() && traffic.reached.len() < 1000 {
            traffic.reached.insert(target.rule());
        }
        match &result {
            Ok(_) => self.reporter.say(Level::Detail, format_args!("connected to {target}")),
            Err(failure) => self.tell(failure),
        }
        result
    }

    /// Prints a problem the first time that it comes up.
    pub fn tell(&self, problem: impl Display) {
        let mut told = self.told.lock().unwrap_or_else(PoisonError::into_inner);
        if told.len() <= MOST_NOTICES && told.insert(problem.to_string()) {
            if told.len() > MOST_NOTICES {
                self.reporter.say(Level::Notice, "more connections were refused or failed; they are not listed");
            } else {
                self.reporter.say(Level::Notice, problem);
            }
        }
    }
}

/// The addresses that may be dialled for `target`. A refused name is never resolved, since the query itself could
/// carry data out.
async fn checked_addresses(
    network: &Network,
    target: &Target,
    resolve: impl AsyncFnOnce(String) -> io::Result<Vec<IpAddr>>,
    own_addresses: impl FnOnce() -> io::Result<Vec<IpAddr>>,
) -> Result<Vec<SocketAddr>, Failure> {
    let refused = |refusal| Failure::Refused(target.clone(), refusal);
    let unreachable = |cause| Failure::Unreachable(target.clone(), cause);
    let permit = network.check(target).map_err(refused)?;
    let addresses = match &target.host {
        Host::Name(name) => resolve(name.clone()).await.map_err(unreachable)?,
        Host::Address(address) => vec![*address],
    };
    let own = own_addresses().map_err(unreachable)?;
    let mut refusal = None;
    let mut allowed = Vec::new();
    for address in addresses {
        match network.check_address(target, permit, address, &own) {
            Ok(()) => allowed.push(SocketAddr::new(address, target.port)),
            Err(reason) => refusal = refusal.or(Some(reason)),
        }
    }
    refusal.filter(|_| allowed.is_empty()).map_or(Ok(allowed), |refusal| Err(refused(refusal)))
}

async fn resolve(name: String) -> io::Result<Vec<IpAddr>> {
    Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
}

/// Read for each connection, because a laptop changes networks during a run.
fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.collect())
}

/// Takes the first address that answers, so that a dead IPv6 route costs little.
async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    /// More attempts at once would take the guards' descriptors.
    const AT_ONCE: usize = 2;
    let (preferred, other): (Vec<SocketAddr>, Vec<_>) =
        addresses.iter().partition(|address| address.is_ipv6() == addresses[0].is_ipv6());
    let mut waiting = (0..addresses.len())
        .flat_map(|turn| [preferred.get(turn), other.get(turn)])
        .flatten()
        .copied()
        .collect::<Vec<_>>()
        .into_iter();
    let mut attempts = JoinSet::new();
    let mut last = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if attempts.len() < AT_ONCE
            && let Some(address) = waiting.next()
        {
            attempts.spawn(TcpStream::connect(address));
        }
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(server)))) => return server.set_nodelay(true).map(|()| server),
            Ok(Some(Ok(Err(cause)))) => last = cause,
            Ok(None) => return Err(last),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The outcome for `target` when only `a.test` is allowed, and whether the resolver was asked.
    async fn outcome(target: &str, answers: &[&str]) -> (Result<Vec<String>, String>, bool) {
        let network = Network { allow: vec!["a.test".parse().unwrap()], ..Network::default() };
        let asked = Cell::new(false);
        let resolve = async |_| {
            asked.set(true);
            Ok(answers.iter().map(|answer| answer.parse().unwrap()).collect())
        };
        let own = || Ok(vec!["203.0.113.7".parse().unwrap()]);
        let result = checked_addresses(&network, &Target::parse(target, None).unwrap(), resolve, own).await;
        (
            result.map(|all| all.iter().map(SocketAddr::to_string).collect()).map_err(|failure| failure.to_string()),
            asked.get(),
        )
    }

    #[tokio::test]
    async fn a_refused_name_is_never_resolved() {
        let refusal = "refused b.test:443; to allow it: --allow b.test".to_owned();
        assert_eq!(outcome("b.test:443", &["203.0.113.1"]).await, (Err(refusal), false));
        assert_eq!(outcome("A.test.:443", &["203.0.113.1"]).await, (Ok(vec!["203.0.113.1:443".into()]), true));
    }

    #[tokio::test]
    async fn only_the_addresses_that_pass_are_dialled() {
        let mixed = ["127.0.0.1", "203.0.113.7", "203.0.113.1", "169.254.169.254"];
        assert_eq!(outcome("a.test:80", &mixed).await.0, Ok(vec!["203.0.113.1:80".into()]));
        assert!(outcome("a.test:80", &mixed[..2]).await.0.unwrap_err().ends_with("--allow 127.0.0.1"));
    }
}
