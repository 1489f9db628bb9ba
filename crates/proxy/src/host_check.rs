//! Decides whether the box may reach a host. The rules themselves are in [`policy::Network`].
//!
//! Before a connection is made, its name and each of its addresses are checked. Servers that share an address choose
//! the site by the name in the TLS ClientHello or in the `Host` header, so those must then name the same host.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hyper::{Request, header};
use policy::{Host, Network, Refusal, Target};

use crate::client_hello::ClientHello;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("refused {0}{1}")]
    Refused(Target, Refusal),
    #[error("cannot reach {0}: {1}; check the name and your own connection")]
    Unreachable(Target, io::Error),
}

/// Checks `target`'s name, resolves it, and returns the addresses that pass the check too. A refused name is never
/// resolved, since the DNS query itself could carry data out.
pub async fn checked_addresses(
    network: &Network,
    target: &Target,
    resolve: impl AsyncFnOnce(String) -> io::Result<Vec<IpAddr>>,
    own_addresses: impl FnOnce() -> io::Result<Vec<IpAddr>>,
) -> Result<Vec<SocketAddr>, ConnectError> {
    let refused = |refusal| ConnectError::Refused(target.clone(), refusal);
    let unreachable = |cause| ConnectError::Unreachable(target.clone(), cause);
    let permit = network.check(target).map_err(refused)?;
    let addresses = match &target.host {
        Host::Name(name) => resolve(name.clone()).await.map_err(unreachable)?,
        // A server that listens on `localhost` may have bound only `::1`, so that is tried too if it is allowed.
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

/// This machine's addresses. They are read for each connection, because a laptop may change networks during a run.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.collect())
}

/// If a tunnel's ClientHello does not fit `host`, says what is wrong with it.
pub fn client_hello_problem(hello: &ClientHello, host: &Host) -> Option<String> {
    match (hello, host) {
        (ClientHello::NotTls, _) | (ClientHello::Valid { name: None, .. }, Host::Address(_)) => None,
        (ClientHello::Valid { name: Some(named), .. }, _) => {
            (!named.is_same_as(host)).then(|| format!("names {named}"))
        }
        (ClientHello::Valid { name: None, .. }, Host::Name(_)) => Some("names no host".into()),
        (ClientHello::Malformed, _) => Some("is malformed".into()),
    }
}

/// Finds a host other than `target`'s in an intercepted request's URL or `Host` headers. A server that followed it
/// would pass the request, and the secret in it, to another site.
pub fn other_host_named<'a, B>(request: &'a Request<B>, target: &Target) -> Option<&'a str> {
    let in_headers = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let mut named = in_headers.chain(request.uri().authority().map(|authority| authority.as_str()));
    named.find(|named| {
        Target::parse(named, Some(target.port)).ok().is_none_or(|named| !named.host.is_same_as(&target.host))
    })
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
