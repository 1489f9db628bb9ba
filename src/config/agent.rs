//! The `[agent]` table of a profile. A user can write one too, so every name that joins a path is checked here.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// The program's name.
    #[serde(deserialize_with = "program")]
    pub command: String,
    /// Put before the user's arguments.
    #[serde(default, deserialize_with = "words")]
    pub arguments: Vec<String>,
    /// Put after those by `--yolo`.
    #[serde(default, deserialize_with = "words")]
    pub yolo: Vec<String>,
    /// The agent's other words to the same effect, which a ceiling must know.
    #[serde(default)]
    pub yolo_aliases: Vec<String>,
    /// Set by `--yolo`.
    #[serde(default)]
    pub yolo_env: BTreeMap<Variable, Word>,
    /// When the command holds one of these, the added arguments go after it.
    #[serde(default)]
    pub subcommands: Vec<String>,
    /// Where the agent keeps its state. The first holds the login and the seed.
    #[serde(default)]
    pub folders: Vec<Folder>,
    pub login: Option<Login>,
    pub seed: Option<Seed>,
    pub headless: Option<Headless>,
}

/// Each flag among a profile's arguments, with its values.
pub fn options(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-'))
}

/// Whether `word` is `flag`, alone or with `=VALUE`.
pub fn gives(word: &OsStr, flag: &str) -> bool {
    word.as_encoded_bytes().split(|&byte| byte == b'=').next() == Some(flag.as_bytes())
}

pub fn is_given(words: &[OsString], flag: &str) -> bool {
    words[..end_of_options(words)].iter().any(|word| gives(word, flag))
}

/// What follows `--` is no flag, whatever it looks like.
pub fn end_of_options(words: &[OsString]) -> usize {
    words.iter().position(|word| word == "--").unwrap_or(words.len())
}

/// The box has a folder of its own in this one's place.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Folder {
    pub path: InHome,
    /// The variable that moves it.
    pub variable: Option<Variable>,
    /// The variable that moves the folder above it. The box does not get this one: it would move more than the agent.
    pub parent_variable: Option<Variable>,
    /// What the box may read in the host's folder.
    #[serde(default)]
    pub shared: Vec<Name>,
    /// Files that the agent insists on writing. The box gets a copy, and a new one whenever the host's has changed.
    #[serde(default)]
    pub copied: Vec<Name>,
}

/// A JSON file in the agent's folder that is kept equal to the host's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub file: Name,
    /// It is left out when one of these variables is set.
    #[serde(default)]
    pub unless: Vec<String>,
    /// What to do instead on macOS, where the agent keeps its login in the keychain.
    pub without_keychain: Option<String>,
}

/// A JSON file in the agent's folder that starts with some keys of the first host file that exists.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub file: Name,
    pub from: Vec<PathBuf>,
    pub keys: Vec<String>,
}

/// How to have the agent take one turn with nobody at the terminal.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Headless {
    /// These go straight after the program's name.
    #[serde(deserialize_with = "words")]
    pub arguments: Vec<String>,
    pub prompt: Prompt,
    /// Goes before a prompt that is an argument.
    pub prompt_flag: Option<Word>,
    pub output: Output,
    /// Whether it says what a turn cost, if that differs from the usual for its output.
    pub reports_cost: Option<bool>,
    /// Takes the dollars that one turn may spend.
    pub cost_flag: Option<Word>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    Stdin,
    Argument,
}

/// Whose format of events the agent prints.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    Claude,
    Codex,
    Gemini,
    Opencode,
    Aider,
    Text,
}

/// Declares text that has passed a check.
macro_rules! checked {
    ($(#[$doc:meta])* $name:ident, $is_valid:expr, $fix:literal) => {
        $(#[$doc])*
        #[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                if !text.contains('\0') && $is_valid(text.as_str()) { Ok(Self(text)) } else { Err($fix) }
            }
        }

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }
    };
}

checked!(
    /// An argument, or a variable's value.
    Word, |_| true, "it can't hold a zero byte"
);
checked!(
    /// One entry of a folder.
    Name, |text: &str| !text.contains('/') && leads_down(text), "write one name, with no `/` or `..`"
);
checked!(
    /// A path beneath the home, from `~`.
    InHome, |text: &str| text.strip_prefix("~/").is_some_and(leads_down),
    "write a folder beneath the home, like \"~/.agent\", with no `..`"
);
checked!(
    /// A variable's name.
    Variable, |text: &str| !text.is_empty() && !text.contains('='), "write a variable's name, without `=`"
);

fn leads_down(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

fn program<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Name::deserialize(input).map(|name| name.0)
}

fn words<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<Word>::deserialize(input)?.into_iter().map(|word| word.0).collect())
}
