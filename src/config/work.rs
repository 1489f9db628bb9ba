//! The `[setup]` and `[services]` tables.

use std::num::NonZeroU16;

use serde::Deserialize;

use crate::policy::HostPattern;

/// What runs before a loop, in a box of its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    /// Shell text.
    pub run: String,
    /// Hosts that only this box may reach.
    #[serde(default)]
    pub allow: Vec<HostPattern>,
}

/// A server that runs in the box beside the command.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// Shell text.
    pub run: String,
    pub port: NonZeroU16,
}
