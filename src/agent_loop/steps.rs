//! Runs a loop's boxes one at a time, and meanwhile answers signals, `ps`, `allow` and `stop`.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use policy::{HostPattern, Network, Origin};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use serde_json::json;
use sys::Signals;

use super::Error;
use super::lines::{Lines, Tail, plain};
use super::output::Turn;
use crate::config::agent::Output;
use crate::config::{Config, Layer};
use crate::launch::{self, Job, Streams, Summary};
use crate::report::Level;
use crate::resolve::{HostEnv, RunRequest};
use crate::state::live::{Ask, Reply};
use crate::supervisor::{Parent, Role, RunLog, Traffic};

/// How long an agent may stay after its turn is over, and a box after it was asked to end.
const GRACE: Duration = Duration::from_secs(5);
/// Of one box's output, in bytes.
const MOST_LOGGED: usize = 1 << 20;

pub struct Steps<'a> {
    host_env: &'a HostEnv,
    pub record: RunLog,
    /// What `allow` is judged against.
    network: Network,
    allowed: Vec<HostPattern>,
    signals: Signals,
    parent: Option<Parent>,
    level: Level,
    has_run: bool,
    /// The refusals of all the boxes.
    pub traffic: Traffic,
    /// Why the loop is to end now.
    pub interruption: Option<&'static str>,
}

pub struct Step {
    pub request: RunRequest,
    /// What holds for this box alone.
    pub layer: Layer,
    pub input: Vec<u8>,
    pub format: Output,
}

pub struct Finished {
    pub summary: Summary,
    pub turn: Turn,
    /// The end of both streams.
    pub output: Tail,
    /// It was ended for staying after its turn.
    pub lingered: bool,
}

impl<'a> Steps<'a> {
    pub fn new(host_env: &'a HostEnv, record: RunLog, network: Network, level: Level, stays: bool) -> io::Result<Self> {
        let parent = if stays || sys::is_ignored(SIGHUP) { None } else { Parent::watch()? };
        // A step's launcher must catch SIGTERM, which it would not if we left it ignored.
        let wanted = [SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|&signal| !sys::is_ignored(signal));
        let signals = Signals::catch(wanted.chain([SIGTERM]))?;
        let allowed = Vec::new();
        Ok(Self {
            host_env,
            record,
            network,
            allowed,
            signals,
            parent,
            level,
            has_run: false,
            traffic: Traffic::default(),
            interruption: None,
        })
    }

    pub fn run(&mut self, config: &mut Config, step: Step) -> Result<Finished, Error> {
        let Step { request, mut layer, input, format } = step;
        let ((stdin, feed), (stdout, output), (stderr, error)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&feed, true).map_err(io::Error::from)?;
        layer.network.allow.extend(self.allowed.iter().cloned());
        config.layers.push((Origin::BuiltIn("loop"), layer));
        let role = Role::Step { log: &self.record.log.place, is_first: !self.has_run };
        let job = Job { level: self.level, role, ..Job::new(config, self.host_env, request) };
        let streams = Streams { input: Some(stdin.into()), output: Some(output.into()), error: Some(error.into()) };
        let child = launch::spawn(&job, streams);
        config.layers.pop();
        self.has_run = true;
        let (mut child, mut ended) = (Some(child?), None);

        let mut feed = Feed { pipe: Some(feed), rest: &input };
        let mut sources = [stdout, stderr].map(|pipe| Source { pipe: Some(pipe), lines: Lines::default() });
        let (mut turn, mut output, mut logged) = (Turn::default(), Tail::default(), 0);
        let (mut end_at, mut is_ending, mut lingered) = (None, false, false);
        let summary = loop {
            let mut watched: Vec<_> =
                sources.iter().flat_map(|source| &source.pipe).map(|pipe| (pipe.as_fd(), PollFlags::IN)).collect();
            // The launcher holds standard error until it has swept up.
            let open = watched.len();
            if let Some(summary) = ended.take_if(|_| open == 0) {
                break summary;
            }
            watched.extend(child.as_ref().map(|child| (child.as_fd(), PollFlags::IN)));
            feed.push();
            watched.extend(feed.pipe.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::OUT)));
            let ready = self.wait(&watched, end_at)?;
            // Not left until the streams end: the launcher waits while its summary is more than a pipe holds.
            if let Some(child) = child.take_if(|_| ready.get(open) == Some(&true)) {
                ended = Some(child.wait());
            }
            let mut ready = ready.into_iter();
            for (source, is_error) in sources.iter_mut().zip([false, true]).filter(|(source, _)| source.pipe.is_some())
            {
                if ready.next() != Some(true) {
                    continue;
                }
                let mut shown = String::new();
                source.read(|line, is_whole| {
                    let text = if is_error { Some(line.into()) } else { turn.read(format, line, is_whole) };
                    text.iter().flat_map(|text| text.split('\n')).for_each(|line| shown.extend([&plain(line), "\n"]));
                });
                output.push(&shown);
                self.show(&shown, is_error, &mut logged);
            }
            let now = Instant::now();
            if !is_ending {
                let lingers_until = turn.is_over.then(|| end_at.unwrap_or(now + GRACE));
                end_at = self.interruption.map(|_| now).or(lingers_until);
            }
            if end_at.is_some_and(|time| time <= now) {
                lingered |= !is_ending && self.interruption.is_none();
                // Again later, since a launcher that has only just started does not hear it.
                child.iter().for_each(|child| child.signal(Signal::TERM));
                (end_at, is_ending) = (Some(now + GRACE), true);
            }
        }?;
        turn.end(format, summary.ending);
        self.traffic.add_refusals(summary.traffic.refusals, &summary.traffic.refused);
        Ok(Finished { summary, turn, output, lingered })
    }

    /// Returns early if the loop is interrupted.
    pub fn pause(&mut self, time: Duration) -> io::Result<()> {
        let end = Instant::now() + time;
        loop {
            self.wait(&[], Some(end))?;
            if self.interruption.is_some() || Instant::now() >= end {
                return Ok(());
            }
        }
    }

    /// Says which of `watched` are ready.
    fn wait(&mut self, watched: &[(BorrowedFd<'_>, PollFlags)], until: Option<Instant>) -> io::Result<Vec<bool>> {
        let own = [self.signals.as_fd(), self.record.control_socket.as_fd()]
            .into_iter()
            .chain(self.parent.iter().map(Parent::as_fd));
        let all = watched.iter().copied().chain(own.map(|fd| (fd, PollFlags::IN)));
        let mut fds: Vec<_> = all.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        let left = until.and_then(|time| Timespec::try_from(time.saturating_duration_since(Instant::now())).ok());
        match poll(&mut fds, left.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        let mut ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let own = ready.split_off(watched.len());
        if own.get(2) == Some(&true) {
            self.parent = None;
            self.interruption = Some("the parent process ended; to outlive it: --keep-running");
        }
        while self.signals.next().is_some() {
            self.interruption = Some("it was interrupted");
        }
        if own.get(1) == Some(&true) {
            self.record.control_socket.serve(|ask| match ask {
                Ask::Status => self.record.status(self.traffic.refusals),
                Ask::Allow(text) => self.record.allow(&text, &self.network, |rule| self.allowed.push(rule)),
                Ask::Stop => {
                    self.interruption = Some("`ralph-box stop` asked for it");
                    Reply::Done
                }
            });
        }
        Ok(ready)
    }

    /// A reader that has gone does not stop the loop.
    fn show(&self, text: &str, is_error: bool, logged: &mut usize) {
        if is_error {
            let _ = io::stderr().write_all(text.as_bytes());
        } else if self.level > Level::Warning {
            let _ = io::stdout().write_all(text.as_bytes());
        }
        for line in text.lines().filter(|line| !line.is_empty()) {
            if *logged > MOST_LOGGED {
                return;
            }
            // Each record has its own cost, however short its text.
            *logged += line.len().clamp(100, 4096);
            let text = if *logged > MOST_LOGGED { "(the rest of this box's output is left out)" } else { line };
            self.record.log.record("output", json!({"text": text}));
        }
    }
}

/// A box's standard input.
struct Feed<'a> {
    pipe: Option<PipeWriter>,
    rest: &'a [u8],
}

impl Feed<'_> {
    /// Writes as much as fits, and closes the pipe at the end.
    fn push(&mut self) {
        match self.pipe.as_mut().map(|pipe| pipe.write(self.rest)) {
            Some(Ok(written)) if written < self.rest.len() => self.rest = &self.rest[written..],
            Some(Err(cause)) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            _ => self.pipe = None,
        }
    }
}

/// One of a box's two streams of output.
struct Source {
    pipe: Option<PipeReader>,
    lines: Lines,
}

impl Source {
    fn read(&mut self, take: impl FnMut(&str, bool)) {
        let mut bytes = [0; 1 << 16];
        let length = self.pipe.as_mut().and_then(|pipe| pipe.read(&mut bytes).ok()).unwrap_or(0);
        self.pipe.take_if(|_| length == 0);
        self.lines.feed(&bytes[..length], take);
    }
}
