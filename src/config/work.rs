//! The `[setup]` and `[services]` tables.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::{HostPattern, Span};

/// What runs before a loop, in a box of its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    #[serde(deserialize_with = "shell_text")]
    pub run: String,
    /// Hosts that only this box may reach.
    #[serde(default)]
    pub allow: Vec<HostPattern>,
}

/// A server that runs in the box beside the command.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    #[serde(deserialize_with = "shell_text")]
    pub run: String,
    pub port: NonZeroU16,
    /// Shell text that succeeds once it takes requests, for a server that opens its port before that.
    pub ready: Option<String>,
    /// How long it may take to start.
    pub timeout: Option<Span>,
}

/// A service as the launcher describes it to the box.
#[derive(Deserialize, Serialize)]
pub struct Order {
    pub name: String,
    pub run: String,
    pub port: u16,
    pub ready: Option<String>,
    pub timeout: Duration,
    pub folder: OsString,
}

impl Order {
    /// Holds them all, as JSON. The number is the format's version.
    pub const VARIABLE: &str = "RALPH_BOX_SERVICES_1";
}

fn shell_text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let text = String::deserialize(input)?;
    if text.trim().is_empty() || text.contains('\0') {
        return Err(serde::de::Error::custom("it is empty or holds a zero byte; write a shell command"));
    }
    Ok(text)
}
