//! A box's budget of model tokens.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Meter {
    /// The number of tokens that this box may use.
    pub most: Option<u64>,
}

impl Meter {
    /// Returns whether the budget is used up, or `None` if there is no budget.
    pub fn is_spent(self, tokens: u64) -> Option<bool> {
        Some(self.most? <= tokens)
    }
}
