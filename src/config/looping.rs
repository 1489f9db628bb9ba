//! The `[loop]` table, whose keys are also the flags of `ralph-box loop`.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::str::FromStr;

use policy::{Span, count};
use serde::{Deserialize, Serialize};

use super::work::Script;

// The comments on the fields are the text of `--help`.
#[derive(Clone, Default, Deserialize, Serialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Loop")]
pub struct Loop {
    /// The prompt, read afresh for each iteration [default: PROMPT.md]
    #[arg(long, value_name = "FILE")]
    pub prompt: Option<PathBuf>,
    /// Done when this is the last line of the agent's answer [default: <promise>COMPLETE</promise>]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub until: Option<Marker>,
    /// Also done when every checkbox in this Markdown file is ticked
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Not done until this shell text passes; its output goes into the next prompt
    #[arg(long, value_name = "CMD")]
    pub check: Option<Script>,
    /// Stop after this many iterations [default: 50]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_iterations: Option<NonZeroU32>,
    /// Stop after this time [default: 4h]
    #[arg(long, value_name = "TIME")]
    #[serde(serialize_with = "serialize_as_text")]
    pub max_time: Option<Span>,
    /// End an iteration, or a check, after this time
    #[arg(long, value_name = "TIME")]
    #[serde(serialize_with = "serialize_as_text")]
    pub iteration_timeout: Option<Span>,
    /// Stop after this many failures in a row [default: 5]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_failures: Option<NonZeroU32>,
    /// Stop after this many iterations in a row that change nothing [default: 3]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_stalls: Option<NonZeroU32>,
    /// Stop at this cost, as the agent reports it
    #[arg(long, value_name = "USD")]
    pub max_cost: Option<Dollars>,
    /// Stop at this many tokens, as the proxy counts them
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    pub max_tokens: Option<NonZeroU64>,
    /// Run this outside the box at the end, with the report as JSON on its standard input
    #[arg(long, value_name = "CMD")]
    pub notify: Option<Script>,
}

impl Loop {
    /// Merges two sets of options. A value from `lower` is used only where `self` has none.
    pub fn over(self, lower: Self) -> Self {
        Self {
            prompt: self.prompt.or(lower.prompt),
            until: self.until.or(lower.until),
            plan: self.plan.or(lower.plan),
            check: self.check.or(lower.check),
            max_iterations: self.max_iterations.or(lower.max_iterations),
            max_time: self.max_time.or(lower.max_time),
            iteration_timeout: self.iteration_timeout.or(lower.iteration_timeout),
            max_failures: self.max_failures.or(lower.max_failures),
            max_stalls: self.max_stalls.or(lower.max_stalls),
            max_cost: self.max_cost.or(lower.max_cost),
            max_tokens: self.max_tokens.or(lower.max_tokens),
            notify: self.notify.or(lower.notify),
        }
    }
}

/// Stores a time as text such as `1h30m`. `Span` itself serializes as a number of seconds, which it can't read back.
fn serialize_as_text<S: serde::Serializer>(span: &Option<Span>, out: S) -> Result<S::Ok, S::Error> {
    span.map(|span| span.to_string()).serialize(out)
}

fn parse_tokens(text: &str) -> Result<NonZeroU64, &'static str> {
    text.replace('_', "").parse().map_err(|_| "write a whole number above 0, like 5_000_000")
}

/// The line with which the agent says that the work is done.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Marker(pub String);

impl FromStr for Marker {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let line = Some(text.trim()).filter(|line| !line.is_empty() && !line.contains(['\n', '\r']));
        line.map(|line| Self(line.into())).ok_or("the marker is one line of text, and not empty")
    }
}

impl TryFrom<String> for Marker {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "f64")]
pub struct Dollars(pub f64);

impl FromStr for Dollars {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().trim_start_matches('$').parse().unwrap_or(f64::NAN).try_into()
    }
}

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        (amount.is_finite() && amount > 0.0).then_some(Self(amount)).ok_or("write dollars above 0, like 20 or 2.50")
    }
}

impl std::fmt::Display for Dollars {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "${:.*}", if self.0 > 0.0 && self.0 < 0.01 { 4 } else { 2 }, self.0)
    }
}
