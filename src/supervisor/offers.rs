//! What the user may want to grant a running box: the hosts that it was refused, its servers' ports, and the links that it
//! wants opened. The menu and `ralph-box allow` show them. Nothing here grants anything.

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use policy::{Host, HostPattern, Network, Refusal, Target};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::state::{self, Project};

/// Beyond this many, the oldest offers are dropped.
const MAX_OFFERS: usize = 50;
/// How long the hosts in `quiet_at_start` are quiet.
const START_TIME: Duration = Duration::from_secs(8);
const NEVER_ASKED: &str = "never-asked.json";

#[derive(Clone, PartialEq)]
pub enum Offer {
    Host { target: Target, is_waiting: bool },
    Port(u16),
    Link(String),
}

#[derive(Default, Serialize, Deserialize)]
struct NeverAsked {
    hosts: Vec<HostPattern>,
}

pub struct Offers {
    network: Network,
    project: Project,
    quiet: Vec<HostPattern>,
    quiet_at_start: Vec<HostPattern>,
    started: Instant,
    /// The hosts that the user has refused in this run.
    dismissed: Mutex<Vec<Target>>,
    list: Mutex<Vec<Offer>>,
    /// Whether there is one of which the user has not been notified.
    has_news: AtomicBool,
}

impl Offers {
    pub fn new(config: &Config, network: Network, project: Project) -> Self {
        Self {
            network,
            project,
            quiet: config.list(|layer| &layer.network.quiet).cloned().collect(),
            quiet_at_start: config.list(|layer| &layer.network.quiet_at_start).cloned().collect(),
            started: Instant::now(),
            dismissed: Mutex::default(),
            list: Mutex::default(),
            has_news: AtomicBool::new(false),
        }
    }

    fn list(&self) -> MutexGuard<'_, Vec<Offer>> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The oldest comes first.
    pub fn all(&self) -> Vec<Offer> {
        self.list().clone()
    }

    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, Ordering::Relaxed)
    }

    /// Returns whether it is new.
    pub fn add(&self, offer: Offer) -> bool {
        let mut list = self.list();
        let is_same = |other: &&mut Offer| match (&offer, &**other) {
            (Offer::Host { target, .. }, Offer::Host { target: other, .. }) => target.rule() == other.rule(),
            (offer, other) => offer == other,
        };
        if let Some(earlier) = list.iter_mut().find(is_same) {
            *earlier = offer;
            return false;
        }
        list.push(offer);
        let excess = list.len().saturating_sub(MAX_OFFERS);
        list.drain(..excess);
        self.has_news.store(true, Ordering::Relaxed);
        true
    }

    pub fn remove(&self, is_gone: impl Fn(&Offer) -> bool) {
        self.list().retain(|offer| !is_gone(offer));
    }

    /// Whether only a rule is missing for `target`. What a block or a ceiling forbids is never offered, nor is an address.
    pub fn can_offer(&self, target: &Target) -> bool {
        matches!(target.host, Host::Name(_))
            && !target.host.is_loopback()
            && matches!(self.network.check(target), Err(Refusal::Unlisted(_)))
    }

    /// Whether the user does not want to hear of `target`.
    pub fn is_quiet(&self, target: &Target) -> bool {
        let is_listed = |rules: &[HostPattern]| rules.iter().any(|rule| rule.closes(&target.host, Some(target.port)));
        self.dismissed.lock().unwrap_or_else(PoisonError::into_inner).contains(target)
            || is_listed(&self.quiet)
            || (self.started.elapsed() < START_TIME && is_listed(&self.quiet_at_start))
            || is_listed(&self.never_asked().hosts)
    }

    fn never_asked(&self) -> NeverAsked {
        self.project.load(Path::new(NEVER_ASKED)).unwrap_or_default()
    }

    /// Takes `target` off the list for the rest of the run.
    pub fn dismiss(&self, target: &Target) {
        self.dismissed.lock().unwrap_or_else(PoisonError::into_inner).push(target.clone());
        self.remove(|offer| matches!(offer, Offer::Host { target: other, .. } if other == target));
    }

    /// Remembers for this project's boxes that the user does not want to hear of `target`.
    pub fn never_ask(&self, target: &Target) -> Result<(), state::Error> {
        let mut saved = self.never_asked();
        saved.hosts.extend(target.rule().parse());
        self.dismiss(target);
        self.project.save(Path::new(NEVER_ASKED), &saved)
    }
}

impl Offer {
    /// Says how to grant it from another terminal.
    pub fn advice(&self) -> String {
        match self {
            Self::Host { target, .. } => format!("{self}; to allow it: ralph-box allow {}", target.rule()),
            Self::Port(port) => format!("{self}; to reach it from outside: ralph-box allow --publish {port}"),
            Self::Link(_) => self.to_string(),
        }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host { target, is_waiting: true } => write!(out, "{target} waits for your answer"),
            Self::Host { target, .. } => write!(out, "{target} was refused"),
            Self::Port(port) => write!(out, "a server in the box listens on port {port}"),
            Self::Link(url) => write!(out, "the box asks you to open {url}"),
        }
    }
}
