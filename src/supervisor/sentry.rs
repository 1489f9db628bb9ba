//! Answers changes to the host's files during a run: it has replaced files covered again, new guarded files
//! quarantined and logins carried across.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::logins::Logins;
use super::worker::{Job, Worker};
use crate::backend::{Outline, Request, Running};
use crate::config::{Document, PROJECT_FILE};
use crate::disk::{self, FileType};
use crate::guard::{self, Change, Scan, Snapshot, Watcher};
use crate::policy::{Origin, Policy, Tier};
use crate::report::{self, Level, Reporter};
use crate::state::log::Log;
use crate::state::{Baseline, State, Tenancy};

/// How often to look when the kernel can't tell us.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long a guarded file may be gone and still count as being saved, not deleted.
const SAVE_TIME: Duration = Duration::from_millis(250);

/// What is watched, from before the box starts.
pub struct Watch {
    watcher: Arc<Watcher>,
    covered: Vec<PathBuf>,
    pub snapshot: Snapshot,
}

impl Watch {
    /// Takes the rules that the backend leaves to us out of `policy`, which then says what the box can really write.
    pub fn begin(policy: &mut Policy, outline: &Outline, watcher: Arc<Watcher>) -> Result<Self, guard::Error> {
        let snapshot = Snapshot::take(&outline.undone, &policy.guards.existing_hooks)?;
        for path in &outline.undone {
            policy.files.remove(path);
            policy.guards.existing.remove(path);
        }
        policy.guards.existing.extend(snapshot.paths().cloned());
        let watch = Self { watcher, covered: outline.covered.clone(), snapshot };
        watch.renew();
        Ok(watch)
    }

    pub fn baseline(&self, policy: &Policy) -> Baseline {
        let writable = policy.files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite);
        let writable: BTreeSet<PathBuf> = writable.map(|(path, _)| path.to_owned()).collect();
        Baseline {
            // A lifted guard's file was there too.
            existing: policy.guards.existing.union(&writable).cloned().collect(),
            writable,
            kept: self.snapshot.paths().cloned().collect(),
            digests: self.snapshot.digests(),
        }
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.covered.iter().chain(self.snapshot.paths())
    }

    /// Watches the folders above each path, since they too may be replaced or may not exist yet.
    fn renew(&self) {
        for folder in self.paths().flat_map(|path| path.ancestors().skip(1).take(3)).collect::<BTreeSet<_>>() {
            let _ = self.watcher.add(folder, false);
        }
        self.snapshot.watch(&self.watcher);
    }
}

struct Shared {
    policy: Policy,
    watcher: Arc<Watcher>,
    running: Arc<Running>,
    reporter: Arc<Reporter>,
    log: Arc<Log>,
    state: State,
}

impl Shared {
    fn record(&self, action: &str, path: &Path, copy: Option<&PathBuf>) {
        let copy = copy.map(|copy| copy.to_string_lossy());
        self.log.record("guard", json!({"action": action, "path": path.to_string_lossy(), "copy": copy}));
    }

    /// Whether `path` is a project's file with the very content that the user has trusted, as after `allow --save`.
    fn is_trusted(&self, path: &Path) -> bool {
        let is_plain = |stat: rustix::fs::Stat| disk::type_of(&stat) == FileType::RegularFile && stat.st_nlink == 1;
        let trusts = |document: Document| self.state.trusts(path, &document.digest()).unwrap_or(false);
        path.ends_with(PROJECT_FILE) && disk::stat(path).is_ok_and(is_plain) && Document::read(path).is_ok_and(trusts)
    }
}

pub struct Sentry {
    shared: Arc<Shared>,
    covered_names: HashSet<OsString>,
    telling_names: HashSet<OsString>,
    login_names: HashSet<OsString>,
    sweeper: Worker<Sweeper>,
    logins: Worker<Logins>,
    saw_change: bool,
    explained: HashSet<PathBuf>,
}

impl Sentry {
    pub fn new(
        policy: Policy,
        watch: Watch,
        logins: Logins,
        running: Arc<Running>,
        reporter: Arc<Reporter>,
        log: Arc<Log>,
        state: State,
    ) -> Self {
        let login_files = policy.logins.iter().flat_map(|login| [&login.host, &login.copy]);

        let login_names = login_files.filter_map(|path| path.file_name()).map(OsStr::to_owned).collect();
        let telling_names = &Scan::telling_names(&policy.guards) | &names_in(watch.snapshot.paths());
        let existing = policy.guards.existing.clone();
        let shared = Arc::new(Shared { policy, watcher: watch.watcher.clone(), running, reporter, log, state });
        Self {
            covered_names: names_in(watch.covered.iter()),
            telling_names,
            login_names,
            // A change through a mapping makes no event.
            saw_change: watch.snapshot.paths().count() > 0,
            sweeper: Worker::new(Sweeper {
                shared: shared.clone(),
                watch,
                existing,
                missing: BTreeMap::new(),
                failed: false,
            }),
            logins: Worker::new(logins),
            shared,
            explained: HashSet::new(),
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.watcher.fd()
    }

    /// How soon [`Self::look`] is due even if the descriptor stays quiet.
    pub fn interval(&self) -> Option<Duration> {
        self.shared.watcher.is_incomplete().then_some(INTERVAL)
    }

    pub fn look(&mut self) -> io::Result<()> {
        let (cover, sweep, sync) = self.read_changes();
        if cover {
            self.shared.running.request(Request::Protect);
        }
        if sweep {
            self.sweeper.wake()?;
        }
        if sync { self.logins.wake() } else { Ok(()) }
    }

    /// Call it once the box is gone. Returns whether every new guarded file has been dealt with.
    pub fn finish(mut self, tenancy: &Tenancy) -> bool {
        self.read_changes();
        let swept = self.sweeper.stop().is_some_and(|mut sweeper| {
            if self.saw_change {
                sweeper.sweep(true);
            }
            !sweeper.failed
        });
        self.logins.stop().into_iter().for_each(|logins| logins.end(tenancy));
        swept
    }

    /// Returns whether to cover, to sweep and to sync.
    fn read_changes(&mut self) -> (bool, bool, bool) {
        let mut anything = self.shared.watcher.is_incomplete();
        let (mut cover, mut sweep, mut sync) = (false, false, false);
        let mut abandoned = Vec::new();
        self.saw_change |= anything;
        self.shared.watcher.read(|change| {
            self.saw_change = true;
            let Change::Entry { folder, name, is_folder, deleted } = change else { return anything = true };
            cover |= self.covered_names.contains(name);
            sweep |= is_folder || self.telling_names.contains(name);
            sync |= self.login_names.contains(name);
            if deleted && name == "config.lock" {
                abandoned.push(folder.join("config"));
            }
        });
        abandoned.into_iter().for_each(|config| self.explain_config(config));
        (cover || anything, sweep || anything, sync || anything)
    }

    /// Git removes its lock file, rather than renaming it, when the write has failed.
    fn explain_config(&mut self, config: PathBuf) {
        let policy = &self.shared.policy;
        if policy.files.rule_on(&config).is_some_and(|rule| rule.origin == Origin::Guard)
            && self.explained.insert(config.clone())
        {
            self.shared.record("refused", &config, None);
            let path = report::typed(&config, &policy.folder);
            self.shared.reporter.say(
                Level::Notice,
                format_args!("refused git a change to {path}, which is guarded; to allow it: --rw {path}"),
            );
        }
    }
}

fn names_in<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> HashSet<OsString> {
    paths.flatten().map(OsStr::to_owned).collect()
}

struct Sweeper {
    shared: Arc<Shared>,
    watch: Watch,
    existing: BTreeSet<PathBuf>,
    /// Since when each of `existing` has been gone.
    missing: BTreeMap<PathBuf, Instant>,
    failed: bool,
}

impl Sweeper {
    fn sweep(&mut self, is_last: bool) {
        let Shared { policy, watcher, reporter, .. } = &*self.shared;
        let mut scan = Scan::run(&policy.files, &policy.guards, watcher, &[]);
        if is_last {
            scan.look_into_all_submodules();
        }
        let trusted: Vec<PathBuf> = scan.found.keys().filter(|path| self.shared.is_trusted(path)).cloned().collect();
        for path in trusted {
            scan.found.remove(&path);
            self.watch.snapshot.accept(&path, || self.shared.is_trusted(&path));
        }
        let mut sweep = guard::sweep(&mut scan, &self.existing);
        // Git and editors remove a file just before they write it anew.
        self.watch.snapshot.put_back(&mut scan, &mut sweep, |path| !is_last && self.missing.contains_key(path));
        for (path, changed) in &sweep.put_back {
            self.shared.record("put_back", path, changed.as_ref());
            let path = report::typed(path, &policy.folder);
            let copy =
                changed.as_ref().map(|copy| format!("; the changed copy is {}", report::typed(copy, &policy.folder)));
            reporter.say(
                Level::Warning,
                format_args!(
                    "put back {path}, which is guarded{}; to change it, inside or outside, during a run: --rw {path}",
                    copy.unwrap_or_default()
                ),
            );
        }
        for (old, new) in &sweep.moved {
            self.shared.record("quarantined", old, Some(new));
            let [old, new] = [old, new].map(|path| report::typed(path, &policy.folder));
            reporter.say(
                Level::Warning,
                format_args!("quarantined {old}, which the host would run (if tracked, git now sees it as deleted); to keep it, after the run: mv {new} {old}"),
            );
        }
        self.failed = !sweep.failures.is_empty();
        sweep.failures.iter().for_each(|failure| reporter.say(Level::Warning, failure));
    }

    /// A guarded file that the host has deleted is like one that never was: the box may not bring it back. One that
    /// we are to put back stays on the list.
    fn forget_deleted(&mut self) {
        let is_gone = |path: &Path| disk::stat(path).is_err_and(|cause| cause != rustix::io::Errno::ACCESS);
        let before = std::mem::take(&mut self.missing);
        self.existing.retain(|path| {
            let since = before.get(path).copied().unwrap_or_else(Instant::now);
            match (is_gone(path), since.elapsed() < SAVE_TIME) {
                (true, true) => self.missing.insert(path.clone(), since).is_none(),
                (true, false) => self.watch.snapshot.paths().any(|kept| kept == path),
                (false, _) => true,
            }
        });
    }
}

impl Job for Sweeper {
    fn run(&mut self) -> Option<Duration> {
        let shared = self.shared.clone();
        self.watch.renew();
        shared.running.request(Request::Protect);
        self.forget_deleted();
        self.sweep(false);
        if self.failed {
            shared.running.request(Request::End);
        }
        (!self.missing.is_empty()).then_some(SAVE_TIME)
    }
}
