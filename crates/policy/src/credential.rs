//! Credentials that stay outside the box. The box gets a fake token, the stand-in, which the proxy replaces.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use super::{HostPattern, Origin, Target};

#[derive(Clone, Deserialize)]
pub struct Secret(String);

impl Secret {
    /// Returns `None` unless the text is one line of printable ASCII, as an HTTP header requires.
    pub fn new(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text.trim_ascii()).ok()?;
        (!text.is_empty() && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))).then(|| Self(text.to_owned()))
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Whether the secret is long enough that matching text must be the secret, and not an ordinary word.
    pub fn is_distinct(&self) -> bool {
        self.0.len() >= 8
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("***")
    }
}

/// A secret and the hosts that may receive it. It is serialized, with its value, only to be sent to the proxy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub name: String,
    pub hosts: Vec<HostPattern>,
    /// The hosts among those that never get it.
    pub except: Vec<HostPattern>,
    pub origin: Origin,
    /// This is `None` if the command that prints the secret has not been run, as in `ralph-box why`.
    #[serde(serialize_with = "reveal")]
    pub value: Option<Secret>,
    pub stand_in: String,
}

fn reveal<S: Serializer>(value: &Option<Secret>, out: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(Secret::reveal).serialize(out)
}

impl Credential {
    pub fn is_for(&self, target: &Target) -> bool {
        self.hosts.iter().any(|host| host.opens(target))
            && !self.except.iter().any(|host| host.closes(&target.host, Some(target.port)))
    }
}
