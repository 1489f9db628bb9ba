//! The `[setup]` and `[services]` tables, and the shell text that they and `[loop]` hold.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use policy::{HostPattern, Span};
use serde::{Deserialize, Serialize};

/// The command that runs once before a loop, in a separate box.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub run: Script,
    /// Hosts that only this box may reach.
    #[serde(default)]
    pub allow: Vec<HostPattern>,
}

/// A server that runs in the box beside the command.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub run: Script,
    pub port: NonZeroU16,
    /// Shell text that succeeds once the server accepts requests. It is for a server that opens its port before it is
    /// ready.
    pub ready: Option<Script>,
    /// How long it may take to start.
    pub timeout: Option<Span>,
}

/// A service, as the launcher describes it to `ralph-box --services` in the box.
#[derive(Deserialize, Serialize)]
pub struct ServiceSpec {
    pub name: String,
    pub run: Script,
    pub port: u16,
    pub ready: Option<Script>,
    pub timeout: Duration,
    pub folder: OsString,
}

impl ServiceSpec {
    /// The variable that holds the list of services, as JSON. The number is the version of the format.
    pub const VARIABLE: &str = "RALPH_BOX_SERVICES_1";
}

/// Shell text. It can't be empty, because an empty check would always pass.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Script(String);

impl FromStr for Script {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_sound = !text.trim().is_empty() && !text.contains('\0');
        is_sound.then(|| Self(text.into())).ok_or("write a shell command, like \"npm test\"")
    }
}

impl TryFrom<String> for Script {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Deref for Script {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
