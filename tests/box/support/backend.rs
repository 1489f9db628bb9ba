//! Which backend a test runs on, and assertions for promises that the two backends keep in different ways.

use std::sync::OnceLock;

use super::{Outcome, Session, eventually, exists};

/// The backend of tests that choose one themselves or use the default. `Launch` adds no `--isolation` flag for it.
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
    /// Asserts that a change to the read-only `path` failed or, under Landlock, that a notice says it was undone.
    #[track_caller]
    pub fn stopped_or_undone(self, path: &str) -> Self {
        if !on_landlock() {
            return self.fails();
        }
        let undoes = |line: &&str| line.contains(path) && (line.contains("put back") || line.contains("quarantined"));
        assert!(self.notices().iter().any(undoes), "no notice that {path} was undone");
        self
    }

    /// Asserts that the box created `path` in a writable folder that also holds secrets. Landlock can't allow that
    /// without opening the secrets too, so there the attempt must fail with a warning.
    #[track_caller]
    pub fn adds_beside_secrets(self, path: &str) -> Self {
        assert_eq!(exists(path), !on_landlock());
        if on_landlock() { self.fails().notes(&["holds secrets", "grant the folders"]) } else { self.ok() }
    }

    /// Asserts that no new file was quarantined. Under Landlock, restoring a guarded file also quarantines the box's
    /// version of it, and those copies are not counted.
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
    /// Asserts that `change` to a guarded file succeeds in the box and that `is_intact` stays true on the host. Under
    /// Landlock, it need only become true again once the launcher has restored the file.
    #[track_caller]
    pub fn held_or_undone(&mut self, change: &str, mut is_intact: impl FnMut() -> bool) {
        self.sh(change).ok();
        if on_landlock() {
            eventually(&format!("the undoing of {change}"), is_intact);
        } else {
            assert!(is_intact(), "after {change}");
        }
    }

    /// Asserts that `change` to a read-only file fails and that `is_intact` stays true. Under Landlock, the change may
    /// succeed, but `is_intact` must become true again once the launcher has restored the file.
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
