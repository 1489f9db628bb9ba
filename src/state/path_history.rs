//! Remembers which paths were hidden from earlier boxes, and which they could write.
//!
//! One history is shared by all projects, because a box can make a `.git` and so change which folder a later run takes
//! for the project.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, State, stored};

#[derive(Default, Serialize, Deserialize)]
pub struct PathHistory {
    /// The project secrets that have been hidden. They stay hidden even if git's index lists them later.
    #[serde(with = "stored::paths")]
    pub hidden: BTreeSet<PathBuf>,
    /// The secrets whose names come from the user's configuration or a profile. They stay hidden as long as one names
    /// them.
    #[serde(default, with = "stored::paths")]
    pub hidden_while_named: BTreeSet<PathBuf>,
    /// The files that a box may have changed, and the folders in which a box may have planted links.
    #[serde(with = "stored::paths")]
    pub writable: BTreeSet<PathBuf>,
    /// The policy files in writable folders. They stay guarded even in runs that don't use them.
    #[serde(default, with = "stored::paths")]
    pub policies: BTreeSet<PathBuf>,
}

impl PathHistory {
    /// Returns only the paths that `known` lacks.
    pub fn without(mut self, known: &Self) -> Self {
        self.hidden.retain(|path| !known.hidden.contains(path));
        self.hidden_while_named.retain(|path| !known.hidden_while_named.contains(path));
        self.writable.retain(|path| !known.writable.contains(path));
        self.policies.retain(|path| !known.policies.contains(path));
        self
    }
}

impl State {
    pub fn path_history(&self) -> Result<PathHistory, Error> {
        stored::load(&self.root.join("ledger.json"))
    }

    pub fn add_to_path_history(&self, new: PathHistory) -> Result<(), Error> {
        if [&new.hidden, &new.hidden_while_named, &new.writable, &new.policies].iter().all(|paths| paths.is_empty()) {
            return Ok(());
        }
        let _lock = self.lock()?;
        let mut path_history = self.path_history()?;
        // Forget the projects that no longer exist. A box can't abuse this, because it can't remove a granted folder.
        let (kept, gone): (BTreeSet<_>, BTreeSet<_>) =
            path_history.writable.into_iter().partition(|folder| folder.try_exists().unwrap_or(true));
        for hidden in [&mut path_history.hidden, &mut path_history.hidden_while_named] {
            hidden.retain(|path| !path.ancestors().skip(1).any(|above| gone.contains(above)));
        }
        path_history.hidden_while_named.extend(new.hidden_while_named);
        path_history.policies.retain(|path| path.parent().is_some_and(|folder| folder.try_exists().unwrap_or(true)));
        path_history.policies.extend(new.policies);
        path_history.writable = kept;
        path_history.hidden.extend(new.hidden);
        path_history.writable.extend(new.writable);
        stored::save(&self.root.join("ledger.json"), &path_history)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use super::stored::{load, save};
    use super::*;

    #[test]
    fn format_1_opens_and_a_newer_or_damaged_file_is_refused() {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().canonicalize().unwrap().join("ledger.json");
        std::fs::write(&path, r#"{"version": 1, "hidden": ["/p/.env", [47, 255]], "writable": ["/p"]}"#).unwrap();
        let path_history: PathHistory = load(&path).unwrap();
        assert_eq!(path_history.hidden, ["/p/.env".into(), OsString::from_vec(vec![47, 255]).into()].into());
        save(&path, &path_history).unwrap();
        assert_eq!(load::<PathHistory>(&path).unwrap().hidden, path_history.hidden);

        std::fs::write(&path, r#"{"version": 2}"#).unwrap();
        assert!(matches!(load::<PathHistory>(&path), Err(Error::Newer { version: 2, .. })));
        std::fs::write(&path, "").unwrap();
        assert!(matches!(load::<PathHistory>(&path), Err(Error::Damaged { .. })));
    }
}
