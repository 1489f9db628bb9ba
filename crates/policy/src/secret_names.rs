//! Decides from its name whether a file in a project is a secret.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::Deserialize;

use super::Wildcard;

/// The prefix and suffix that an editor adds to name a backup. It is written with `*` for the file's name, like `#*#`.
#[derive(Clone, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct CopyName {
    pub before: String,
    pub after: String,
}

impl TryFrom<String> for CopyName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parts = text.split_once('*').filter(|(_, after)| !after.contains('*'));
        let (before, after) = parts.ok_or("write it with one `*` for the original's name, like \"*.bak\"")?;
        Ok(Self { before: before.into(), after: after.into() })
    }
}

#[derive(Clone, Default, Hash)]
pub struct SecretNames {
    pub files: Vec<Wildcard>,
    pub folders: Vec<Wildcard>,
    /// Names that match `files` but hold no secret, such as `.env.example`.
    pub examples: Vec<Wildcard>,
    pub copies: Vec<CopyName>,
}

impl SecretNames {
    pub fn matches(&self, name: &OsStr, is_folder: bool) -> bool {
        match is_folder {
            true => Wildcard::any(&self.folders, name),
            false => self.with_originals(name).any(|name| Wildcard::any(&self.files, name)),
        }
    }

    pub fn is_example(&self, name: &OsStr) -> bool {
        self.with_originals(name).any(|name| Wildcard::any(&self.examples, name))
    }

    /// Returns `name`, and the name of each file of which it could be an editor's backup.
    pub fn with_originals<'a>(&'a self, name: &'a OsStr) -> impl Iterator<Item = &'a OsStr> {
        let original =
            |copy: &CopyName| name.as_bytes().strip_prefix(copy.before.as_bytes())?.strip_suffix(copy.after.as_bytes());
        [name].into_iter().chain(self.copies.iter().filter_map(original).map(OsStr::from_bytes))
    }
}
