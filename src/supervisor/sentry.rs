//! Answers changes to the host's files during a run: it has replaced files covered again, new guarded files
//! quarantined and logins carried across.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::logins::Logins;
use super::worker::{Job, Worker};
use crate::backend::{Request, Running};
use crate::guard::{self, Change, Scan, Watcher};
use crate::policy::{Origin, Policy};
use crate::report::{self, Level, Reporter};
use crate::state::Tenancy;

/// How often to look when the kernel can't tell us.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long a guarded file may be gone and still count as being saved, not deleted.
const SAVE_TIME: Duration = Duration::from_millis(250);

/// Watches the folders above each of `covered`, since they too may be replaced or may not exist yet.
pub fn watch_covered<'a>(covered: impl Iterator<Item = &'a Path>, watcher: &Watcher) {
    let folders: BTreeSet<&Path> = covered.flat_map(|path| path.ancestors().skip(1).take(3)).collect();
    for folder in folders {
        let _ = watcher.add(folder, false);
    }
}

struct Shared {
    policy: Policy,
    covered: Vec<PathBuf>,
    watcher: Watcher,
    running: Arc<Running>,
    reporter: Arc<Reporter>,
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
    pub fn new<'a>(
        policy: Policy,
        covered: impl Iterator<Item = &'a Path>,
        watcher: Watcher,
        logins: Logins,
        running: Arc<Running>,
        reporter: Arc<Reporter>,
    ) -> Self {
        let covered: Vec<PathBuf> = covered.map(Path::to_owned).collect();
        let login_files = policy.logins.iter().flat_map(|login| [&login.host, &login.copy]);
        let login_names = login_files.filter_map(|path| path.file_name()).map(OsStr::to_owned).collect();
        let covered_names = covered.iter().flat_map(|path| path.iter()).map(OsStr::to_owned).collect();
        let telling_names = Scan::telling_names(&policy.guards);
        let existing = policy.guards.existing.clone();
        let logins = Worker::new(logins);
        let shared = Arc::new(Shared { policy, covered, watcher, running, reporter });
        let sweeper =
            Worker::new(Sweeper { shared: shared.clone(), existing, missing: BTreeMap::new(), failed: false });
        Self {
            shared,
            covered_names,
            telling_names,
            login_names,
            sweeper,
            logins,

            saw_change: false,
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
            let path = report::typed(&config, &policy.folder);
            self.shared.reporter.say(
                Level::Notice,
                format_args!("refused git a change to {path}, which is guarded; to allow it: --rw {path}"),
            );
        }
    }
}

struct Sweeper {
    shared: Arc<Shared>,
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
        let sweep = guard::sweep(&mut scan, &self.existing);
        for (old, new) in &sweep.moved {
            let [old, new] = [old, new].map(|path| report::typed(path, &policy.folder));
            reporter.say(
                Level::Warning,
                format_args!("quarantined {old}, which the host would run (if tracked, git now sees it as deleted); to keep it, after the run: mv {new} {old}"),
            );
        }
        self.failed = !sweep.failures.is_empty();
        sweep.failures.iter().for_each(|failure| reporter.say(Level::Warning, failure));
    }

    /// A guarded file that the host has deleted is like one that never was: the box may not bring it back.
    fn forget_deleted(&mut self) {
        let is_gone = |path: &Path| crate::disk::stat(path).is_err_and(|cause| cause != rustix::io::Errno::ACCESS);
        let before = std::mem::take(&mut self.missing);
        self.existing.retain(|path| {
            if !is_gone(path) {
                return true;
            }
            let since = before.get(path).copied().unwrap_or_else(Instant::now);
            since.elapsed() < SAVE_TIME && self.missing.insert(path.clone(), since).is_none()
        });
    }
}

impl Job for Sweeper {
    fn run(&mut self) -> Option<Duration> {
        let shared = self.shared.clone();
        watch_covered(shared.covered.iter().map(PathBuf::as_path), &shared.watcher);
        shared.running.request(Request::Protect);
        self.forget_deleted();
        self.sweep(false);
        if self.failed {
            shared.running.request(Request::End);
        }
        (!self.missing.is_empty()).then_some(SAVE_TIME)
    }
}
