//! The project files that the user has read and accepted.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Error, State, stored};

#[derive(Default, Serialize, Deserialize)]
struct Trust {
    /// By path, the SHA-256 of the text that was last accepted there.
    files: BTreeMap<String, String>,
}

/// Escaped, so that two paths that are not UTF-8 never share a key.
fn key(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().escape_ascii().to_string()
}

impl State {
    pub fn trusts(&self, path: &Path, digest: &str) -> Result<bool, Error> {
        let trust: Trust = stored::load(&self.root.join("trust.json"))?;
        Ok(trust.files.get(&key(path)).is_some_and(|trusted| trusted == digest))
    }

    pub fn trust(&self, path: &Path, digest: String) -> Result<(), Error> {
        let (_lock, record) = (self.lock()?, self.root.join("trust.json"));
        let mut trust: Trust = stored::load(&record)?;
        trust.files.insert(key(path), digest);
        stored::save(&record, &trust)
    }
}
