//! Opens every connection out of the box: it has `host_check` judge the target, connects to it, and reports the outcome
//! to the launcher. It also holds the state that all connections share: the policy with its secrets, and the CA.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use policy::{Host, HostPattern, Network, Secret, Target};
use tokio::net::TcpStream;

use crate::ca::Ca;
use crate::dial::dial;
use crate::host_check::{ConnectError, checked_addresses, own_addresses};
use crate::launcher::{Launcher, cut};
use crate::messages::{HostRules, Report};
use crate::own_credential::OwnCredentials;
use crate::questions::Questions;
use crate::renewal::Renewals;
use crate::server_stream::{Peer, ServerStream};
use crate::upstream::UpstreamProxies;
use crate::usage::{ApiError, Tokens, Usage};

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// Limits a lookup when there is an upstream proxy. On such a network, this machine's resolver may never answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a connection will carry, which decides how an upstream proxy is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    /// Any bytes. An upstream proxy is asked for a tunnel with CONNECT.
    Tunnel,
    /// One plain HTTP request. An upstream proxy gets it directly, with no tunnel.
    Request,
}

pub struct Connector {
    network: Mutex<Arc<Network>>,
    usage: Mutex<Usage>,
    /// The tokens that have been counted for each result that was fetched from a model's host, by its path.
    fetched: Mutex<HashMap<String, Tokens>>,
    upstream: UpstreamProxies,
    pub ca: Option<Ca>,
    pub renewals: Renewals,
    pub own_credentials: Arc<OwnCredentials>,
    pub questions: Questions,
    pub launcher: Arc<Launcher>,
    pub answers_as_srt: bool,
}

impl Connector {
    pub fn new(
        network: Network,
        ca: Option<Ca>,
        renewals: Renewals,
        own_credentials: Arc<OwnCredentials>,
        questions: Questions,
        launcher: Arc<Launcher>,
        answers_as_srt: bool,
    ) -> Self {
        let (upstream, network) = (UpstreamProxies::new(&network.upstream), Mutex::new(Arc::new(network)));
        Self {
            network,
            usage: Mutex::default(),
            fetched: Mutex::default(),
            upstream,
            ca,
            renewals,
            own_credentials,
            questions,
            launcher,
            answers_as_srt,
        }
    }

    pub fn network(&self) -> Arc<Network> {
        lock(&self.network).clone()
    }

    /// Adds an allow rule during the run. Block rules and ceilings still override it.
    pub fn allow(&self, rule: HostPattern) {
        self.own_credentials.lift(&rule);
        Arc::make_mut(&mut lock(&self.network)).allow.push(rule);
        self.questions.note_new_rule();
        self.launcher.report(&Report::Done(Ok(())));
    }

    pub fn replace_hosts(&self, hosts: HostRules) {
        hosts.put_in(Arc::make_mut(&mut lock(&self.network)));
        self.launcher.report(&Report::Done(Ok(())));
    }

    pub fn replace_secret(&self, name: &str, value: &str) {
        let mut network = lock(&self.network);
        let named = Arc::make_mut(&mut network).credentials.iter_mut().filter(|credential| credential.name == name);
        named.for_each(|credential| credential.value = Secret::new(value.as_bytes()));
    }

    pub fn update_usage(&self, change: impl FnOnce(&mut Usage)) {
        let mut usage = lock(&self.usage);
        change(&mut usage);
        self.launcher.report(&Report::Usage(*usage));
    }

    /// Notes that the result at `path` has used `tokens`, and returns how many had been counted for it before.
    pub fn note_fetched(&self, path: &str, tokens: Tokens) -> Tokens {
        let mut fetched = lock(&self.fetched);
        let counted = fetched.entry(cut(path)).or_default();
        std::mem::replace(counted, counted.combine(tokens, u64::max))
    }

    /// Returns `None` if the box has no token budget.
    pub fn is_out_of_tokens(&self) -> Option<bool> {
        self.network().meter?.is_spent(lock(&self.usage).tokens.total)
    }

    pub async fn connect(&self, target: &Target, payload: Payload) -> Result<ServerStream, ConnectError> {
        self.questions.wait(self, target).await;
        let network = self.network();
        let timed_out = |_| Err(ConnectError::Unreachable(target.clone(), io::ErrorKind::TimedOut.into()));
        match tokio::time::timeout(
            DIAL_TIMEOUT,
            check_and_dial(&network, &self.upstream, target, payload, |name| self.launcher.look_up(name)),
        )
        .await
        .unwrap_or_else(timed_out)
        {
            Ok((stream, peer)) => {
                let rule = network.check(target).ok().map(|permit| network.allow[permit.rule].to_string());
                self.launcher.report(&Report::Connected { target: target.clone(), rule });
                Ok(ServerStream::new(stream, target.clone(), peer, self.launcher.clone()))
            }
            Err(ConnectError::Refused(target, refusal)) => {
                self.report_refusal(&target.host, Some(target.port), &refusal);
                Err(ConnectError::Refused(target, refusal))
            }
            Err(failure) => Err(self.report_unreachable(target, failure)),
        }
    }

    /// Reports a refusal. The launcher prints `why` directly after the host, so it starts with `:` or `;`.
    pub fn report_refusal(&self, host: &Host, port: Option<u16>, why: impl Display) {
        self.launcher.report(&Report::Refused { host: host.clone(), port, why: cut(why) });
    }

    /// Reports that `target` could not be reached, and returns the error.
    pub fn report_unreachable(&self, target: &Target, failure: ConnectError) -> ConnectError {
        self.launcher.report(&Report::Unreachable { target: target.clone(), why: cut(&failure) });
        if self.network().meter_for(target).is_some() {
            self.update_usage(|usage| usage.api_error = Some(ApiError::Unreachable));
        }
        failure
    }

    /// Reports any other problem. The launcher prints each distinct one only once.
    pub fn report_notice(&self, problem: impl Display) {
        self.launcher.report(&Report::Notice(cut(problem)));
    }
}

/// Checks `target` and connects to it, directly or through the upstream proxy.
pub async fn check_and_dial<F: Future<Output = io::Result<Vec<IpAddr>>>>(
    network: &Network,
    upstream: &UpstreamProxies,
    target: &Target,
    payload: Payload,
    look_up: impl Fn(String) -> F + Copy,
) -> Result<(TcpStream, Peer), ConnectError> {
    let unreachable = |cause| ConnectError::Unreachable(target.clone(), cause);
    let Some(proxy) = upstream.proxy_for(target) else {
        let addresses = checked_addresses(network, target, async |name| look_up(name).await, own_addresses).await?;
        return dial(addresses).await.map(|stream| (stream, Peer::Server)).map_err(unreachable);
    };
    // The upstream proxy resolves the name itself. But if it resolves here too, its addresses must pass the check.
    let if_known = async |name| {
        Ok(tokio::time::timeout(RESOLVE_TIMEOUT, look_up(name)).await.ok().and_then(Result::ok).unwrap_or_default())
    };
    checked_addresses(network, target, if_known, own_addresses).await?;
    let stream = proxy.dial(async |name| look_up(name).await).await.map_err(unreachable)?;
    match payload {
        Payload::Tunnel => proxy.tunnel(stream, target).await.map(|stream| (stream, Peer::Server)).map_err(unreachable),
        Payload::Request => Ok((stream, Peer::UpstreamProxy { credentials: proxy.credentials })),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
