//! A loop's budget, how much of it is used, and the reasons for which a loop stops.

use std::time::Duration;

use policy::Span;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::config::looping::{Dollars, Loop};
use crate::report::pluralize;

/// The limits on a whole loop, from the `--max-...` options.
pub struct Budget {
    pub iterations: u32,
    pub time: Duration,
    pub failures: u32,
    pub stalls: u32,
    pub cost: Option<f64>,
    pub tokens: Option<u64>,
}

/// The counters and all else that `--resume` needs. It is saved after each iteration in the state folder, which no box
/// can reach.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoopState {
    /// The id of the loop's log.
    pub run: String,
    /// The loop's own flags, which a resumed loop keeps unless they are given again.
    #[serde(rename = "options")]
    pub flags: Loop,
    /// The folder in which the loop was started.
    pub folder: Option<String>,
    /// How many checkboxes the plan had at the start.
    #[serde(rename = "boxes")]
    pub initial_checkboxes: usize,
    pub iterations: u32,
    pub seconds: f64,
    pub tokens: u64,
    pub cost: Option<f64>,
    pub refusals: u64,
    /// How many iterations in a row have failed.
    pub failures: u32,
    /// How many iterations in a row have changed nothing.
    pub stalls: u32,
    #[serde(rename = "first")]
    pub first_checkpoint: Option<Checkpoint>,
    #[serde(rename = "latest")]
    pub latest_checkpoint: Option<Checkpoint>,
    /// The text to append to the next prompt after a failed check.
    pub feedback: String,
    pub is_set_up: bool,
    pub is_done: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StopReason {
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

/// The end of a loop: its reason, its exit status, and the explanation for the user.
pub struct Stop {
    pub reason: StopReason,
    pub status: u8,
    pub text: String,
}

impl StopReason {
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
    /// Fails if a budget is spent, so that no further iteration may start.
    pub fn check(&self, used: &LoopState, elapsed: Duration) -> Result<(), Stop> {
        let spent = |reason: StopReason, flag: &str, amount: String| {
            Err(reason.because(format!("the budget of {amount} is spent; to go on: --resume, with a higher {flag}")))
        };
        if let Some(max) = self.tokens.filter(|&max| used.tokens >= max) {
            return spent(StopReason::MaxTokens, "--max-tokens", format!("{max} tokens"));
        }
        // Allow for rounding: in floating point, ten costs of 0.1 add up to a little less than 1.
        if let Some(max) = self.cost.filter(|&max| used.cost.unwrap_or(0.0) + 1e-9 >= max) {
            return spent(StopReason::MaxCost, "--max-cost", Dollars(max).to_string());
        }
        if elapsed >= self.time {
            return spent(StopReason::MaxTime, "--max-time", Span(self.time).to_string());
        }
        if used.iterations >= self.iterations {
            return spent(StopReason::MaxIterations, "--max-iterations", pluralize(self.iterations, "iteration"));
        }
        Ok(())
    }
}

/// How long to wait after hitting a rate limit `times` in a row. `resets_in` is the wait that the API asked for, if
/// any. Without it, the wait starts at 30 seconds and doubles up to 15 minutes.
pub fn rate_limit_wait(resets_in: Option<Duration>, times: u32) -> Duration {
    let doubled = |first: u64| Duration::from_secs((first << times.saturating_sub(1).min(10)).min(15 * 60));
    // Always wait a little, so that a reset time in the past does not make the loop spin.
    resets_in.map_or(doubled(30), |resets_in| resets_in.max(doubled(1)))
}

/// Formats the totals of one iteration or of the whole loop. Only network refusals are counted, because the kernel
/// refuses access to a file without telling us.
pub fn format_usage(time: Duration, tokens: u64, cost: Option<f64>, commits: u64, refusals: u64) -> String {
    let parts = [
        Some(Span(Duration::from_secs(time.as_secs())).to_string()),
        Some(pluralize(tokens, "token")),
        cost.map(|cost| Dollars(cost).to_string()),
        Some(pluralize(commits, "commit")),
        Some(pluralize(refusals, "network refusal")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_waited_out_and_never_polled_in_a_spin() {
        let wait = |resets_in: Option<u64>, times| rate_limit_wait(resets_in.map(Duration::from_secs), times).as_secs();
        assert_eq!([wait(Some(18_000), 1), wait(Some(0), 1), wait(Some(0), 5)], [18_000, 1, 16]);
        assert_eq!([wait(None, 1), wait(None, 2), wait(None, u32::MAX)], [30, 60, 900]);
    }
}
