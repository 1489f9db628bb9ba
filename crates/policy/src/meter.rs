//! What a loop asks the proxy to count, and what it learns.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Meter {
    /// The tokens that this box may use.
    pub most: Option<u64>,
}

impl Meter {
    /// `None` if there is no budget of tokens.
    pub fn is_spent(self, usage: Usage) -> Option<bool> {
        Some(self.most? <= usage.tokens)
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub tokens: u64,
    /// Why the last request to a model was turned down.
    pub snag: Option<ApiError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApiError {
    /// `until` is in seconds since 1970.
    Limit {
        until: Option<u64>,
    },
    Login,
}

impl ApiError {
    /// The agent knows what stopped it, and the proxy may know for how long.
    pub fn best(agents: Option<Self>, proxys: Option<Self>) -> Option<Self> {
        match (agents, proxys) {
            (Some(Self::Limit { until: None }), Some(Self::Limit { .. })) | (None, _) => proxys,
            _ => agents,
        }
    }
}
