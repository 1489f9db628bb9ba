//! The `[stack]` table of a profile.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};

use policy::Wildcard;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stack {
    /// A project that has one of these files uses the stack.
    pub markers: Vec<PathBuf>,
    /// The install commands. The first one whose `lockfile` exists is used.
    pub installs: Vec<Install>,
    /// For each server, the words in a marker file that show that the project has a client library for it.
    pub clients: BTreeMap<String, Vec<Wildcard>>,
    /// The variables that name a registry. They are passed into the box without their credentials.
    pub variables: Vec<Wildcard>,
    pub settings: Vec<SettingsFile>,
    pub registries: Vec<RegistryQuery>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub lockfile: PathBuf,
    /// The install command, as shell text.
    pub run: String,
}

/// A package manager's settings file. Some of its keys are copied into the private home.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    /// The possible paths of the user's file. The first that exists is used.
    pub from: Vec<PathBuf>,
    /// The path of the copy, relative to the private home.
    #[serde(deserialize_with = "inner_path")]
    pub to: PathBuf,
    pub format: Format,
    /// The keys to copy. Each starts with its section or tables, joined by dots.
    pub keys: Vec<Wildcard>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// `key=value`, with or without sections.
    Ini,
    Toml,
    /// `key: value` or `key value`, at the top level only.
    Yaml,
    /// A key is the path of an element that holds only text, from the root element on. It takes no `*`.
    Xml,
}

/// How to ask a tool which registries it uses.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RegistryQuery {
    /// The query runs only if this program is on PATH.
    pub tool: String,
    /// Shell text that prints the registries' URLs.
    pub ask: Option<String>,
    /// Shell text that downloads a package. It may reach only the hosts found so far, and those that it is refused are
    /// the ones that serve the downloads.
    pub fetch: Option<String>,
    /// Other files that affect the answer. A change to one makes the stored answer invalid.
    #[serde(default)]
    pub depends_on: Vec<PathBuf>,
}

pub(super) fn inner_path<'de, D: serde::Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(input)?;
    let is_name = |part| matches!(part, Component::Normal(name) if name != "~");
    if path.file_name().is_some() && path.components().all(is_name) {
        return Ok(path);
    }
    Err(serde::de::Error::custom("name a file in the home, like \".config/tool/settings\""))
}

/// Quotes any text as a TOML string on one line.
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
            |to| toml::from_str::<SettingsFile>(&format!("from = []\nto = '{to}'\nformat = 'ini'\nkeys = []")).is_ok();
        assert_eq!(["a/b", "../a", "/a", "~/a", ""].map(loads), [true, false, false, false, false]);
    }
}
