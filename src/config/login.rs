//! The `[agent.login]` table of a profile, which describes the JSON file that holds the agent's login.

use std::collections::BTreeMap;

use policy::HostPattern;
use serde::{Deserialize, Serialize};

use super::agent::{HttpsUrl, Name, Pointer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub file: Name,
    /// The box does not get the login if one of these variables is set.
    #[serde(default)]
    pub unless: Vec<String>,
    /// But it does if this holds, because the agent would then use the login and not the key.
    pub despite_key: Option<FileText>,
    /// The service under which the agent keeps the file's content in the keychain of macOS.
    pub keychain_item: Option<String>,
    /// Advice for a user whose login is in the keychain or a keyring, and not in the file.
    pub without_keychain: Option<String>,
    /// How to tell that. Without it, a missing file means the keychain on macOS, and no login elsewhere.
    pub keyring: Option<FileText>,
    /// With these, the login stays outside, and the box gets a file with stand-ins. Without, it gets the real file.
    #[serde(default)]
    pub tokens: Vec<Token>,
}

/// Holds if `file`, in the agent's folder, contains `text` in a line that is no comment.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileText {
    pub file: Name,
    #[serde(default)]
    pub text: String,
}

/// One of the tokens or keys that the login file may have.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub at: Pointer,
    pub hosts: Vec<HostPattern>,
    /// The paths on those hosts that could revoke it, or turn it into another credential.
    #[serde(default)]
    pub closed_paths: Vec<String>,
    /// The values that belong with it and are no secret. The box's file has nothing that a profile does not list.
    #[serde(default)]
    pub kept: Vec<Pointer>,
    /// An OpenID Connect ID token. The box gets its claims, but not its signature.
    pub id_token: Option<Pointer>,
    pub refresh: Option<Refresh>,
}

/// How to get a new access token, with OAuth 2.0's `refresh_token` grant.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    pub token: Pointer,
    pub url: HttpsUrl,
    /// Whether the request is a form. Otherwise it is JSON.
    #[serde(default)]
    pub form: bool,
    /// The request's other fields, such as `client_id`.
    #[serde(default)]
    pub parameters: BTreeMap<String, String>,
    /// When the access token expires, in milliseconds since 1970. Without this, a JWT's own `exp` counts.
    pub expires: Option<Pointer>,
    /// The same for the refresh token.
    pub token_expires: Option<Pointer>,
    /// When the last refresh was, as RFC 3339 text.
    pub time: Option<Pointer>,
    /// The folders that the agent makes as locks while it refreshes. Each is what follows the path of its own folder.
    #[serde(default)]
    pub locks: Vec<String>,
    /// The same, for whenever it writes the file.
    #[serde(default)]
    pub write_locks: Vec<String>,
}
