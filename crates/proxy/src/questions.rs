//! With `--ask`, a connection to an unlisted host waits here for the user's answer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use policy::{Host, Refusal, Target};
use tokio::sync::watch;

use crate::connector::Connector;
use crate::messages::Report;

/// No answer within this time is a refusal.
const ANSWER_TIME: Duration = Duration::from_secs(60);
/// Once this many targets have been refused, nothing more is asked.
const MAX_REFUSED: usize = 1000;

pub struct Questions {
    pub are_asked: bool,
    /// The latest answer for each target. Waiting connections also wake when a rule is added.
    refused: watch::Sender<HashMap<String, Refused>>,
}

enum Refused {
    /// This ends the connections that were waiting then. A later one asks again.
    At(Instant),
    /// Nobody is there to answer, so no later connection waits.
    Unanswered,
}

impl Questions {
    pub fn new(are_asked: bool) -> Self {
        Self { are_asked, refused: watch::Sender::default() }
    }

    pub fn refuse(&self, target: &Target) {
        self.note(target, Refused::At(Instant::now()));
    }

    fn note(&self, target: &Target, answer: Refused) {
        self.refused.send_modify(|refused| refused.extend([(target.to_string(), answer)]));
    }

    pub fn note_new_rule(&self) {
        self.refused.send_modify(|_| ());
    }

    /// Returns once `target` has an answer, which the rules then hold. An address is never asked about.
    pub async fn wait(&self, connector: &Connector, target: &Target) {
        let asked = Instant::now();
        let is_waiting = |refused: &HashMap<String, Refused>| {
            refused.len() < MAX_REFUSED
                && refused.get(&target.to_string()).is_none_or(|it| matches!(it, Refused::At(time) if *time < asked))
                && matches!(connector.network().check(target), Err(Refusal::Unlisted(_)))
        };
        let is_name = matches!(target.host, Host::Name(_)) && !target.host.is_loopback();
        if self.are_asked && is_name && is_waiting(&self.refused.borrow()) {
            connector.launcher.report(&Report::Ask(target.clone()));
            let mut changes = self.refused.subscribe();
            if tokio::time::timeout(ANSWER_TIME, changes.wait_for(|refused| !is_waiting(refused))).await.is_err() {
                self.note(target, Refused::Unanswered);
            }
        }
    }
}
