//! Checks a target, dials it, and keeps the record. Every front end goes through here.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::net::TcpStream;

use super::authority::Authority;
use super::dial::{checked_addresses, dial, own_addresses, resolve};
use super::link::Link;
use super::upstream::Company;
use crate::policy::{Host, HostPattern, Network, Refusal, Target, Usage, tokens};
use crate::report::{Level, Reporter};
use crate::state::log::Log;

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// Behind a company's proxy, this machine's resolver may never answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The most different problems that one run prints.
const MOST_NOTICES: usize = 100;
const MOST_REACHED: usize = 1000;
const MOST_REFUSED: usize = 10;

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
    /// The notices of the latest different refusals, oldest first.
    pub refused: Vec<String>,
    pub usage: Usage,
}

impl Traffic {
    /// `notices` are those of `count` refusals that came after ours.
    pub fn add_refusals(&mut self, count: u64, notices: &[String]) {
        self.refusals += count;
        self.refused.retain(|earlier| !notices.contains(earlier));
        self.refused.extend_from_slice(notices);
        self.refused.drain(..self.refused.len().saturating_sub(MOST_REFUSED));
    }
}

/// What a connection is to carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Tunnel,
    /// One plain request, which a company's proxy takes as it is.
    Request,
}

pub struct Gate {
    network: Mutex<Arc<Network>>,
    pub authority: Option<Authority>,
    pub log: Arc<Log>,
    company: Company,
    reporter: Arc<Reporter>,
    told: Mutex<HashSet<String>>,
    traffic: Mutex<Traffic>,
}

impl Gate {
    pub fn new(network: Network, authority: Option<Authority>, reporter: Arc<Reporter>, log: Arc<Log>) -> Self {
        let (company, network) = (Company::new(&network.upstream), Mutex::new(Arc::new(network)));
        Self { network, authority, log, company, reporter, told: Mutex::default(), traffic: Mutex::default() }
    }

    pub fn network(&self) -> Arc<Network> {
        lock(&self.network).clone()
    }

    /// Blocks and ceilings still hold against it.
    pub fn allow(&self, rule: HostPattern) {
        Arc::make_mut(&mut lock(&self.network)).allow.push(rule);
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.traffic).clone()
    }

    pub fn note_usage(&self, change: impl FnOnce(&mut Usage)) {
        change(&mut lock(&self.traffic).usage);
    }

    /// `None` if the box has no budget of tokens.
    pub fn is_out_of_tokens(&self) -> Option<bool> {
        Some(self.network().meter?.most? <= lock(&self.traffic).usage.tokens)
    }

    pub async fn connect(&self, target: &Target, purpose: Purpose) -> Result<Link, Failure> {
        let network = self.network();
        let timed_out = |_| Err(Failure::Unreachable(target.clone(), io::ErrorKind::TimedOut.into()));
        match tokio::time::timeout(DIAL_TIMEOUT, self.reach(&network, target, purpose)).await.unwrap_or_else(timed_out)
        {
            Ok((stream, through)) => {
                let rule = network.check(target).ok().map(|permit| network.allow[permit.rule].to_string());
                self.log.record(
                    "connection",
                    json!({"host": target.host.to_string(), "port": target.port, "verdict": "allowed", "rule": rule}),
                );
                self.reporter.say(Level::Detail, format_args!("connected to {target}"));
                let mut traffic = lock(&self.traffic);
                if traffic.reached.len() < MOST_REACHED {
                    traffic.reached.insert(target.rule());
                }
                Ok(Link::new(stream, target.clone(), through, self.log.clone()))
            }
            Err(Failure::Refused(target, refusal)) => {
                self.refuse(&target.host, Some(target.port), &refusal);
                Err(Failure::Refused(target, refusal))
            }
            Err(failure) => Err(self.give_up(target, failure)),
        }
    }

    /// Also returns the credentials to show, if the stream leads to the company's proxy itself.
    async fn reach(
        &self,
        network: &Network,
        target: &Target,
        purpose: Purpose,
    ) -> Result<(TcpStream, Option<Option<HeaderValue>>), Failure> {
        let unreachable = |cause| Failure::Unreachable(target.clone(), cause);
        let Some(proxy) = self.company.proxy_for(target) else {
            let addresses = checked_addresses(network, target, resolve, own_addresses).await?;
            return dial(addresses).await.map(|stream| (stream, None)).map_err(unreachable);
        };
        // The company's proxy resolves the name for itself. What we can learn of it must pass all the same.
        let if_known = async |name| {
            Ok(tokio::time::timeout(RESOLVE_TIMEOUT, resolve(name)).await.ok().and_then(Result::ok).unwrap_or_default())
        };
        checked_addresses(network, target, if_known, own_addresses).await?;
        match purpose {
            Purpose::Tunnel => proxy.tunnel(target).await.map(|stream| (stream, None)),
            Purpose::Request => proxy.dial().await.map(|stream| (stream, Some(proxy.credentials))),
        }
        .map_err(unreachable)
    }

    /// `why` is worded to follow the name.
    pub fn refuse(&self, host: &Host, port: Option<u16>, why: impl Display) {
        let (why, subject) = (why.to_string(), port.map_or(host.to_string(), |port| format!("{host}:{port}")));
        let rule = why.trim_start_matches([':', ';', ' ']);
        self.log
            .record("connection", json!({"host": host.to_string(), "port": port, "verdict": "refused", "rule": rule}));
        self.count_refusal(format_args!("refused {subject}{why}"));
    }

    pub fn give_up(&self, target: &Target, failure: Failure) -> Failure {
        let fields = json!({"host": target.host.to_string(), "port": target.port, "verdict": "unreachable", "rule": failure.to_string()});
        self.log.record("connection", fields);
        self.tell(&failure);
        failure
    }

    /// For one that the backend has made.
    pub fn note_refusal(&self, what: &str) {
        self.log.record("connection", json!({"host": null, "port": null, "verdict": "refused", "rule": what}));
        self.count_refusal(what);
    }

    fn count_refusal(&self, notice: impl Display) {
        lock(&self.traffic).add_refusals(1, &[fit_to_show(&notice)]);
        self.tell(notice);
    }

    pub fn warn(&self, problem: impl Display) {
        self.log.record("warning", json!({"text": problem.to_string()}));
        self.reporter.say(Level::Warning, problem);
    }

    /// Prints a problem the first time that it comes up.
    pub fn tell(&self, problem: impl Display) {
        let problem = fit_to_show(problem);
        let mut told = lock(&self.told);
        if told.len() <= MOST_NOTICES && told.insert(problem.clone()) {
            if told.len() > MOST_NOTICES {
                self.reporter
                    .say(Level::Notice, "more connections were refused or failed; to list them: ralph-box log");
            } else {
                self.reporter.say(Level::Notice, problem);
            }
        }
    }
}

fn fit_to_show(problem: impl Display) -> String {
    tokens::mask(&problem.to_string().chars().take(1000).collect::<String>())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
