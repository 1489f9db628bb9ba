//! The file monitor. It hears of changes to the host's files during a run, and has hidden files covered again, guarded
//! files swept and logins carried across.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::logins::Logins;
use super::worker::{Job, Worker};
use crate::backend::{Request, Running};
use crate::guard::{Changes, Event, Sweeper, WatchedNames, Watcher};
use crate::policy::{FileCall, Policy};
use crate::state::Tenancy;

/// How often to look when the kernel can't tell us.
const INTERVAL: Duration = Duration::from_millis(100);
/// At the end, this many batches of changes are read. After that, everything is looked at.
const LAST_BATCHES: usize = 64;

/// The host's files that mounts lie over, and the folders above them, which too may be replaced or not exist yet.
pub struct Covered {
    names: HashSet<OsString>,
    folders: BTreeSet<PathBuf>,
}

impl Covered {
    pub fn watch(paths: &[PathBuf], policy: &Policy, watcher: &Watcher) -> Self {
        let above = paths.iter().flat_map(|path| path.ancestors().skip(1).take_while(|it| policy.files.readable(it)));
        let names = paths.iter().flatten().map(OsStr::to_owned).collect();
        let covered = Self { names, folders: above.map(Path::to_owned).collect() };
        covered.renew(watcher);
        covered
    }

    /// Each folder before those in it, so that one which appears meanwhile is reported.
    fn renew(&self, watcher: &Watcher) {
        self.folders.iter().for_each(|folder| _ = watcher.add(folder));
    }
}

/// What the supervisor's loop leaves for the sweeper's thread.
#[derive(Default)]
struct Inbox {
    changes: Changes,
    calls: Vec<(u64, FileCall)>,
}

struct Shared {
    inbox: Mutex<Inbox>,
    covered: Covered,
    watcher: Arc<Watcher>,
    running: Arc<Running>,
}

impl Shared {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Sweeping {
    shared: Arc<Shared>,
    sweeper: Sweeper,
}

impl Job for Sweeping {
    // The box waits for its calls, and the sweeper rests by itself between scans.
    const RESTS: bool = false;

    fn run(&mut self) -> Option<Duration> {
        let Inbox { changes, calls } = std::mem::take(&mut *self.shared.inbox());
        self.sweeper.note(changes);
        calls.iter().for_each(|(number, call)| self.sweeper.answer(*number, call));
        let (again, has_scanned) = self.sweeper.sweep();
        if has_scanned {
            self.shared.covered.renew(&self.shared.watcher);
            self.shared.running.request(Request::Protect);
        }
        if self.sweeper.must_end() {
            self.shared.running.request(Request::End);
        }
        again
    }
}

pub struct FileMonitor {
    shared: Arc<Shared>,
    guarded_names: WatchedNames,
    login_names: HashSet<OsString>,
    sweeping: Worker<Sweeping>,
    logins: Worker<Logins>,
}

impl FileMonitor {
    pub fn new(
        policy: &Policy,
        sweeper: Sweeper,
        covered: Covered,
        logins: Logins,
        watcher: Arc<Watcher>,
        running: Arc<Running>,
    ) -> Self {
        let login_files = policy.logins.iter().flat_map(|login| [&login.host, &login.copy]);
        let shared = Arc::new(Shared { inbox: Mutex::default(), covered, watcher, running });
        Self {
            guarded_names: sweeper.watched_names(),
            login_names: login_files.filter_map(|path| path.file_name()).map(OsStr::to_owned).collect(),
            sweeping: Worker::new(Sweeping { shared: shared.clone(), sweeper }),
            logins: Worker::new(logins),
            shared,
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
        let (mut cover, mut sweep, mut sync) = (false, false, false);
        let mut note = |event: Event<'_>| {
            sweep |= self.shared.inbox().changes.note(&event, &self.guarded_names);
            match event {
                Event::Entry { name, .. } => {
                    cover |= self.shared.covered.names.contains(name);
                    sync |= self.login_names.contains(name);
                }
                Event::Anything => (cover, sync) = (true, true),
                Event::In(_) => {}
            }
        };
        self.shared.watcher.is_incomplete().then(|| note(Event::Anything));
        self.shared.watcher.read(note);
        if cover {
            self.shared.running.request(Request::Protect);
        }
        if sweep {
            self.sweeping.wake()?;
        }
        if sync { self.logins.wake() } else { Ok(()) }
    }

    /// Has the sweeper answer a call of the box's.
    pub fn pass_on(&mut self, number: u64, call: FileCall) -> io::Result<()> {
        self.shared.inbox().calls.push((number, call));
        self.sweeping.wake()
    }

    /// Call it once the box is gone. Returns whether the host is left with nothing unknown that it would run.
    pub fn finish(self, tenancy: &Tenancy) -> bool {
        let swept = self.sweeping.stop().is_some_and(|Sweeping { shared, mut sweeper }| {
            let mut changes = std::mem::take(&mut shared.inbox().changes);
            let mut read = || shared.watcher.read(|event| _ = changes.note(&event, &self.guarded_names));
            if (0..LAST_BATCHES).all(|_| read()) || shared.watcher.is_incomplete() {
                changes.note(&Event::Anything, &self.guarded_names);
            }
            sweeper.note(changes);
            sweeper.finish()
        });
        self.logins.stop().into_iter().for_each(|logins| logins.end(tenancy));
        swept
    }
}
