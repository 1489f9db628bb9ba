//! The policies and profiles that are built into the binary, as the JSON that `build.rs` makes from their TOML files.

use policy::Origin;

use super::{Error, Layer};

pub struct Embedded {
    pub name: &'static str,
    json: &'static str,
}

macro_rules! embed {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(Embedded { name: $name, json: include_str!(concat!(env!("OUT_DIR"), "/", $folder, "/", $name, ".json")) }),*]
    };
}

pub const POLICIES: &[Embedded] = embed!("policies": "default", "offline", "strict");
/// The base policy of `ralph-box srt`. It is not in [`POLICIES`], because `--policy` can't choose it.
pub const SRT: &Embedded = &embed!("policies": "srt")[0];
/// Every box on macOS gets this layer. Elsewhere it can be named as a profile.
pub const SEATBELT: &Embedded = &embed!("policies": "seatbelt")[0];
pub const AGENTS: &[Embedded] = embed!(
    "profiles/agents":
    "claude", "codex", "gemini", "opencode", "aider", "amp", "goose", "ollama", "copilot", "cursor-agent", "qwen", "pi",
    "crush",
);
pub const SERVICES: &[Embedded] = embed!("profiles/services": "github");
pub const STACKS: &[Embedded] =
    embed!("profiles/stacks": "node", "python", "rust", "go", "ruby", "java", "elixir", "browser");

impl Embedded {
    pub fn parse(&self) -> Result<(Origin, Layer), Error> {
        let layer = serde_json::from_str(self.json)
            .map_err(|cause| Error::Invalid { path: self.name.into(), problem: cause.to_string() })?;
        Ok((Origin::BuiltIn(self.name), layer))
    }
}

/// Returns every built-in profile. The base policies are not profiles.
pub fn profiles() -> impl Iterator<Item = &'static Embedded> {
    AGENTS.iter().chain(STACKS).chain(SERVICES).chain([SEATBELT])
}

pub fn find(all: impl IntoIterator<Item = &'static Embedded>, name: &str) -> Option<&'static Embedded> {
    all.into_iter().find(|embedded| embedded.name == name)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::Document;

    #[test]
    fn every_built_in_parses_and_each_agent_is_named_after_its_command() {
        for (folder, all) in [
            ("policies", POLICIES),
            ("policies", std::slice::from_ref(SRT)),
            ("policies", std::slice::from_ref(SEATBELT)),
            ("profiles/agents", AGENTS),
            ("profiles/services", SERVICES),
            ("profiles/stacks", STACKS),
        ] {
            for embedded in all {
                // The TOML comes first, because its error names the line and the key.
                let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("{folder}/{}.toml", embedded.name));
                if let Err(error) = Document::read(&source).and_then(|document| document.layer()) {
                    panic!("{error}");
                }
                let (_, layer) = embedded.parse().unwrap();
                assert!(layer.agent.is_none_or(|agent| agent.command == embedded.name), "{}", embedded.name);
            }
        }
    }
}
