//! Keeps short-lived secrets fresh. The proxy can't run a command or read a login itself, so it asks the launcher: shortly
//! before a secret expires, and when its host answers 401.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::Bytes;
use policy::{Network, Target};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use crate::connector::Connector;
use crate::http_util::Body;
use crate::messages::{Renewal, RenewalError};

/// A secret is renewed this long before it expires.
const MARGIN: Duration = Duration::from_secs(60);
/// A box can provoke a 401 at will, so one brings a renewal no more often than this.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(30);
/// How long no renewal is tried after one that failed.
const REFUSED_PAUSE: Duration = Duration::from_secs(60);
const UNAVAILABLE_PAUSE: Duration = Duration::from_secs(4);
/// The bodies that are kept, to be sent again with a new secret, take at most this much together.
const MAX_KEPT_BYTES: usize = 64 << 20;

pub struct Renewals {
    /// By the secret's name. The lock makes all requests share one renewal.
    secrets: HashMap<String, Mutex<Schedule>>,
    kept_bytes: Semaphore,
}

#[derive(Default)]
struct Schedule {
    due: Option<SystemTime>,
    pause: Option<Pause>,
    /// When a 401 last brought a new value.
    last_refusal: Option<Instant>,
}

struct Pause {
    until: SystemTime,
    /// What the failed renewal came to.
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Renewed,
    /// The secret's source could not be reached, which does not mean that the secret is bad.
    Unavailable,
    Unchanged,
}

impl Renewals {
    /// `expiries` has each secret that can be renewed, with its end if that is known.
    pub fn new(expiries: Vec<(String, Option<SystemTime>)>) -> Self {
        let schedule = |end: Option<SystemTime>| Schedule {
            due: end.and_then(|it| it.checked_sub(MARGIN)),
            ..Schedule::default()
        };
        let secrets = expiries.into_iter().map(|(name, end)| (name, Mutex::new(schedule(end)))).collect();
        Self { secrets, kept_bytes: Semaphore::new(MAX_KEPT_BYTES) }
    }

    /// Renews those of `target`'s secrets that are about to expire. Returns whether it has any that can be renewed.
    pub async fn prepare(&self, connector: &Connector, target: &Target) -> bool {
        let (network, mut has_any) = (connector.network(), false);
        for credential in network.credentials.iter().filter(|credential| credential.is_for(target)) {
            let Some(schedule) = self.secrets.get(&credential.name) else { continue };
            let mut schedule = schedule.lock().await;
            if schedule.due.is_some_and(|due| due <= SystemTime::now()) {
                schedule.renew(connector, &credential.name).await;
            }
            has_any = true;
        }
        has_any
    }

    /// Call this when the host has refused the secrets `names`, with the values that they had in `sent_with`.
    pub async fn after_refusal(&self, connector: &Connector, names: &[String], sent_with: &Network) -> Outcome {
        let mut outcome = Outcome::Unchanged;
        for (name, schedule) in names.iter().filter_map(|name| self.secrets.get_key_value(name)) {
            let mut schedule = schedule.lock().await;
            let is_renewed = value_of(sent_with, name) != value_of(&connector.network(), name);
            let own = match schedule.last_refusal {
                _ if is_renewed => Outcome::Renewed,
                Some(time) if time.elapsed() < REFUSAL_INTERVAL => Outcome::Unchanged,
                _ => {
                    let own = schedule.renew(connector, name).await;
                    schedule.last_refusal = (own == Outcome::Renewed).then(Instant::now);
                    own
                }
            };
            outcome = if outcome == Outcome::Renewed || own == Outcome::Unchanged { outcome } else { own };
        }
        outcome
    }

    /// Reads the request's body if its length is known and there is room, and then also returns a copy of the request.
    pub async fn keep(
        &self,
        request: Request<Body>,
    ) -> hyper::Result<(Request<Body>, Option<(Request<Body>, SemaphorePermit<'_>)>)> {
        let length = hyper::body::Body::size_hint(request.body()).exact().and_then(|it| u32::try_from(it).ok());
        let Some(room) = length.and_then(|length| self.kept_bytes.try_acquire_many(length).ok()) else {
            return Ok((request, None));
        };
        let (head, body) = request.into_parts();
        let bytes: Bytes = body.collect().await?.to_bytes();
        let copy =
            || Request::from_parts(head.clone(), Full::new(bytes.clone()).map_err(|never| match never {}).boxed());
        Ok((copy(), Some((copy(), room))))
    }
}

impl Schedule {
    async fn renew(&mut self, connector: &Connector, name: &str) -> Outcome {
        self.pause.take_if(|pause| pause.until <= SystemTime::now());
        if self.pause.is_none() {
            let old = value_of(&connector.network(), name).unwrap_or_default().to_owned();
            let answer = connector.launcher.renew(name, &old).await;
            let now = SystemTime::now();
            self.pause = Some(match answer {
                Ok(Renewal { value, expires }) if value != old => {
                    // A secret that lives for less than the margin must not be renewed for every request.
                    let left = expires.map(|end| end.duration_since(now).unwrap_or(MARGIN));
                    self.due = left.map(|left| now + left - MARGIN.min(left / 10));
                    connector.replace_secret(name, &value);
                    return Outcome::Renewed;
                }
                Err(RenewalError::Unavailable(_)) => {
                    Pause { until: now + UNAVAILABLE_PAUSE, outcome: Outcome::Unavailable }
                }
                Ok(_) | Err(RenewalError::Refused(_)) => {
                    Pause { until: now + REFUSED_PAUSE, outcome: Outcome::Unchanged }
                }
            });
        }
        self.pause.as_ref().map_or(Outcome::Unchanged, |pause| pause.outcome)
    }
}

fn value_of<'a>(network: &'a Network, name: &str) -> Option<&'a str> {
    Some(network.credentials.iter().find(|credential| credential.name == name)?.value.as_ref()?.reveal())
}
