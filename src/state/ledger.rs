//! What earlier boxes were kept from and could write. It is not per project, because a box can change what a
//! later run takes for the project by making a `.git`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, State, stored};

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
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

impl Ledger {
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
    pub fn ledger(&self) -> Result<Ledger, Error> {
        stored::load(&self.root.join("ledger.json"))
    }

    pub fn add_to_ledger(&self, new: Ledger) -> Result<(), Error> {
        if [&new.hidden, &new.hidden_while_named, &new.writable, &new.policies].iter().all(|paths| paths.is_empty()) {
            return Ok(());
        }
        let _lock = self.lock()?;
        let mut ledger = self.ledger()?;
        // Forgets the projects that are gone. A box can't bring that about: it can't remove a folder that it was given.
        let (kept, gone): (BTreeSet<_>, BTreeSet<_>) =
            ledger.writable.into_iter().partition(|folder| folder.try_exists().unwrap_or(true));
        for hidden in [&mut ledger.hidden, &mut ledger.hidden_while_named] {
            hidden.retain(|path| !path.ancestors().skip(1).any(|above| gone.contains(above)));
        }
        ledger.hidden_while_named.extend(new.hidden_while_named);
        ledger.policies.retain(|path| path.parent().is_some_and(|folder| folder.try_exists().unwrap_or(true)));
        ledger.policies.extend(new.policies);
        ledger.writable = kept;
        ledger.hidden.extend(new.hidden);
        ledger.writable.extend(new.writable);
        stored::save(&self.root.join("ledger.json"), &ledger)
    }
}
