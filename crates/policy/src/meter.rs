//! A loop's budget of model tokens, and the usage that the proxy reports.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Meter {
    /// The number of tokens that this box may use.
    pub most: Option<u64>,
}

impl Meter {
    /// Returns whether the budget is used up, or `None` if there is no budget.
    pub fn is_spent(self, usage: Usage) -> Option<bool> {
        Some(self.most? <= usage.tokens)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub tokens: u64,
    /// Why the model's API rejected the last request, if it did.
    pub api_error: Option<ApiError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApiError {
    /// A rate limit or a usage limit. It ends at `until`, in seconds since 1970.
    Limit {
        until: Option<u64>,
    },
    Login,
}

impl ApiError {
    /// Merges two reports. The agent's wins, unless both report a limit and the agent does not know when it ends.
    pub fn best(from_agent: Option<Self>, from_proxy: Option<Self>) -> Option<Self> {
        match (from_agent, from_proxy) {
            (Some(Self::Limit { until: None }), Some(Self::Limit { .. })) | (None, _) => from_proxy,
            _ => from_agent,
        }
    }
}
