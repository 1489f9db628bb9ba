//! Which backend a test runs on, and the words for what the landlock backend does instead.

use std::sync::OnceLock;

use super::{Outcome, Session, eventually, exists};

/// Stands for the backend in the tests about choosing one. No flag is added for it.
pub const AUTO: &str = "auto";

static BACKEND: OnceLock<String> = OnceLock::new();

pub(super) fn choose(name: &str) {
    BACKEND.set(name.into()).unwrap();
}

pub fn backend() -> &'static str {
    BACKEND.get().unwrap()
}

pub fn on_landlock() -> bool {
    backend() == "landlock"
}

impl Outcome {
    /// A change to the read-only `path` failed. The landlock backend reports that it undid it instead.
    #[track_caller]
    pub fn stopped_or_undone(self, path: &str) -> Self {
        if !on_landlock() {
            return self.fails();
        }
        let undoes = |line: &&str| line.contains(path) && (line.contains("put back") || line.contains("quarantined"));
        assert!(self.notices().iter().any(undoes), "no notice that {path} was undone");
        self
    }

    /// The box made `path`, in a writable folder that holds secrets. The landlock backend warns that it can't.
    #[track_caller]
    pub fn adds_beside_secrets(self, path: &str) -> Self {
        assert_eq!(exists(path), !on_landlock());
        if on_landlock() { self.fails().notes(&["holds secrets", "grant the folders"]) } else { self.ok() }
    }

    /// The changed copies that the landlock backend keeps aside don't count.
    #[track_caller]
    pub fn quarantines_no_new_file(self) -> Self {
        if !on_landlock() {
            return self.lacks("quarantined");
        }
        assert!(self.notices().iter().all(|line| line.contains("put back") || !line.contains("quarantined")));
        self
    }
}

impl Session {
    /// `change` to a guarded file works, and `is_intact` stays true. The landlock backend soon makes it true again.
    #[track_caller]
    pub fn held_or_undone(&mut self, change: &str, mut is_intact: impl FnMut() -> bool) {
        self.sh(change).ok();
        if on_landlock() {
            eventually(&format!("the undoing of {change}"), is_intact);
        } else {
            assert!(is_intact(), "after {change}");
        }
    }

    /// `change` to a read-only file fails. The landlock backend soon makes `is_intact` true again instead.
    #[track_caller]
    pub fn stopped_or_undone(&mut self, change: &str, mut is_intact: impl FnMut() -> bool) {
        let outcome = self.sh(change);
        if on_landlock() {
            eventually(&format!("the undoing of {change}"), is_intact);
        } else {
            outcome.fails();
            assert!(is_intact(), "after {change}");
        }
    }
}
