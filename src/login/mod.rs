//! An agent's login that stays outside the box. The box gets a file of the same shape with stand-ins, and the proxy
//! puts the real token into its requests. ralph-box refreshes the host's file, and takes nothing from a box to do so.
//!
//! `file` reads the host's login from its `store`, and makes the box's file. `refresh` is the process that renews a token, under the agent's own
//! `locks`.

mod file;
mod locks;
mod refresh;
mod store;

use std::path::PathBuf;

use project::records::stored::StoredPath;
use serde::{Deserialize, Serialize};

pub use self::file::{LoginFile, stand_in};
pub use self::refresh::{FLAG, renew, serve};
pub use self::store::{KeychainItem, Store};
use crate::config::login::Token;

/// One token of a login, and where to find it.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoginToken {
    pub agent: String,
    pub store: Store,
    /// The agent's own folder, in which it keeps its locks.
    pub folder: StoredPath,
    pub token: Token,
}

/// The file that a box gets in place of a login.
pub struct StandInFile {
    pub agent: String,
    pub host: PathBuf,
    pub copy: PathBuf,
    /// `None` if the host has no login that can be used.
    pub content: Option<Vec<u8>>,
}
