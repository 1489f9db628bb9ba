//! Remembers the project configuration files that the user has read and trusted.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Error, State, stored};

#[derive(Default, Serialize, Deserialize)]
struct Trust {
    /// The SHA-256 of the text that was last trusted at each path.
    files: BTreeMap<String, String>,
    /// When each path was last trusted.
    #[serde(default)]
    times: BTreeMap<String, SystemTime>,
}

impl Trust {
    fn has(&self, path: &Path, digest: &str) -> bool {
        self.files.get(&key(path)).is_some_and(|trusted| trusted == digest)
    }
}

/// Returns the JSON key for `path`. Its bytes are escaped, so that two paths that are not UTF-8 never share a key.
fn key(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().escape_ascii().to_string()
}

impl State {
    pub fn trusts(&self, path: &Path, digest: &str) -> Result<bool, Error> {
        let trust: Trust = stored::load(&self.root.join("trust.json"))?;
        Ok(trust.has(path, digest))
    }

    /// Returns whether the user has trusted the text with this digest between `start` and now.
    pub fn trusts_since(&self, start: SystemTime, path: &Path, digest: &str) -> Result<bool, Error> {
        let trust: Trust = stored::load(&self.root.join("trust.json"))?;
        let is_recent = trust.times.get(&key(path)).is_some_and(|time| (start..=SystemTime::now()).contains(time));
        Ok(is_recent && trust.has(path, digest))
    }

    pub fn trust(&self, path: &Path, digest: String) -> Result<(), Error> {
        let (_lock, record) = (self.lock()?, self.root.join("trust.json"));
        let mut trust: Trust = stored::load(&record)?;
        trust.files.insert(key(path), digest);
        trust.times.insert(key(path), SystemTime::now());
        stored::save(&record, &trust)
    }
}
