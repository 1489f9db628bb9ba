//! Watches the host's files during a run. When they change, it has init renew the mounts over protected files, has the
//! sweeper check the guarded files, and syncs the logins.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use policy::{FileCall, Files, Policy};
use project::guard::{Changes, Event, Output, Setup, Sweeper, WatchedNames, Watcher};
use project::records::Run;
use sandbox::{InitRequest, Running};

use super::Error;
use super::logins::Logins;
use super::worker::{BackgroundJob, Worker};
use crate::report::{Level, Reporter};
use crate::state::log::Log;
use crate::state::{ProjectLock, State};

const OUT_OF_WATCHES: &str = "out of inotify watches, so guarded files are checked only at intervals; \
    raise fs.inotify.max_user_instances and max_user_watches";
/// How often to poll when inotify is unavailable or out of watches.
const INTERVAL: Duration = Duration::from_millis(100);
/// How many batches of events are read at the end of a run. If there are more, the last sweep checks everything
/// instead.
const LAST_BATCHES: usize = 64;

/// The hidden and read-only files of the host's that have mounts over them. A mount is lost when the host replaces the
/// file or a folder above it, so all of those are watched.
pub struct Covered {
    /// Every component of the files' paths.
    names: HashSet<OsString>,
    /// The folders above the files. Some may not exist yet.
    folders: BTreeSet<PathBuf>,
}

impl Covered {
    pub fn watch(paths: &[PathBuf], policy: &Policy, watcher: &Watcher) -> Self {
        let above = paths.iter().flat_map(|path| path.ancestors().skip(1).take_while(|it| policy.files.readable(it)));
        let names = paths.iter().flatten().map(OsStr::to_owned).collect();
        let covered = Self { names, folders: above.map(Path::to_owned).collect() };
        covered.add_watches(watcher);
        covered
    }

    /// Watches the folders. Parents come first, so that a folder which appears in the meantime causes an event.
    fn add_watches(&self, watcher: &Watcher) {
        self.folders.iter().for_each(|folder| _ = watcher.add(folder));
    }
}

/// The work that the supervisor's loop has queued for the sweeper's thread.
#[derive(Default)]
struct Inbox {
    changes: Changes,
    calls: Vec<(u64, FileCall)>,
}

/// What the supervisor's loop and the sweeper's thread both use.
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

struct SweepJob {
    shared: Arc<Shared>,
    sweeper: Sweeper,
}

impl BackgroundJob for SweepJob {
    // This job must not pause, because the box is blocked until its calls are answered. The sweeper limits its own
    // scans.
    const IS_THROTTLED: bool = false;

    fn run(&mut self) -> Option<Duration> {
        let Inbox { changes, calls } = std::mem::take(&mut *self.shared.inbox());
        self.sweeper.note(changes);
        calls.iter().for_each(|(number, call)| self.sweeper.answer(*number, call));
        let (again, has_scanned) = self.sweeper.sweep();
        if has_scanned {
            self.shared.covered.add_watches(&self.shared.watcher);
            self.shared.running.request(InitRequest::RestoreMounts);
        }
        if self.sweeper.must_end() {
            self.shared.running.request(InitRequest::End);
        }
        again
    }
}

/// The monitor while the command is running.
pub struct FileMonitor {
    shared: Arc<Shared>,
    guarded_names: WatchedNames,
    login_names: HashSet<OsString>,
    sweeping: Worker<SweepJob>,
    logins: Worker<Logins>,
    run: Run,
}

/// The monitor before the command has started. The owner must call either [`Self::start`] or [`Self::cancel`].
pub struct IdleMonitor {
    sweeper: Sweeper,
    /// The run's record. If it is never closed, later commands take the run to have crashed.
    run: Run,
    covered: Covered,
    logins: Logins,
    login_names: HashSet<OsString>,
    watcher: Arc<Watcher>,
}

impl IdleMonitor {
    /// Sets up the guards, records what a sweep after a crash would need, and copies the agent's login in.
    pub fn new(setup: Setup<'_>, covered: Covered, state: &State) -> Result<Self, Error> {
        let (policy, watcher) = (setup.policy, setup.watcher.clone());
        let sweeper = Sweeper::begin(setup)?;
        let run = match state.records().begin_run(&sweeper.baseline()) {
            Ok(run) => run,
            Err(error) => {
                sweeper.finish();
                return Err(error.into());
            }
        };
        if let Err(error) = sweeper.save_originals(&run.originals()) {
            sweeper.finish();
            run.close();
            return Err(error.into());
        }
        let login_files = policy.logins.iter().flat_map(|login| [&login.host, &login.copy]);
        let login_names = login_files.filter_map(|path| path.file_name()).map(OsStr::to_owned).collect();
        Ok(Self { sweeper, run, covered, logins: Logins::begin(policy, state, &watcher), login_names, watcher })
    }

    /// Returns the warnings from setting up the guards and the watches.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let lacks_watches = self.watcher.is_incomplete() && cfg!(target_os = "linux");
        self.sweeper.take_warnings().into_iter().chain(lacks_watches.then(|| OUT_OF_WATCHES.into())).collect()
    }

    /// Returns what the box can really read and write, which on Landlock is more than the policy grants.
    pub fn files(&self) -> &Files {
        self.sweeper.files()
    }

    /// Returns the path of the run's record.
    pub fn run_path(&self) -> &Path {
        self.run.path()
    }

    /// Cleans up after a box that has failed to start.
    pub fn cancel(self, project_lock: &ProjectLock) {
        self.sweeper.finish();
        self.run.close();
        self.logins.end(project_lock);
    }

    pub fn start(self, running: Arc<Running>, reporter: Arc<Reporter>, log: Arc<Log>) -> FileMonitor {
        let Self { mut sweeper, run, covered, logins, login_names, watcher } = self;
        sweeper.report_to(Box::new(GuardOutput { reporter, log }));
        let shared = Arc::new(Shared { inbox: Mutex::default(), covered, watcher, running });
        let (guarded_names, is_due) = (sweeper.watched_names(), sweeper.has_unwatched_folders());
        let mut sweeping = Worker::new(SweepJob { shared: shared.clone(), sweeper });
        // If its thread can't start, the next event tries again, and the last sweep needs none.
        let _ = is_due.then(|| sweeping.wake());
        FileMonitor { guarded_names, login_names, sweeping, logins: Worker::new(logins), run, shared }
    }
}

/// Sends the guards' notices to the user and to the run's log.
struct GuardOutput {
    reporter: Arc<Reporter>,
    log: Arc<Log>,
}

impl Output for GuardOutput {
    fn say(&self, level: Level, line: &str) {
        self.reporter.say(level, line);
    }

    fn log(&self, fields: serde_json::Value) {
        self.log.record("guard", fields);
    }
}

impl FileMonitor {
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.watcher.fd()
    }

    /// Returns how soon to call [`Self::read_events`] even if the descriptor is not readable.
    pub fn interval(&self) -> Option<Duration> {
        self.shared.watcher.is_incomplete().then_some(INTERVAL)
    }

    /// Reads one batch of file events, and wakes the jobs that they concern.
    pub fn read_events(&mut self) -> io::Result<()> {
        let (mut cover, mut sweep, mut sync) = (false, false, false);
        let mut note = |event: Event<'_>| {
            sweep |= self.shared.inbox().changes.note(&event, &self.guarded_names);
            match event {
                Event::InFolder { name, .. } => {
                    cover |= self.shared.covered.names.contains(name);
                    sync |= self.login_names.contains(name);
                }
                Event::Anything => (cover, sync) = (true, true),
                Event::InGuarded(_) => {}
            }
        };
        self.shared.watcher.is_incomplete().then(|| note(Event::Anything));
        self.shared.watcher.read(note);
        if cover {
            self.shared.running.request(InitRequest::RestoreMounts);
        }
        if sweep {
            self.sweeping.wake()?;
        }
        if sync { self.logins.wake() } else { Ok(()) }
    }

    /// Queues one of the box's system calls for the sweeper to answer.
    pub fn forward_call(&mut self, number: u64, call: FileCall) -> io::Result<()> {
        self.shared.inbox().calls.push((number, call));
        self.sweeping.wake()
    }

    /// Makes the last sweep and the last sync of the logins. Call it once the box is gone. Returns whether every guard
    /// was enforced, so that the host has no unreviewed file that it would run.
    pub fn finish(self, project_lock: &ProjectLock) -> bool {
        let swept = self.sweeping.stop().is_some_and(|SweepJob { shared, mut sweeper }| {
            let mut changes = std::mem::take(&mut shared.inbox().changes);
            let mut read = || shared.watcher.read(|event| _ = changes.note(&event, &self.guarded_names));
            if (0..LAST_BATCHES).all(|_| read()) || shared.watcher.is_incomplete() {
                changes.note(&Event::Anything, &self.guarded_names);
            }
            sweeper.note(changes);
            sweeper.finish()
        });
        if swept {
            self.run.close();
        }
        self.logins.stop().into_iter().for_each(|logins| logins.end(project_lock));
        swept
    }
}
