//! Counts, logs and prints what happens to a box's connections.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use policy::Target;
use proxy::messages::{RenewalError, Report};
use proxy::usage::Usage;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sys::Channel;
use text::tokens;

use super::agent_files::AgentFiles;
use super::offers::{Offer, Offers};
use crate::report::{self, Level, Reporter};
use crate::state::log::Log;

/// The limit on the distinct problems that one run prints.
const MAX_NOTICES: usize = 100;
const MAX_REACHED: usize = 1000;
const MAX_REFUSED: usize = 10;

/// A summary of a box's network use.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// The hosts that the box connected to, each written as the rule that would allow it.
    pub reached: BTreeSet<String>,
    /// The names that were refused only because no rule allows them, written in the same way.
    #[serde(default)]
    pub unlisted: BTreeSet<String>,
    /// How many refusals there have been.
    pub refusals: u64,
    /// The messages of the latest distinct refusals, oldest first.
    pub refused: Vec<String>,
    pub usage: Usage,
}

impl Traffic {
    /// Adds `count` later refusals, whose messages are `notices`.
    pub fn add_refusals(&mut self, count: u64, notices: &[String]) {
        self.refusals += count;
        self.refused.retain(|earlier| !notices.contains(earlier));
        self.refused.extend_from_slice(notices);
        self.refused.drain(..self.refused.len().saturating_sub(MAX_REFUSED));
    }
}

pub struct TrafficLog {
    log: Arc<Log>,
    reporter: Arc<Reporter>,
    printed: Mutex<HashSet<String>>,
    traffic: Mutex<Traffic>,
    /// Gets the box's [`Usage`] whenever that changes.
    usage: Option<Channel>,
    pub offers: Offers,
    pub agent_files: Option<AgentFiles>,
}

impl TrafficLog {
    pub fn new(
        log: Arc<Log>,
        reporter: Arc<Reporter>,
        usage: Option<Channel>,
        offers: Offers,
        agent_files: Option<AgentFiles>,
    ) -> Self {
        Self { log, reporter, usage, offers, agent_files, printed: Mutex::default(), traffic: Mutex::default() }
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs and counts one of the proxy's reports. Those that only serve to run the proxy are ignored.
    pub fn note(&self, report: Report) {
        match report {
            Report::Connected { target, rule } => {
                self.log_connection(Some(target.host.to_string()), Some(target.port), "allowed", rule.as_deref());
                self.reporter.say(Level::Detail, format_args!("connected to {target}"));
                let mut traffic = self.traffic();
                if traffic.reached.len() < MAX_REACHED {
                    traffic.reached.insert(target.rule());
                }
            }
            Report::Closed { target, sent, received } => self.log.record(
                "closed",
                json!({"host": target.host.to_string(), "port": target.port, "sent": sent, "received": received}),
            ),
            Report::Refused { host, port, why } => {
                self.log_connection(
                    Some(host.to_string()),
                    port,
                    "refused",
                    Some(why.trim_start_matches([':', ';', ' '])),
                );
                let notice = format!("refused {host}{}{why}", port.map(|port| format!(":{port}")).unwrap_or_default());
                let target = Target { host, port: port.unwrap_or(443) };
                if !self.offers.can_offer(&target) {
                    self.count_refusal(&notice, "");
                } else if !self.offers.is_quiet(&target) {
                    let has_room = self.traffic().unlisted.len() < MAX_REFUSED;
                    self.traffic().unlisted.extend(has_room.then(|| target.rule()));
                    self.count_refusal(&notice, &format!(", or with no restart: ralph-box allow {}", target.rule()));
                    self.offers.add(Offer::Host { target, is_waiting: false });
                }
            }
            Report::Unreachable { target, why } => {
                self.log_connection(Some(target.host.to_string()), Some(target.port), "unreachable", Some(&why));
                self.print_once(&why);
            }
            Report::Request { host, method, path, status, secrets } => self.log.record(
                "request",
                json!({"host": host.to_string(), "method": method, "path": path, "status": status, "secrets": secrets}),
            ),
            Report::Notice(problem) => self.print_once(&problem),
            Report::Usage(usage) => {
                self.traffic().usage = usage;
                self.usage.iter().for_each(|channel| channel.send_or_drop(&usage));
            }
            Report::Ask(target) => self.offer(Offer::Host { target, is_waiting: true }),
            Report::LookUp(..) | Report::Renew { .. } | Report::Done(_) | Report::Failed(_) => {}
        }
    }

    pub fn offer(&self, offer: Offer) {
        let advice = offer.advice();
        if self.offers.add(offer) {
            self.print_once(&advice);
        }
    }

    /// Adds a line to the agent's notices.
    pub fn tell_agent(&self, line: &str) {
        self.agent_files.iter().for_each(|files| files.tell(&report::printable(line)));
    }

    pub fn note_renewal(&self, secret: &str, error: Option<&RenewalError>) {
        self.log.record("renewal", json!({"secret": secret, "error": error.map(ToString::to_string)}));
        error.iter().for_each(|error| self.print_once(&error.to_string()));
    }

    /// Logs and counts a refusal that came from the backend and not from the proxy.
    pub fn note_refusal(&self, what: &str) {
        self.log_connection(None, None, "refused", Some(what));
        self.count_refusal(what, "");
    }

    fn log_connection(&self, host: Option<String>, port: Option<u16>, verdict: &str, rule: Option<&str>) {
        self.log.record("connection", json!({"host": host, "port": port, "verdict": verdict, "rule": rule}));
    }

    /// `advice` holds only while the box runs.
    fn count_refusal(&self, notice: &str, advice: &str) {
        self.traffic().add_refusals(1, &[shorten_and_mask(notice)]);
        self.print_once(&format!("{notice}{advice}"));
    }

    pub fn print_once(&self, problem: &str) {
        let problem = shorten_and_mask(problem);
        let mut printed = self.printed.lock().unwrap_or_else(PoisonError::into_inner);
        if printed.len() <= MAX_NOTICES && printed.insert(problem.clone()) {
            self.tell_agent(&problem);
            let is_last = printed.len() > MAX_NOTICES;
            let more = "more connections were refused or failed; to list them: ralph-box log";
            self.reporter.say(Level::Notice, if is_last { more } else { &problem });
        }
    }
}

fn shorten_and_mask(problem: &str) -> String {
    tokens::mask(&problem.chars().take(1000).collect::<String>())
}
