//! A loop's budget, and the reasons for which a loop stops.

use std::time::Duration;

use policy::Span;
use serde::{Deserialize, Serialize};

use super::state::Spending;
use crate::config::amounts::Dollars;
use crate::report::pluralize;

/// The limits on a whole loop, from the `--max-...` options.
pub struct Budget {
    pub iterations: u32,
    pub time: Duration,
    /// Whether waiting for the model's API uses up `time`. It does if the user has set a time.
    pub counts_waiting: bool,
    pub failures: u32,
    pub stalls: u32,
    pub cost: Option<f64>,
    pub tokens: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Serialize, Deserialize)]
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

impl<E: Into<super::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        let error = error.into();
        let reason = if error.is_interruption() { StopReason::Interrupted } else { StopReason::Error };
        Self { status: error.status(), ..reason.because(error.to_string()) }
    }
}

impl Stop {
    pub fn interrupted(why: &str) -> Self {
        StopReason::Interrupted.because(format!("{why}; to go on: --resume"))
    }

    fn spent(reason: StopReason, flag: &str, amount: String) -> Self {
        reason.because(format!("the budget of {amount} is spent; to go on: --resume, with a higher {flag}"))
    }
}

/// Each of these returns the stop for a budget that is spent.
impl Budget {
    pub fn check_spending(&self, spent: Spending) -> Option<Stop> {
        if let Some(max) = self.tokens.filter(|&max| spent.tokens >= max) {
            return Some(Stop::spent(StopReason::MaxTokens, "--max-tokens", format!("{max} tokens")));
        }
        // Allow for rounding: in floating point, ten costs of 0.1 add up to a little less than 1.
        let max = self.cost.filter(|&max| spent.cost.unwrap_or(0.0) + 1e-9 >= max)?;
        Some(Stop::spent(StopReason::MaxCost, "--max-cost", Dollars(max).to_string()))
    }

    pub fn check_time(&self, left: Duration) -> Option<Stop> {
        left.is_zero().then(|| Stop::spent(StopReason::MaxTime, "--max-time", Span(self.time).to_string()))
    }

    pub fn check_iterations(&self, count: u32) -> Option<Stop> {
        let spent =
            || Stop::spent(StopReason::MaxIterations, "--max-iterations", pluralize(self.iterations, "iteration"));
        (count >= self.iterations).then(spent)
    }
}

/// Formats the totals of one iteration or of the whole loop. Only network refusals are counted, because the kernel
/// refuses access to a file without telling us.
pub fn format_usage(seconds: u64, spent: Spending, commits: u64, refusals: u64) -> String {
    let parts = [
        Some(Span(Duration::from_secs(seconds)).to_string()),
        Some(pluralize(spent.tokens, "token")),
        spent.cost.map(|cost| Dollars(cost).to_string()),
        Some(pluralize(commits, "commit")),
        Some(pluralize(refusals, "network refusal")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
