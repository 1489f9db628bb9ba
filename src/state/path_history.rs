//! What earlier boxes were kept from and could write. It is not per project, because a box can change what a
//! later run takes for the project by making a `.git`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, State, stored};

#[derive(Default, Serialize, Deserialize)]
pub struct PathHistory {
    /// Project secrets, which stay hidden whatever git's index comes to say.
    #[serde(with = "stored::paths")]
    pub hidden: BTreeSet<PathBuf>,
    /// The same for the names that another layer than the default adds. They stay hidden for as long as one does.
    #[serde(default, with = "stored::paths")]
    pub hidden_while_named: BTreeSet<PathBuf>,
    /// Files that a box may have changed, and folders in which a box may have planted links.
    #[serde(with = "stored::paths")]
    pub writable: BTreeSet<PathBuf>,
    /// Policy files in writable folders, which stay guarded in runs that don't use them.
    #[serde(default, with = "stored::paths")]
    pub policies: BTreeSet<PathBuf>,
}

impl PathHistory {
    /// The entries that `known` lacks.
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
        // Forgets the projects that are gone. A box can't bring that about: it can't remove a folder that it was given.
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
