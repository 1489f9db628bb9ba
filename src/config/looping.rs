//! The `[loop]` table, whose keys are also the flags of `ralph-box loop`.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use policy::{Span, count};
use serde::{Deserialize, Serialize};

use super::amounts::{Dollars, Price, TokenCount};
use super::work::Script;

// The comments on the fields are the text of `--help`.
#[derive(Clone, Default, Deserialize, Serialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Loop")]
pub struct Loop {
    /// The prompt, read afresh for each iteration [default: PROMPT.md]
    #[arg(long, value_name = "FILE")]
    pub prompt: Option<PathBuf>,
    /// Done when this is the last line of the agent's answer [default: a line that ends in <promise>COMPLETE</promise>]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub until: Option<Marker>,
    /// Done when every task in this Markdown file or prd.json is ticked, and not before
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Not done until this shell text passes; its output goes into the next prompt
    #[arg(long, value_name = "CMD")]
    pub check: Option<Script>,
    /// Run the check after every iteration, and not only at the end
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_each: Option<bool>,
    /// Work on this many of the plan's tasks at a time, each in a private copy, and merge them onto a branch
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jobs: Option<Jobs>,
    /// The branch for the merged tasks [default: ralph/RUN]
    #[arg(long, value_name = "BRANCH")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// Work only on this share of the plan's tasks, such as 2/4
    #[arg(long, value_name = "I/N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    /// Stop after this many iterations [default: 50, or 5 for each task if that is more]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_iterations: Option<NonZeroU32>,
    /// Stop after this time [default: 4h of work, without the waits for the model's API]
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
    /// Stop at this cost, as the agent reports it or as --price gives it
    #[arg(long, value_name = "USD")]
    pub max_cost: Option<Dollars>,
    /// Dollars for a million tokens, for an agent that reports no cost: 2, or input=1.25,cached=0.125,output=10
    #[arg(long, value_name = "USD")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
    /// Stop at this many tokens, as the proxy counts them, such as 200k or 50m
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<TokenCount>,
    /// Run this outside the box at the end, with the report as JSON on its standard input
    #[arg(long, value_name = "CMD")]
    pub notify: Option<Script>,
}

impl Loop {
    /// Whether these options ask for a loop that merges its tasks onto a branch.
    pub fn is_parallel(&self) -> bool {
        self.jobs.is_some() || self.branch.is_some() || self.shard.is_some()
    }

    /// Merges two sets of options. A value from `lower` is used only where `self` has none.
    pub fn over(self, lower: Self) -> Self {
        Self {
            prompt: self.prompt.or(lower.prompt),
            until: self.until.or(lower.until),
            plan: self.plan.or(lower.plan),
            check: self.check.or(lower.check),
            check_each: self.check_each.or(lower.check_each),
            jobs: self.jobs.or(lower.jobs),
            branch: self.branch.or(lower.branch),
            shard: self.shard.or(lower.shard),
            price: self.price.or(lower.price),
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

/// The number of workers.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "u32")]
pub struct Jobs(pub u32);

impl FromStr for Jobs {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().unwrap_or(0_u32).try_into()
    }
}

impl TryFrom<u32> for Jobs {
    type Error = &'static str;

    fn try_from(count: u32) -> Result<Self, Self::Error> {
        // Each worker takes three of the loop's descriptors, and macOS allows 256 by default.
        (1..=64).contains(&count).then_some(Self(count)).ok_or("write a whole number from 1 to 64")
    }
}

/// One of `count` shares of a plan. `number` starts at 1.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shard {
    pub number: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()));
        let shard = parts.map(|(number, count)| Self { number, count });
        shard.filter(|it| (1..=it.count).contains(&it.number)).ok_or("write it like 2/4, where the first shard is 1/4")
    }
}

impl TryFrom<String> for Shard {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        format!("{}/{}", shard.number, shard.count)
    }
}
