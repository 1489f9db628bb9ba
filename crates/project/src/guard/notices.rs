//! Tells the user, and the log, what the guards have done.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;
use sys::report::{self, Level};

use super::hints::LiftHint;

/// A change may be held only until git has finished, which is not worth a line.
const DELAY: Duration = Duration::from_millis(250);
const MAX_NAMED: usize = 5;
/// Of the files that are quarantined or put back at one time, this many get a line each.
const MAX_LINES: usize = 20;

/// Where the notices go once the box has started.
pub trait Output: Send {
    fn say(&self, level: Level, line: &str);
    /// Writes a `guard` event to the run's log.
    fn log(&self, fields: serde_json::Value);
}

pub enum Outcome {
    Held,
    /// Each with where the change is now.
    Quarantined(PathBuf),
    PutBack(Option<PathBuf>),
    /// The box had removed this file, and the host has it again.
    Restored,
}

#[derive(Default)]
pub struct Notices {
    /// Where the user's shell stands.
    folder: PathBuf,
    /// Whether the box has private copies. Without them, a guard gets in its way.
    pub has_copies: bool,
    output: Option<Box<dyn Output>>,
    /// The lines from before the box started.
    pub early_lines: Vec<String>,
    pending: BTreeMap<PathBuf, Outcome>,
    /// The keys that are held, of each git config among those.
    keys: BTreeMap<PathBuf, Vec<String>>,
    /// How to lift the guard on each path. It is filled only if the box has no private copies.
    pub lift_hints: BTreeMap<PathBuf, LiftHint>,
    since: Option<Instant>,
    announced: BTreeSet<PathBuf>,
    failed: BTreeSet<PathBuf>,
    /// What changed on the host while it was without its mount.
    pub changed_in_window: BTreeSet<PathBuf>,
}

impl Notices {
    pub fn new(folder: &Path, has_copies: bool) -> Self {
        Self { folder: folder.to_owned(), has_copies, ..Self::default() }
    }

    pub fn connect(&mut self, output: Box<dyn Output>) {
        self.output = Some(output);
    }

    pub fn say(&mut self, level: Level, line: impl Display) {
        match &self.output {
            Some(output) => output.say(level, &line.to_string()),
            None => self.early_lines.push(line.to_string()),
        }
    }

    pub fn typed(&self, path: &Path) -> String {
        report::typed(path, &self.folder)
    }

    pub fn list<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> String {
        report::some_of(&paths.into_iter().map(|path| self.typed(path)).collect::<Vec<_>>(), MAX_NAMED)
    }

    /// For the next line about the git config at `path`.
    pub fn set_keys(&mut self, path: &Path, keys: Vec<String>) {
        self.keys.extend((!keys.is_empty()).then(|| (path.to_owned(), keys)));
    }

    pub fn add(&mut self, path: PathBuf, outcome: Outcome) {
        let is_held = |outcome: &Outcome| matches!(outcome, Outcome::Held);
        let has_pending_line = self.pending.get(&path).is_some_and(|earlier| !is_held(earlier));
        let is_repeated = is_held(&outcome) && !self.keys.contains_key(&path) && self.announced.contains(&path);
        if is_repeated || is_held(&outcome) && (has_pending_line || !self.has_copies) {
            return;
        }
        if has_pending_line {
            let keys = self.keys.get(&path).cloned().unwrap_or_default();
            self.flush();
            self.set_keys(&path, keys);
        }
        self.since.get_or_insert_with(Instant::now);
        self.pending.insert(path, outcome);
    }

    /// The host has the change by now, or the box has taken it back.
    pub fn forget(&mut self, path: &Path) {
        self.announced.remove(path);
        let has_copy = |outcome: &Outcome| matches!(outcome, Outcome::Quarantined(copy) | Outcome::PutBack(Some(copy)) if copy.exists());
        if !self.pending.get(path).is_some_and(has_copy) {
            self.pending.remove(path);
        }
    }

    /// Whether `path` is a quarantined file that has been made just now.
    pub fn is_just_quarantined(&self, path: &Path) -> bool {
        self.pending.values().any(|outcome| matches!(outcome, Outcome::Quarantined(copy) if copy == path))
    }

    /// The same for all at `path` and beneath it.
    pub fn forget_under(&mut self, path: &Path) {
        let paths = self.announced.iter().chain(self.pending.keys()).filter(|it| it.starts_with(path));
        paths.cloned().collect::<Vec<_>>().iter().for_each(|path| self.forget(path));
    }

    pub fn set_aside(&mut self, path: &Path, copy: &Path) {
        self.record("set_aside", path, Some(copy));
        let (path, copy) = (self.typed(path), self.typed(copy));
        self.say(
            Level::Warning,
            format_args!("{path} has changed on the host, so the box has that version now; the box's earlier version is in {copy}"),
        );
    }

    pub fn sync_failed(&mut self, path: &Path, cause: &io::Error) {
        if self.failed.insert(path.to_owned()) {
            let path = self.typed(path);
            self.say(Level::Warning, format_args!(
                "cannot sync the box's copy of {path} ({cause}), so the host does not get the box's changes there; to drop them: ralph-box trust --discard {path}"
            ));
        }
    }

    /// Prints what has waited long enough. Returns when to call it again.
    pub fn tick(&mut self) -> Option<Duration> {
        let left = DELAY.checked_sub(self.since?.elapsed());
        if left.is_none() {
            self.flush();
        }
        left
    }

    fn flush(&mut self) {
        self.since = None;
        let (mut held, mut lines) = (Vec::new(), Vec::new());
        for (path, outcome) in std::mem::take(&mut self.pending) {
            let name = self.typed(&path);
            let advice = self.lift_advice(&path).unwrap_or_default();
            let how_to_trust = format!("the host gets it once you trust it: ralph-box trust {name}{advice}");
            let keys = self.keys.remove(&path).map(|keys| format!(" ({})", report::some_of(&keys, MAX_NAMED)));
            let name = name + &keys.unwrap_or_default();
            match outcome {
                Outcome::Held => {
                    self.record("held", &path, None);
                    held.push(name);
                }
                Outcome::Restored => {
                    self.record("put_back", &path, None);
                    lines.push(format!("put back {name}, since the box's removal of a guarded file is held only during the run; to remove it: rm {name}"));
                    continue;
                }
                Outcome::Quarantined(copy) => {
                    self.record("quarantined", &path, Some(&copy));
                    let copy = self.typed(&copy);
                    lines.push(format!("quarantined {name}, which the host would run; the change is held, with a copy in {copy}; {how_to_trust}"));
                }
                Outcome::PutBack(copy) => {
                    self.record("put_back", &path, copy.as_deref());
                    let copy = copy.map(|copy| format!(", with a copy in {}", self.typed(&copy))).unwrap_or_default();
                    lines.push(format!("put back {name}, which is guarded; the change is held{copy}; {how_to_trust}"));
                }
            }
            self.announced.insert(path);
        }
        lines.iter().take(MAX_LINES).for_each(|line| self.say(Level::Warning, line));
        if let more @ 1.. = lines.len().saturating_sub(MAX_LINES) {
            self.say(Level::Warning, format_args!("set aside {more} more guarded files; to list them: ralph-box log"));
        }
        if !held.is_empty() {
            let held = report::some_of(&held, MAX_NAMED);
            self.say(Level::Warning, format_args!("held the box's changes to {held}; the host gets them once you trust them; to see them: ralph-box trust --show"));
        }
    }

    /// Returns the end of a line about `path`, which says how to lift its guard.
    fn lift_advice(&self, path: &Path) -> Option<String> {
        let hint = self.lift_hints.get(path)?;
        let alternative = if hint.guards_git_helps { ", or --guards git" } else { "" };
        Some(format!("; to lift the guard: --rw {}{alternative}", self.typed(&hint.guarded_path)))
    }

    /// For the paths of which `trust --show` will not know, since there is only a quarantined file for them.
    pub fn omit_from_reminder(&mut self, is_unlisted: impl Fn(&Path) -> bool) {
        self.announced.retain(|path| !is_unlisted(path));
    }

    /// Prints the rest, and recalls what has been held earlier in the run and still is.
    pub fn finish(&mut self) {
        let earlier: Vec<PathBuf> =
            self.announced.iter().filter(|path| !self.pending.contains_key(*path)).cloned().collect();
        self.flush();
        if !earlier.is_empty() {
            let earlier = self.list(&earlier);
            self.say(Level::Warning, format_args!("still held: {earlier}; to see the changes: ralph-box trust --show"));
        }
        if !self.changed_in_window.is_empty() {
            let changed_in_window = self.list(&self.changed_in_window);
            self.say(Level::Warning, format_args!(
                "{changed_in_window} changed on the host during the run, and a box can write a guarded file just after it is saved; check that the changes are yours"
            ));
        }
    }

    fn record(&self, action: &str, path: &Path, copy: Option<&Path>) {
        let details =
            json!({"action": action, "path": path.to_string_lossy(), "copy": copy.map(Path::to_string_lossy)});
        self.output.iter().for_each(|output| output.log(details.clone()));
    }
}
