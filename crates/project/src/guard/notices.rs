//! Tells the user what the guards have done, and writes it to the run's log.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;
use text::report::{self, Level};

use super::hints::LiftHint;

/// How long a notice waits before it is printed. Some changes are held only until git has finished, and those need no
/// notice.
const DELAY: Duration = Duration::from_millis(250);
/// The limit on the paths or keys that one line names.
const MAX_NAMED: usize = 5;
/// The limit on the lines about quarantined and restored files that are printed at one time.
const MAX_LINES: usize = 20;

/// Where the notices go once the box has started.
pub trait Output: Send {
    fn say(&self, level: Level, line: &str);
    /// Writes a `guard` event to the run's log.
    fn log(&self, fields: serde_json::Value);
}

/// What the guards did about a change.
pub enum Outcome {
    /// The change stays in the private copy, and the host's files were not touched.
    Held,
    /// The file was moved to this quarantined path.
    Quarantined(PathBuf),
    /// The host's version was put back. The path, if any, is where the changed file was quarantined.
    PutBack(Option<PathBuf>),
    /// The box had removed the file, and the host has it again.
    Restored,
}

#[derive(Default)]
pub struct Notices {
    /// The user's current folder. Paths are printed relative to it.
    folder: PathBuf,
    /// Whether the box has private copies. Without them, the box loses each change that is held.
    pub has_copies: bool,
    output: Option<Box<dyn Output>>,
    /// The lines that came up before the box started, when there was no output yet.
    pub early_lines: Vec<String>,
    /// The notices that are waiting out [`DELAY`].
    pending: BTreeMap<PathBuf, Outcome>,
    /// The held keys of each git config that has a pending notice.
    keys: BTreeMap<PathBuf, Vec<String>>,
    /// How to lift the guard on each path. It is filled only if the box has no private copies.
    pub lift_hints: BTreeMap<PathBuf, LiftHint>,
    /// When the oldest pending notice was added.
    since: Option<Instant>,
    /// The paths that have been announced as held and still are. The user is reminded of them at the end.
    announced: BTreeSet<PathBuf>,
    /// The paths whose failed sync has been reported.
    failed: BTreeSet<PathBuf>,
    /// The paths that changed on the host while a box may have been able to write them.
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

    /// Formats `path` as the user would type it in their shell.
    pub fn typed(&self, path: &Path) -> String {
        report::typed(path, &self.folder)
    }

    /// Formats the first few of `paths`, and counts the rest.
    pub fn list<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> String {
        report::some_of(&paths.into_iter().map(|path| self.typed(path)).collect::<Vec<_>>(), MAX_NAMED)
    }

    /// Sets the keys to name in the next line about the git config at `path`.
    pub fn set_keys(&mut self, path: &Path, keys: Vec<String>) {
        self.keys.extend((!keys.is_empty()).then(|| (path.to_owned(), keys)));
    }

    /// Queues a notice about `path`.
    pub fn add(&mut self, path: PathBuf, outcome: Outcome) {
        let is_held = |outcome: &Outcome| matches!(outcome, Outcome::Held);
        let has_pending_line = self.pending.get(&path).is_some_and(|earlier| !is_held(earlier));
        let is_repeated = is_held(&outcome) && !self.keys.contains_key(&path) && self.announced.contains(&path);
        // Skip a "held" line that would repeat an earlier one, or a pending line about quarantine or putting back.
        // Without private copies, every held change gets a line of that other kind.
        if is_repeated || is_held(&outcome) && (has_pending_line || !self.has_copies) {
            return;
        }
        // Print the pending line first, so that the user learns where each quarantined file is.
        if has_pending_line {
            let keys = self.keys.get(&path).cloned().unwrap_or_default();
            self.flush();
            self.set_keys(&path, keys);
        }
        self.since.get_or_insert_with(Instant::now);
        self.pending.insert(path, outcome);
    }

    /// Forgets `path`, because its change has passed or the box has undone it. A pending line about a quarantined file
    /// is kept as long as that file exists.
    pub fn forget(&mut self, path: &Path) {
        self.announced.remove(path);
        let has_copy = |outcome: &Outcome| matches!(outcome, Outcome::Quarantined(copy) | Outcome::PutBack(Some(copy)) if copy.exists());
        if !self.pending.get(path).is_some_and(has_copy) {
            self.pending.remove(path);
        }
    }

    /// Returns whether `path` is a quarantined file so new that its notice is still pending.
    pub fn is_just_quarantined(&self, path: &Path) -> bool {
        self.pending.values().any(|outcome| matches!(outcome, Outcome::Quarantined(copy) if copy == path))
    }

    /// Calls [`Self::forget`] for `path` and every path beneath it.
    pub fn forget_under(&mut self, path: &Path) {
        let paths = self.announced.iter().chain(self.pending.keys()).filter(|it| it.starts_with(path));
        paths.cloned().collect::<Vec<_>>().iter().for_each(|path| self.forget(path));
    }

    /// Reports that both sides changed `path`, and that the box's version is now in `copy`.
    pub fn set_aside(&mut self, path: &Path, copy: &Path) {
        self.record("set_aside", path, Some(copy));
        let (path, copy) = (self.typed(path), self.typed(copy));
        self.say(
            Level::Warning,
            format_args!("{path} has changed on the host, so the box has that version now; the box's earlier version is in {copy}"),
        );
    }

    /// Reports a failed sync, once for each path.
    pub fn sync_failed(&mut self, path: &Path, cause: &io::Error) {
        if self.failed.insert(path.to_owned()) {
            let path = self.typed(path);
            self.say(Level::Warning, format_args!(
                "cannot sync the box's copy of {path} ({cause}), so the host does not get the box's changes there; to drop them: ralph-box trust --discard {path}"
            ));
        }
    }

    /// Prints the pending notices if they have waited long enough. Otherwise returns how much longer they have to wait.
    pub fn tick(&mut self) -> Option<Duration> {
        let left = DELAY.checked_sub(self.since?.elapsed());
        if left.is_none() {
            self.flush();
        }
        left
    }

    /// Prints and logs all pending notices.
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
        let copy = if self.has_copies { "" } else { "; to work where nothing is guarded: --copy" };
        Some(format!("; to lift the guard: --rw {}{alternative}{copy}", self.typed(&hint.guarded_path)))
    }

    /// Leaves some paths out of the final reminder. Use it for those that have only a quarantined file and no held
    /// change, because `trust --show` does not list them.
    pub fn omit_from_reminder(&mut self, is_unlisted: impl Fn(&Path) -> bool) {
        self.announced.retain(|path| !is_unlisted(path));
    }

    /// Prints the pending notices, reminds the user of the changes that are still held, and names the files that
    /// changed during a window.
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
