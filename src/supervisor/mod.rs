//! One run, seen from outside: it starts the box, serves it until it ends, and tidies up.

mod logins;
mod parent;
mod screen;
mod sentry;
mod terminal;
mod worker;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::signal::Signal::{
    self, SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit};

use self::logins::Logins;
use self::parent::Parent;
use self::sentry::Sentry;
use self::terminal::{Relay, Terminal};
use crate::backend::{self, Ending, Event, Launch, Plan, Request, Running, Started};
use crate::guard::Watcher;
use crate::policy::{Policy, Tier};
use crate::proxy;
use crate::report::{self, Level, Reporter};
use crate::state::{self, Baseline, Project, State};
use crate::sys::{self, Caught, Signals};

const FORWARDED: [Signal; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Backend(#[from] backend::Error),
    #[error(transparent)]
    State(#[from] state::Error),
    #[error("cannot {step}: {cause}; check the limits on processes and open files")]
    Setup { step: &'static str, cause: io::Error },
    #[error("ended the box, because a guarded file could not be set aside; review it before you use the project")]
    Unguarded,
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Setup { step, cause: cause.into() }
}

pub struct Run<'a> {
    pub policy: Policy,
    pub plan: Plan,
    /// Printed once the box is set up, so that a failed start is one line.
    pub warnings: Vec<String>,
    /// It has been watching since the policy was made.
    pub watcher: Watcher,
    pub state: &'a State,
    pub project: &'a Project,
    pub level: Level,
    pub keep_running: bool,
}

pub fn run(run: Run<'_>) -> Result<Ending, Error> {
    let Run { policy, plan, mut warnings, watcher, state, project, level, keep_running } = run;
    let parent = if keep_running || sys::is_ignored(SIGHUP) {
        None
    } else {
        Parent::watch().map_err(failed("watch the parent process"))?
    };
    let tenancy = project.enter(&policy.private, &plan.fixtures)?;
    let logins = Logins::begin(&policy, state, &watcher);
    sentry::watch_covered(plan.covered(), &watcher);
    if watcher.is_incomplete() {
        warnings.push(
            "out of inotify watches, so guarded files are checked only at intervals; \
raise fs.inotify.max_user_instances and max_user_watches"
                .into(),
        );
    }
    let terminal = Terminal::find();
    // A signal that was ignored stays so, in the command too.
    let caught = FORWARDED.into_iter().filter(|&signal| !sys::is_ignored(signal)).chain([SIGWINCH, SIGCONT]);
    let signals = Signals::catch(caught).map_err(failed("catch signals"))?;

    let record = state.begin_run(&baseline(&policy))?;
    let launch = Launch {
        pty: terminal.as_ref().map(Terminal::spec),
        signals: &signals,
        slow_to_close: watcher.fd(),
        open_files: raise_open_files(),
    };
    let Started { running, pty, sockets } = match plan.launch(&launch) {
        Ok(started) => started,
        Err(error) => {
            record.close();
            logins.end(&tenancy);
            return Err(error.into());
        }
    };
    warnings.iter().for_each(report::print);
    let running = Arc::new(running);
    let relay = terminal.zip(pty).map(|(terminal, pty)| terminal.relay(pty)).transpose();
    let busy = relay.as_ref().ok().and_then(Option::as_ref).map(Relay::screen_busy);
    let reporter = Arc::new(Reporter::new(level, busy.unwrap_or_else(|| Arc::new(|| false))));
    let network = policy.network.clone();
    let mut sentry = Sentry::new(policy, plan.covered(), watcher, logins, running.clone(), reporter.clone());

    let mut relay = relay.map_err(failed("relay the terminal"));
    let ending = match &mut relay {
        Ok(relay) => {
            proxy::start(sockets, network, reporter.clone()).map_err(failed("start the proxy")).and_then(|()| {
                release_streams();
                let relay = relay.as_ref();
                Supervisor { running: &running, signals, parent, relay, reporter: &reporter, asked_to_stop: false }
                    .serve(&mut sentry)
            })
        }
        Err(_) => Ok(None),
    };
    if !matches!(ending, Ok(Some(_))) {
        running.kill();
    }
    // Before anything that waits on the terminal: the host's files come first.
    let swept = sentry.finish(&tenancy);
    if swept {
        record.close();
    }
    let relayed = relay.map(drop);
    reporter.finish();
    relayed.and(ending).and_then(|ending| {
        if swept { Ok(ending.unwrap_or(Ending::Signalled(SIGHUP as i32))) } else { Err(Error::Unguarded) }
    })
}

struct Supervisor<'a> {
    running: &'a Running,
    signals: Signals,
    parent: Option<Parent>,
    relay: Option<&'a Relay>,
    reporter: &'a Reporter,
    asked_to_stop: bool,
}

impl Supervisor<'_> {
    /// Returns how the command ended, or `None` if the box must end because the parent has.
    fn serve(mut self, sentry: &mut Sentry) -> Result<Option<Ending>, Error> {
        loop {
            let timeout = sentry.interval().and_then(|interval| Timespec::try_from(interval).ok());
            let watched = [
                Some(self.running.as_fd()),
                Some(self.signals.as_fd()),
                self.parent.as_ref().map(Parent::as_fd),
                sentry.fd(),
            ];
            let mut fds: Vec<PollFd<'_>> =
                watched.iter().flatten().map(|&fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            match poll(&mut fds, timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => return Err(failed("wait for the box")(cause)),
            }
            let mut ready = fds.iter().map(|fd| !fd.revents().is_empty());
            let [has_event, _, orphaned, _] = watched.map(|fd| fd.is_some() && ready.next() == Some(true));

            sentry.look().map_err(failed("start the guards"))?;
            while let Some(caught) = self.signals.next() {
                self.pass_on(&caught);
            }
            if has_event {
                match self.running.next_event()? {
                    Event::Ended(ending) => return Ok(Some(ending)),
                    Event::Stopped(signal) => self.stop(signal),
                    Event::Descriptor | Event::Ready | Event::Failed { .. } => {}
                }
            } else if orphaned {
                self.reporter.say(
                    Level::Warning,
                    "ended the box, because the parent process has ended; to outlive it: --keep-running",
                );
                return Ok(None);
            }
        }
    }

    fn pass_on(&mut self, caught: &Caught) {
        match (caught.signal, self.relay) {
            (SIGWINCH, Some(relay)) => relay.resize(),
            (SIGCONT, Some(relay)) => relay.resume(),
            (signal, _) => {
                self.asked_to_stop |= signal == SIGTSTP;
                self.running.request(Request::Signal { number: signal as i32, group: caught.from_terminal });
            }
        }
    }

    /// Stops as the command did, so that the shell sees it. An unattended box can't stop its own guards this way.
    fn stop(&mut self, signal: i32) {
        if !std::mem::take(&mut self.asked_to_stop) && self.relay.is_none() {
            return;
        }
        self.running.request(Request::Pause);
        if self.relay.is_some_and(Relay::suspend) {
            // The terminal was raw, so the script or pipeline around us has not had the key's signal. Ours is dropped.
            let _ = rustix::process::kill_current_process_group(rustix::process::Signal::TSTP);
            while self.signals.next().is_some() {}
        }
        sys::take_default_action(signal);
        if let Some(relay) = self.relay {
            relay.resume();
        }
        self.running.request(Request::Resume);
    }
}

fn baseline(policy: &Policy) -> Baseline {
    let writable: std::collections::BTreeSet<_> = policy
        .files
        .rules()
        .filter(|(_, rule)| rule.tier == Tier::ReadWrite)
        .map(|(path, _)| path.to_owned())
        .collect();
    // A lifted guard's file was there too.
    Baseline { existing: policy.guards.existing.union(&writable).cloned().collect(), writable }
}

/// Each connection takes two descriptors. Returns the limit as it was.
fn raise_open_files() -> Rlimit {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
}

/// So that the other end of a pipe sees the command close it. The relay has its own copies of the terminal.
fn release_streams() {
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        let _ = rustix::stdio::dup2_stdin(&null).and(rustix::stdio::dup2_stdout(&null));
    }
}
