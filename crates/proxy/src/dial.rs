//! From a target to a connection: its addresses, each checked, and the first that answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use policy::{Host, Network, Refusal, Target};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// How long an address has before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("refused {0}{1}")]
    Refused(Target, Refusal),
    #[error("cannot reach {0}: {1}; check the name and your own connection")]
    Unreachable(Target, io::Error),
}

/// The addresses that may be dialled for `target`. A refused name is never resolved, since the query itself could
/// carry data out.
pub async fn checked_addresses(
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
        // A server that listens on `localhost` may have taken only the other. Each is checked by itself.
        Host::Address(address) if *address == Ipv4Addr::LOCALHOST => vec![*address, Ipv6Addr::LOCALHOST.into()],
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

/// Read for each connection, because a laptop changes networks during a run.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.collect())
}

/// Takes the first address that answers, so that a dead IPv6 route costs little.
pub async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    /// More attempts at once would take more than a connection's share of the descriptors.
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
