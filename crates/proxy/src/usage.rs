//! What the proxy tells the launcher about a box's use of a model.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub tokens: Tokens,
    /// Why the model's API rejected the last request, if it did.
    pub api_error: Option<ApiError>,
}

/// Tokens, divided as providers price them. Whatever is neither `cached` nor `output` is input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub total: u64,
    /// The input that was read from the provider's cache.
    pub cached: u64,
    pub output: u64,
}

impl Tokens {
    /// Combines each count with the same count of `other`.
    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            total: with(self.total, other.total),
            cached: with(self.cached, other.cached),
            output: with(self.output, other.output),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApiError {
    /// A rate limit or a usage limit. It ends at `until`, in seconds since 1970.
    Limit {
        until: Option<u64>,
    },
    /// The provider is overloaded or failing.
    Outage,
    /// No connection to the provider could be made.
    Unreachable,
    Login,
    NoCredit,
}

impl ApiError {
    pub fn of_status(status: u64) -> Option<Self> {
        match status {
            401 => Some(Self::Login),
            402 => Some(Self::NoCredit),
            429 => Some(Self::Limit { until: None }),
            500 | 502..=504 | 520..=529 => Some(Self::Outage),
            _ => None,
        }
    }

    /// Merges two reports. The proxy has read the provider's own reply, while an agent may have reworded it. But a
    /// login can fail at a host that the proxy does not watch, and an agent may know when a limit ends.
    pub fn best(from_agent: Option<Self>, from_proxy: Option<Self>) -> Option<Self> {
        match (from_agent, from_proxy) {
            (Some(Self::Login | Self::NoCredit), Some(Self::Outage | Self::Unreachable))
            | (Some(Self::NoCredit), Some(Self::Limit { until: None }))
            | (Some(Self::Limit { until: Some(_) }), Some(Self::Limit { .. })) => from_agent,
            _ => from_proxy.or(from_agent),
        }
    }

    /// Whether an error's text says that the account has no money left, which no waiting will change.
    pub fn is_about_credit(text: &str) -> bool {
        const PHRASES: [&str; 5] =
            ["insufficient_quota", "credit balance", "out of credits", "credits_depleted", "spend cap"];
        let text = text.to_lowercase();
        PHRASES.iter().any(|phrase| text.contains(phrase))
    }
}
