//! Simple patterns for the names of files, variables and git keys.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

/// Splits `path` before the first component that contains a glob character.
pub fn split_glob(path: &Path) -> (PathBuf, PathBuf) {
    let is_plain = |part: &&OsStr| !part.as_encoded_bytes().iter().any(|byte| b"*?[{".contains(byte));
    (path.iter().take_while(is_plain).collect(), path.iter().skip_while(is_plain).collect())
}

/// A pattern in which `*` matches any text. Unlike a glob, it takes no time to compile at each launch.
#[derive(Clone, Debug, Hash, Deserialize)]
#[serde(from = "String")]
pub struct Wildcard {
    parts: Vec<String>,
}

impl Serialize for Wildcard {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl From<String> for Wildcard {
    fn from(text: String) -> Self {
        Self { parts: text.split('*').map(str::to_owned).collect() }
    }
}

impl std::fmt::Display for Wildcard {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.parts.join("*"))
    }
}

impl Wildcard {
    pub fn matches(&self, name: impl AsRef<OsStr>) -> bool {
        let name = name.as_ref().as_encoded_bytes();
        let [first, middle @ .., last] = self.parts.as_slice() else {
            return self.parts.iter().any(|whole| whole.as_bytes() == name);
        };
        let inner = name.strip_prefix(first.as_bytes()).and_then(|rest| rest.strip_suffix(last.as_bytes()));
        let after = |rest: &'_ [u8], part: &String| {
            rest.windows(part.len()).position(|window| window == part.as_bytes()).map(|at| at + part.len())
        };
        let mut parts = middle.iter().filter(|part| !part.is_empty());
        inner.and_then(|inner| parts.try_fold(inner, |rest, part| rest.get(after(rest, part)?..))).is_some()
    }

    pub fn any(patterns: &[Self], name: impl AsRef<OsStr>) -> bool {
        patterns.iter().any(|pattern| pattern.matches(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, expected) in [
            (".env", ".env", true),
            (".env", ".envrc", false),
            (".env.*", ".env.local", true),
            (".env.*", ".env", false),
            ("*.pem", "a.pem.txt", false),
            ("*.example.*", "a.example.key", true),
            ("*.example.*", "a.example", false),
            ("remote.*.url", "remote.url", false),
            ("remote.*.url", "remote.a.b.url", true),
            ("a**b", "ab", true),
        ] {
            assert_eq!(Wildcard::from(pattern.to_owned()).matches(name), expected, "{pattern} {name}");
        }
    }
}
