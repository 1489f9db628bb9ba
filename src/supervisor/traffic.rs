//! Counts, logs and prints what happens to a box's connections.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use policy::tokens;
use proxy::messages::Report;
use proxy::usage::Usage;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sys::Channel;

use crate::report::{Level, Reporter};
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
}

impl TrafficLog {
    pub fn new(log: Arc<Log>, reporter: Arc<Reporter>, usage: Option<Channel>) -> Self {
        Self { log, reporter, usage, printed: Mutex::default(), traffic: Mutex::default() }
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
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                self.count_refusal(&format!("refused {host}{port}{why}"));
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
            Report::LookUp(..) | Report::Allowed | Report::Failed(_) => {}
        }
    }

    /// Logs and counts a refusal that came from the backend and not from the proxy.
    pub fn note_refusal(&self, what: &str) {
        self.log_connection(None, None, "refused", Some(what));
        self.count_refusal(what);
    }

    fn log_connection(&self, host: Option<String>, port: Option<u16>, verdict: &str, rule: Option<&str>) {
        self.log.record("connection", json!({"host": host, "port": port, "verdict": verdict, "rule": rule}));
    }

    fn count_refusal(&self, notice: &str) {
        self.traffic().add_refusals(1, &[shorten_and_mask(notice)]);
        self.print_once(notice);
    }

    fn print_once(&self, problem: &str) {
        let problem = shorten_and_mask(problem);
        let mut printed = self.printed.lock().unwrap_or_else(PoisonError::into_inner);
        if printed.len() <= MAX_NOTICES && printed.insert(problem.clone()) {
            let is_last = printed.len() > MAX_NOTICES;
            let more = "more connections were refused or failed; to list them: ralph-box log";
            self.reporter.say(Level::Notice, if is_last { more } else { &problem });
        }
    }
}

fn shorten_and_mask(problem: &str) -> String {
    tokens::mask(&problem.chars().take(1000).collect::<String>())
}
