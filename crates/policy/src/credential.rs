//! Credentials that stay outside the box. The box gets a fake token, the stand-in, which the proxy replaces.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::{HostPattern, Origin, Target, tokens};

/// A stand-in has at least this many generated characters, so that it never appears in other text by chance.
const MIN_STAND_IN_LENGTH: usize = 24;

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
    /// The stand-in copies only the value's length and well-known prefix, which clients check. It is the same in every
    /// run, because agents remember which key the user approved.
    pub fn new(name: String, hosts: Vec<HostPattern>, origin: Origin, value: Option<Secret>) -> Self {
        let real = value.as_ref().map_or("", Secret::reveal);
        let prefix = tokens::prefix_of(real);
        let digits =
            (0_u32..).flat_map(|block| Sha256::digest(format!("{name} {block}"))).map(|byte| u32::from(byte) % 36);
        let filler = digits
            .filter_map(|digit| char::from_digit(digit, 36))
            .take((real.len() - prefix.len()).max(MIN_STAND_IN_LENGTH));
        Self { stand_in: prefix.chars().chain(filler).collect(), name, hosts, origin, value }
    }

    pub fn is_for(&self, target: &Target) -> bool {
        self.hosts.iter().any(|host| host.opens(target))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stand_in_looks_like_the_value_and_tells_nothing_of_it() {
        let stand_in = |name: &str, value: String| {
            Credential::new(name.into(), Vec::new(), Origin::FLAG, Secret::new(value.as_bytes())).stand_in
        };
        let key = |letter: &str| format!("sk-ant-api03-{}", letter.repeat(95));
        assert!(stand_in("A", key("x")).starts_with("sk-ant-api03-") && stand_in("A", key("x")).len() == 108);
        assert_eq!(stand_in("A", key("x")), stand_in("A", key("y")));
        assert_ne!(stand_in("A", key("x")), stand_in("B", key("x")));
        assert_eq!(stand_in("A", "pin\n".into()).len(), MIN_STAND_IN_LENGTH);
        assert!(Secret::new(b"a\r\nHost: b").is_none() && Secret::new(b" \n").is_none());
    }
}
