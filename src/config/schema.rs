//! The one schema of policies and profiles. policies/default.toml explains each key where it uses it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::Deserialize;

use crate::policy::{HostPattern, Tier, Wildcard};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    pub version: Version,
    pub filesystem: Filesystem,
    pub project: Project,
    pub repository: Repository,
    pub toolchains: Toolchains,
    pub network: Network,
    pub env: Env,
    pub agent: Option<Agent>,
}

/// The only version of the schema.
#[derive(Default, Deserialize)]
#[serde(try_from = "u32")]
pub struct Version;

impl TryFrom<u32> for Version {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        if number == 1 { Ok(Self) } else { Err("the version must be 1") }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filesystem {
    pub deny: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
    pub read_write: Vec<PathBuf>,
    pub auth: Vec<PathBuf>,
    pub secrets: Vec<PathBuf>,
}

impl Filesystem {
    pub fn rules(&self) -> impl Iterator<Item = (Tier, &PathBuf)> {
        let lists = [
            (Tier::Denied, &self.deny),
            (Tier::Auth, &self.auth),
            (Tier::ReadOnly, &self.read_only),
            (Tier::ReadWrite, &self.read_write),
        ];
        lists.into_iter().flat_map(|(tier, paths)| paths.iter().map(move |path| (tier, path)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Project {
    pub secrets: Vec<Wildcard>,
    pub examples: Vec<Wildcard>,
    pub skip: Vec<Wildcard>,
    pub guarded: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Repository {
    pub inert: Vec<Wildcard>,
    pub settings: Vec<Settings>,
}

/// Git settings that hold in the box.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub set: BTreeMap<String, String>,
    /// Not when one of these paths is in the auth tier.
    pub unless_auth: Vec<PathBuf>,
    /// Nor when the path in this key of the user's git configuration is.
    pub unless_auth_of: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Toolchains {
    pub system: Vec<PathBuf>,
    pub siblings: Vec<PathBuf>,
    pub markers: Vec<PathBuf>,
    pub shared: Vec<PathBuf>,
    pub managers: Vec<Vec<PathBuf>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<HostPattern>,
    pub block: Vec<HostPattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    pub pass: Vec<Wildcard>,
    #[serde(deserialize_with = "text_values")]
    pub set: BTreeMap<String, OsString>,
}

/// A value from a flag may be any bytes; one from a file is text.
fn text_values<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeMap<String, OsString>, D::Error> {
    let values = BTreeMap::<String, String>::deserialize(input)?;
    Ok(values.into_iter().map(|(name, value)| (name, value.into())).collect())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// The program's name.
    pub command: String,
    /// Put before the user's arguments.
    #[serde(default)]
    pub arguments: Vec<String>,
    /// Put after those by `--yolo`.
    pub yolo: Vec<String>,
    /// Where the agent keeps its state. The box has a folder of its own in this place.
    pub folder: PathBuf,
    /// The variable that moves that folder.
    pub folder_variable: String,
    /// What the box may read in the host's folder.
    #[serde(default)]
    pub shared: Vec<PathBuf>,
    pub login: Option<Login>,
    pub seed: Option<Seed>,
}

/// A JSON file in the agent's folder that is kept equal to the host's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub file: PathBuf,
    /// It is left out when one of these variables is set.
    pub unless: Vec<String>,
    /// What to do instead on macOS, where the agent keeps its login in the keychain.
    pub without_keychain: Option<String>,
}

/// A JSON file in the agent's folder that starts with some keys of the first host file that exists.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub file: PathBuf,
    pub from: Vec<PathBuf>,
    pub keys: Vec<String>,
}
