//! Answers changes to the host's files during a run: it has replaced files covered again, new guarded files
//! quarantined and logins carried across.

mod sweeper;
mod watch;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use self::sweeper::Sweeper;
pub use self::watch::Watch;
use super::logins::Logins;
use super::worker::Worker;
use crate::backend::{Request, Running};
use crate::guard::{Change, Scan, Watcher};
use crate::policy::{Origin, Policy};
use crate::report::{self, Level, Reporter};
use crate::state::log::Log;
use crate::state::{State, Tenancy};

/// How often to look when the kernel can't tell us.
const INTERVAL: Duration = Duration::from_millis(100);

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
        let shared = Arc::new(Shared { policy, watcher: watch.watcher.clone(), running, reporter, log, state });
        Self {
            covered_names: names_in(watch.covered.iter()),
            telling_names,
            login_names,
            // A change through a mapping makes no event until the file is closed.
            saw_change: watch.snapshot.paths().count() > 0,
            sweeper: Worker::new(Sweeper::new(shared.clone(), watch)),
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
