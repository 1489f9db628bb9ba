//! Judges a target by the policy, connects to it, and reports that to the launcher. Every connection that the box
//! gets is made here.

use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::header::HeaderValue;
use policy::{Host, HostPattern, Network, Target, Usage};
use tokio::net::TcpStream;

use crate::ca::Ca;
use crate::dial::{Failure, checked_addresses, dial, own_addresses};
use crate::launcher::{Launcher, cut};
use crate::link::Link;
use crate::messages::Report;
use crate::upstream::UpstreamProxy;

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind an upstream proxy, this machine's resolver may never answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a connection is to carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Tunnel,
    /// One plain request, which an upstream proxy takes as it is.
    Request,
}

pub struct Connector {
    network: Mutex<Arc<Network>>,
    usage: Mutex<Usage>,
    upstream: UpstreamProxy,
    pub ca: Option<Ca>,
    pub launcher: Arc<Launcher>,
}

impl Connector {
    pub fn new(network: Network, ca: Option<Ca>, launcher: Arc<Launcher>) -> Self {
        let (upstream, network) = (UpstreamProxy::new(&network.upstream), Mutex::new(Arc::new(network)));
        Self { network, usage: Mutex::default(), upstream, ca, launcher }
    }

    pub fn network(&self) -> Arc<Network> {
        lock(&self.network).clone()
    }

    /// Blocks and ceilings still hold against the new rule.
    pub fn allow(&self, rule: HostPattern) {
        Arc::make_mut(&mut lock(&self.network)).allow.push(rule);
    }

    pub fn note_usage(&self, change: impl FnOnce(&mut Usage)) {
        let mut usage = lock(&self.usage);
        change(&mut usage);
        self.launcher.report(&Report::Usage(*usage));
    }

    /// `None` if the box has no budget of tokens.
    pub fn is_out_of_tokens(&self) -> Option<bool> {
        self.network().meter?.is_spent(*lock(&self.usage))
    }

    pub async fn connect(&self, target: &Target, payload: Payload) -> Result<Link, Failure> {
        let network = self.network();
        let timed_out = |_| Err(Failure::Unreachable(target.clone(), io::ErrorKind::TimedOut.into()));
        match tokio::time::timeout(DIAL_TIMEOUT, self.reach(&network, target, payload)).await.unwrap_or_else(timed_out)
        {
            Ok((stream, through)) => {
                let rule = network.check(target).ok().map(|permit| network.allow[permit.rule].to_string());
                self.launcher.report(&Report::Connected { target: target.clone(), rule });
                Ok(Link::new(stream, target.clone(), through, self.launcher.clone()))
            }
            Err(Failure::Refused(target, refusal)) => {
                self.refuse(&target.host, Some(target.port), &refusal);
                Err(Failure::Refused(target, refusal))
            }
            Err(failure) => Err(self.give_up(target, failure)),
        }
    }

    /// If the stream leads to the upstream proxy itself, this also returns the credentials that it wants.
    async fn reach(
        &self,
        network: &Network,
        target: &Target,
        payload: Payload,
    ) -> Result<(TcpStream, Option<Option<HeaderValue>>), Failure> {
        let unreachable = |cause| Failure::Unreachable(target.clone(), cause);
        let look_up = |name| self.launcher.look_up(name);
        let Some(proxy) = self.upstream.proxy_for(target) else {
            let addresses = checked_addresses(network, target, look_up, own_addresses).await?;
            return dial(addresses).await.map(|stream| (stream, None)).map_err(unreachable);
        };
        // The upstream proxy resolves the name for itself. Any addresses that we can find must pass all the same.
        let if_known = async |name| {
            Ok(tokio::time::timeout(RESOLVE_TIMEOUT, look_up(name)).await.ok().and_then(Result::ok).unwrap_or_default())
        };
        checked_addresses(network, target, if_known, own_addresses).await?;
        let stream = proxy.dial(look_up).await.map_err(unreachable)?;
        match payload {
            Payload::Tunnel => proxy.tunnel(stream, target).await.map(|stream| (stream, None)).map_err(unreachable),
            Payload::Request => Ok((stream, Some(proxy.credentials))),
        }
    }

    /// `why` is worded to follow the name.
    pub fn refuse(&self, host: &Host, port: Option<u16>, why: impl Display) {
        self.launcher.report(&Report::Refused { host: host.clone(), port, why: cut(why) });
    }

    pub fn give_up(&self, target: &Target, failure: Failure) -> Failure {
        self.launcher.report(&Report::Unreachable { target: target.clone(), why: cut(&failure) });
        failure
    }

    /// The launcher prints a problem the first time that it comes up.
    pub fn tell(&self, problem: impl Display) {
        self.launcher.report(&Report::Notice(cut(problem)));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
