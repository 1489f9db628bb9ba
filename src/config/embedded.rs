//! The policies and profiles that are built in.

macro_rules! embed {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name, ".toml")))),*]
    };
}

/// Names, each with its text.
pub type Shelf = &'static [(&'static str, &'static str)];

pub const POLICIES: Shelf = embed!("policies": "default", "offline", "strict");
/// The first of them, as build.rs has prepared it.
pub const DEFAULT_JSON: &str = include_str!(concat!(env!("OUT_DIR"), "/default.json"));
pub const AGENTS: Shelf =
    embed!("profiles/agents": "claude", "codex", "gemini", "opencode", "aider", "amp", "goose", "ollama");
pub const SERVICES: Shelf = embed!("profiles/services": "github");
pub const STACKS: Shelf = embed!("profiles/stacks": "node", "python", "rust", "go", "ruby", "java", "elixir");
