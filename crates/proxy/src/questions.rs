//! With `--ask`, a connection to an unlisted host waits here for the user's answer.

use std::time::Duration;

use policy::{Host, Refusal, Target};
use tokio::sync::watch;

use crate::connector::Connector;
use crate::messages::Report;

/// No answer within this time is a refusal.
pub const ANSWER_TIME: Duration = Duration::from_secs(60);
/// After this many refusals, nothing more is asked.
const MAX_REFUSED: usize = 1000;

pub struct Questions {
    pub are_asked: bool,
    /// The targets that are not asked about again. Waiting connections also wake when a rule is added.
    refused: watch::Sender<Vec<Target>>,
}

impl Questions {
    pub fn new(are_asked: bool) -> Self {
        Self { are_asked, refused: watch::Sender::default() }
    }

    pub fn refuse(&self, target: Target) {
        self.refused.send_modify(|refused| refused.extend((!refused.contains(&target)).then_some(target)));
    }

    pub fn note_new_rule(&self) {
        self.refused.send_modify(|_| ());
    }

    /// Returns once `target` has an answer, which the rules then hold. An address is never asked about.
    pub async fn wait(&self, connector: &Connector, target: &Target) {
        let is_unanswered = |refused: &Vec<Target>| {
            refused.len() < MAX_REFUSED
                && !refused.contains(target)
                && matches!(connector.network().check(target), Err(Refusal::Unlisted(_)))
        };
        let is_name = matches!(target.host, Host::Name(_)) && !target.host.is_loopback();
        if self.are_asked && is_name && is_unanswered(&self.refused.borrow()) {
            connector.launcher.report(&Report::Ask(target.clone()));
            let mut changes = self.refused.subscribe();
            if tokio::time::timeout(ANSWER_TIME, changes.wait_for(|refused| !is_unanswered(refused))).await.is_err() {
                self.refuse(target.clone());
            }
        }
    }
}
