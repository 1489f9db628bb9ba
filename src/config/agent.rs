//! The `[agent]` table of a profile.

use std::path::PathBuf;

use serde::Deserialize;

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
