//! The `[stack]` table of a profile.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};

use policy::Wildcard;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stack {
    /// One of these files in a project shows that it uses the stack.
    pub markers: Vec<PathBuf>,
    /// The first whose file the project has counts.
    pub installs: Vec<Install>,
    /// By the name of a server, the words in a marker file that show a client of it.
    pub clients: BTreeMap<String, Vec<Wildcard>>,
    /// The variables that name a registry. They pass in without their credentials.
    pub variables: Vec<Wildcard>,
    pub settings: Vec<Settings>,
    pub registries: Vec<Question>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub lockfile: PathBuf,
    /// Shell text.
    pub run: String,
}

/// A file of the user's, some keys of which are copied to the private home.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The first that exists counts.
    pub from: Vec<PathBuf>,
    /// Relative to the home.
    #[serde(deserialize_with = "inner_path")]
    pub to: PathBuf,
    pub format: Format,
    /// Each after its section or tables, joined by dots.
    pub keys: Vec<Wildcard>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// `key=value`, with or without sections.
    Ini,
    Toml,
    /// `key: value`, at the top level only.
    Yaml,
}

/// How to have a tool name its registries.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    /// It is asked only if this program is on PATH.
    pub tool: String,
    /// Shell text that prints their URLs.
    pub ask: String,
    /// Other files that bear on the answer.
    #[serde(default)]
    pub depends_on: Vec<PathBuf>,
}

fn inner_path<'de, D: serde::Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(input)?;
    let is_name = |part| matches!(part, Component::Normal(name) if name != "~");
    if path.file_name().is_some() && path.components().all(is_name) {
        return Ok(path);
    }
    Err(serde::de::Error::custom("name a file in the home, like \".config/tool/settings\""))
}

/// Any text as a TOML string on one line.
pub fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '"' | '\\' => format!("\\{character}"),
        _ if character.is_control() => format!("\\u{:04X}", u32::from(character)),
        _ => character.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_reads_back_as_itself() {
        let text = "a\"]\n[env]\\ \u{7f}\u{85}é";
        let table: toml::Table = toml::from_str(&format!("key = {}", quoted(text))).unwrap();
        assert_eq!((table.len(), table["key"].as_str()), (1, Some(text)));
    }

    #[test]
    fn a_copy_cannot_leave_the_home() {
        let loads =
            |to| toml::from_str::<Settings>(&format!("from = []\nto = '{to}'\nformat = 'ini'\nkeys = []")).is_ok();
        assert_eq!(["a/b", "../a", "/a", "~/a", ""].map(loads), [true, false, false, false, false]);
    }
}
