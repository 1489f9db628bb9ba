//! The `[agent]` table of a profile. Users can write profiles too, so every name that becomes part of a path is
//! validated here.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};

use super::login::Login;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// The program's name.
    #[serde(deserialize_with = "program")]
    pub command: String,
    /// Arguments that are inserted before the user's.
    #[serde(default, deserialize_with = "words")]
    pub arguments: Vec<String>,
    /// Further arguments that `--yolo` inserts.
    #[serde(default, deserialize_with = "words")]
    pub yolo: Vec<String>,
    /// Other arguments with the same effect as `yolo`. A ceiling that forbids `--yolo` refuses these too.
    #[serde(default)]
    pub yolo_aliases: Vec<String>,
    /// Variables that `--yolo` sets.
    #[serde(default)]
    pub yolo_env: BTreeMap<Variable, Word>,
    /// If the command line has one of these words, the inserted arguments go after it.
    #[serde(default)]
    pub subcommands: Vec<String>,
    /// The folders in which the agent keeps its state. The first one holds the `login` and `seed` files.
    #[serde(default)]
    pub folders: Vec<Folder>,
    pub login: Option<Login>,
    pub seed: Option<Seed>,
    pub headless: Option<Headless>,
    /// Keys that the agent itself has built in, and that belong to no account.
    #[serde(default)]
    pub public_keys: Vec<String>,
    pub settings: Option<Settings>,
    pub briefing: Option<Briefing>,
    pub conversations: Option<Conversations>,
}

/// Splits a profile's arguments into groups, each of a flag and its values.
pub fn options(words: &[String]) -> impl Iterator<Item = &[String]> {
    words.chunk_by(|_, next| !next.starts_with('-'))
}

/// Whether `word` is `flag`, alone or with `=VALUE`.
pub fn is_flag(word: &OsStr, flag: &str) -> bool {
    word.as_encoded_bytes().split(|&byte| byte == b'=').next() == Some(flag.as_bytes())
}

pub fn is_given(words: &[OsString], flag: &str) -> bool {
    words[..end_of_options(words)].iter().any(|word| is_flag(word, flag))
}

/// Returns the index of `--`, after which no word is a flag, or the number of words if there is none.
pub fn end_of_options(words: &[OsString]) -> usize {
    words.iter().position(|word| word == "--").unwrap_or(words.len())
}

/// One of an agent's state folders. The box gets a private folder in its place.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Folder {
    pub path: InHome,
    /// The variable that overrides the folder's location.
    pub variable: Option<Variable>,
    /// The variable that overrides the location of the folder's parent, such as `XDG_DATA_HOME`. It is not set in the
    /// box, where it would affect other programs too.
    pub parent_variable: Option<Variable>,
    /// The entries of the host's folder that the box may read.
    #[serde(default)]
    pub shared: Vec<Relative>,
    /// Files that the agent insists on writing. The box gets a copy without tokens, and then the host's changes. A name
    /// may begin with `*`.
    #[serde(default)]
    pub copied: Vec<Name>,
}

/// What the `copied` files and the seed mean, so that the user's set-up works in the box.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The top-level key of the variables that the agent sets for itself.
    pub env: Option<String>,
    /// The keys beneath which there are commands or servers. The scripts that those name are shared.
    pub commands: Vec<String>,
    /// With one of these top-level keys, the agent gets its own API key in the box.
    pub key_helpers: Vec<String>,
    /// The shared files that can import others, by `@PATH`.
    pub imports: Vec<Name>,
}

/// How to add to the agent's system prompt.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Briefing {
    /// `$TEXT` stands for the text.
    #[serde(deserialize_with = "words")]
    pub arguments: Vec<String>,
    /// If the command line or the settings contain this, the user has a text of their own there, which must stay.
    pub unless: String,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conversations {
    /// A glob for their files in the first folder. Each name ends in the conversation's UUID and an extension.
    pub files: Relative,
    /// Whether each file's folder is named after the one in which the agent ran, with `-` for all but letters and digits.
    #[serde(default, rename = "by_folder")]
    pub is_by_folder: bool,
    /// The arguments after which the user names the one to resume.
    pub resume: Vec<String>,
}

/// A JSON file that is created in the agent's private folder. It gets the listed `keys` of the first file in `from`
/// that exists, and later changes to them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub file: Name,
    pub from: Vec<PathBuf>,
    pub keys: Vec<String>,
    /// The keys to take from the entry for this project, in the table `projects`.
    #[serde(default)]
    pub project_keys: Vec<String>,
}

/// How to run the agent for one turn without a terminal, as a loop does.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Headless {
    /// Arguments that go directly after the program's name.
    #[serde(deserialize_with = "words")]
    pub arguments: Vec<String>,
    pub prompt: Prompt,
    /// The flag that precedes the prompt, when the prompt is an argument.
    pub prompt_flag: Option<Word>,
    pub output: Output,
    /// Whether the agent reports the cost of a turn. The default depends on `output`.
    pub reports_cost: Option<bool>,
    /// The flag that limits how many dollars one turn may spend.
    pub cost_flag: Option<Word>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    Stdin,
    Argument,
}

/// The format of the events that the agent prints.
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

/// Declares a string type that is validated when it is deserialized. `$fix` is the error message.
macro_rules! checked {
    ($(#[$doc:meta])* $name:ident, $is_valid:expr, $fix:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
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
    /// A file name, with no `/`.
    Name, |text: &str| !text.contains('/') && is_plain_relative(text), "write one name, with no `/` or `..`"
);
checked!(
    /// A path beneath the home, starting with `~/`.
    InHome, |text: &str| text.strip_prefix("~/").is_some_and(is_plain_relative),
    "write a folder beneath the home, like \"~/.agent\", with no `..`"
);
checked!(
    /// A variable's name.
    Variable, |text: &str| !text.is_empty() && !text.contains('='), "write a variable's name, without `=`"
);

checked!(
    /// A path within a folder.
    Relative, is_plain_relative, "write a relative path, without `..`"
);
checked!(
    /// A place in a JSON file, as RFC 6901 writes it.
    Pointer, |text: &str| text.starts_with('/') && !text.contains('~'), "write a JSON pointer, like \"/tokens/access\""
);
checked!(
    /// The URL of an HTTPS server.
    HttpsUrl, |text: &str| text.starts_with("https://") && text.parse::<hyper::Uri>().is_ok(), "write a URL that starts with https://"
);

fn is_plain_relative(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

fn program<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Name::deserialize(input).map(|name| name.0)
}

fn words<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<Word>::deserialize(input)?.into_iter().map(|word| word.0).collect())
}
