//! What a loop has used, and why it stops.

use std::time::Duration;

use policy::Span;
use serde::{Deserialize, Serialize};

use super::settings::Budget;
use crate::checkpoint::Checkpoint;
use crate::config::looping::{Dollars, Loop};

/// Stored after each turn, where no box can reach it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub run: String,
    /// The loop's flags, and the folder that they were given in.
    pub options: Loop,
    pub folder: Option<String>,
    /// How many the plan had at the start.
    pub boxes: usize,
    pub iterations: u32,
    pub seconds: f64,
    pub tokens: u64,
    pub cost: Option<f64>,
    pub refusals: u64,
    /// Each in a row.
    pub failures: u32,
    pub stalls: u32,
    pub first: Option<Checkpoint>,
    pub latest: Option<Checkpoint>,
    /// What the next prompt is told of a failed check.
    pub feedback: String,
    pub is_set_up: bool,
    pub is_done: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Done,
    Failing,
    Stalled,
    Login,
    Setup,
    MaxIterations,
    MaxTime,
    MaxCost,
    MaxTokens,
    Interrupted,
    Error,
}

pub struct Stop {
    pub reason: Reason,
    pub status: u8,
    pub text: String,
}

impl Reason {
    pub fn because(self, text: impl Into<String>) -> Stop {
        let status = match self {
            Self::Done => 0,
            Self::Failing | Self::Stalled | Self::Login | Self::Setup => 1,
            Self::MaxIterations | Self::MaxTime | Self::MaxCost | Self::MaxTokens => 2,
            Self::Interrupted => 130,
            Self::Error => 125,
        };
        Stop { reason: self, status, text: text.into() }
    }
}

impl Budget {
    /// Whether another turn may start.
    pub fn check(&self, used: &Counters, elapsed: Duration) -> Result<(), Stop> {
        let spent = |reason: Reason, flag: &str, amount: String| {
            Err(reason.because(format!("the budget of {amount} is spent; to go on: --resume, with a higher {flag}")))
        };
        if let Some(most) = self.tokens.filter(|&most| used.tokens >= most) {
            return spent(Reason::MaxTokens, "--max-tokens", format!("{most} tokens"));
        }
        // Ten times 0.1 is a little less than 1.
        if let Some(most) = self.cost.filter(|&most| used.cost.unwrap_or(0.0) + 1e-9 >= most) {
            return spent(Reason::MaxCost, "--max-cost", Dollars(most).to_string());
        }
        if elapsed >= self.time {
            return spent(Reason::MaxTime, "--max-time", Span(self.time).to_string());
        }
        if used.iterations >= self.iterations {
            return spent(Reason::MaxIterations, "--max-iterations", counted(self.iterations, "iteration"));
        }
        Ok(())
    }
}

/// How long to wait after the limit has been met `times` in a row. `told` is what is left until its reset.
pub fn wait_for_limit(told: Option<Duration>, times: u32) -> Duration {
    let doubled = |first: u64| Duration::from_secs((first << times.saturating_sub(1).min(10)).min(15 * 60));
    // A reset that is always in the past must not make the loop spin.
    told.map_or(doubled(30), |told| told.max(doubled(1)))
}

pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The figures of an iteration, or of the whole loop. The kernel refuses files unseen, so there is no count of those.
pub fn figures(time: Duration, tokens: u64, cost: Option<f64>, commits: u64, refusals: u64) -> String {
    let all = [
        Some(Span(Duration::from_secs(time.as_secs())).to_string()),
        Some(counted(tokens, "token")),
        cost.map(|cost| Dollars(cost).to_string()),
        Some(counted(commits, "commit")),
        Some(counted(refusals, "network refusal")),
    ];
    all.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_waited_out_and_never_polled_in_a_spin() {
        let wait = |told: Option<u64>, times| wait_for_limit(told.map(Duration::from_secs), times).as_secs();
        assert_eq!([wait(Some(18_000), 1), wait(Some(0), 1), wait(Some(0), 5)], [18_000, 1, 16]);
        assert_eq!([wait(None, 1), wait(None, 2), wait(None, u32::MAX)], [30, 60, 900]);
    }
}
