//! Turns the watcher's events into the work that the next sweep has to do.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use policy::Guards;

use super::{Event, Scan};

/// With more changed paths than this, it is as quick to check every entry.
const MAX_PATHS: usize = 10_000;

/// The file names whose creation or removal can change what a scan finds. Events for other files are ignored.
#[derive(Clone)]
pub struct WatchedNames {
    guards: Arc<Guards>,
    paths: Arc<Vec<PathBuf>>,
    /// The set is built from the other two fields at the first event, so that a launch does not pay for it.
    names: Arc<OnceLock<Mutex<HashSet<OsString>>>>,
}

impl WatchedNames {
    pub(super) fn new(guards: Arc<Guards>, paths: Vec<PathBuf>) -> Self {
        Self { guards, paths: paths.into(), names: Arc::default() }
    }

    pub(super) fn add(&self, path: &Path) {
        self.names().extend(path.iter().map(OsStr::to_owned));
    }

    fn names(&self) -> MutexGuard<'_, HashSet<OsString>> {
        let work_out = || {
            let mut names = Scan::watched_names(&self.guards);
            names.extend(self.paths.iter().flatten().map(OsStr::to_owned));
            names.into()
        };
        self.names.get_or_init(work_out).lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A summary of the events since the last sweep.
#[derive(Default)]
pub struct Changes {
    /// The changed paths. The entries at, above and beneath them have to be checked.
    pub(super) paths: BTreeSet<PathBuf>,
    /// Whether every entry has to be checked.
    pub(super) affects_all: bool,
    /// Whether a new guarded path or secret may have appeared.
    pub(super) needs_scan: bool,
    /// Whether a `HEAD` or an index has changed, which can change what counts as known.
    pub(super) has_git_changed: bool,
    /// Whether there has been any event at all during the run, even an ignored one.
    pub(super) has_events: bool,
}

impl Changes {
    /// Adds `event` to the summary, and returns whether it calls for a sweep.
    pub fn note(&mut self, event: &Event<'_>, watched: &WatchedNames) -> bool {
        self.has_events = true;
        match *event {
            Event::Anything => (self.affects_all, self.needs_scan, self.has_git_changed) = (true, true, true),
            Event::InGuarded(guarded) => self.add(guarded.to_owned()),
            Event::InFolder { folder, name, is_folder } => {
                // Git works on `NAME` through `NAME.lock`, so an event for the lock file counts as one for `NAME`.
                let locked = name.to_str().and_then(|name| name.strip_suffix(".lock")).map(OsStr::new);
                let subject = locked.filter(|_| !is_folder).unwrap_or(name);
                let is_watched = is_folder || watched.names().contains(subject);
                if !is_watched && !watched.guards.secrets.matches(name, is_folder) {
                    return false;
                }
                self.needs_scan |= subject == name || !is_watched;
                self.has_git_changed |= subject == "HEAD" || subject == "index";
                self.add(folder.join(subject));
            }
        }
        true
    }

    fn add(&mut self, path: PathBuf) {
        self.affects_all |= self.paths.len() >= MAX_PATHS;
        self.paths.extend((!self.affects_all).then_some(path));
    }
}
