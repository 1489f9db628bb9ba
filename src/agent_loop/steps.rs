//! Runs a loop's steps. A step is one box: the set-up, the agent or the check.
//!
//! While a step runs, this passes on its output, handles signals, and answers `ralph-box ps`, `allow` and `stop`. It
//! does all that with `poll` and no threads, because the launcher of each step is forked from this process.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use policy::{HostPattern, Network, Origin};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use sandbox::{ExitStatus, LimitExceeded};
use serde_json::json;
use sys::Signals;

use super::Error;
use super::lines::{LineSplitter, Tail, short_error, strip_controls};
use super::output::Turn;
use crate::config::agent::Output;
use crate::config::{Config, Layer};
use crate::launch::{self, Job, Streams, Summary};
use crate::report::Level;
use crate::resolve::{HostEnv, RunRequest};
use crate::state::live::{ControlRequest, Reply};
use crate::supervisor::{Parent, Role, RunLog, Traffic};

/// How long an agent may keep running after its turn is over. It is also the interval at which SIGTERM is repeated.
const GRACE: Duration = Duration::from_secs(5);
/// How much of one step's output is written to the log.
const MAX_LOGGED_BYTES: usize = 1 << 20;

pub struct StepRunner<'a> {
    host_env: &'a HostEnv,
    pub run_log: RunLog,
    /// The loop's network policy, against which `ralph-box allow` requests are checked.
    network: Network,
    /// The hosts that `ralph-box allow` has added. Every later step gets them too.
    allowed: Vec<HostPattern>,
    signals: Signals,
    /// Watches the parent process, unless the loop is meant to outlive it.
    parent: Option<Parent>,
    level: Level,
    has_run: bool,
    /// The network refusals of all steps so far.
    pub traffic: Traffic,
    /// Why the loop has to end, once a signal, `ralph-box stop` or the parent's exit has interrupted it.
    pub interruption: Option<&'static str>,
}

pub struct Step {
    pub request: RunRequest,
    /// Extra configuration for this box only, such as its hosts and its budget of tokens.
    pub layer: Layer,
    pub input: Vec<u8>,
    pub format: Output,
}

pub struct StepResult {
    pub summary: Summary,
    pub turn: Turn,
    /// The last part of standard output and standard error, interleaved.
    pub output: Tail,
    /// Whether we ended the agent because it kept running after its turn. That is not a failure.
    pub lingered: bool,
}

impl StepResult {
    /// Describes how the step failed, in words that follow its name, as in "the agent timed out". Returns `None` if it
    /// succeeded, which includes an agent that timed out only after it had finished its turn.
    pub fn failure(&self) -> Option<String> {
        Some(match (self.summary.excess, &self.turn.error, self.summary.ending) {
            (Some(LimitExceeded::Memory), ..) => "ran out of memory".into(),
            (Some(LimitExceeded::Pids), ..) => "had too many processes".into(),
            (Some(LimitExceeded::Timeout), ..) if !self.turn.is_over => "timed out".into(),
            (_, Some(error), _) => format!("failed ({})", short_error(error)),
            (Some(LimitExceeded::Timeout), ..) | (.., ExitStatus::Exited(0)) => return None,
            _ if self.lingered => return None,
            (.., ExitStatus::Exited(status)) => format!("exited with {status}"),
            (.., ExitStatus::Signalled(signal)) => format!("was ended by signal {signal}"),
        })
    }
}

impl<'a> StepRunner<'a> {
    pub fn new(
        host_env: &'a HostEnv,
        run_log: RunLog,
        network: Network,
        level: Level,
        keep_running: bool,
    ) -> io::Result<Self> {
        let parent = if keep_running || sys::is_ignored(SIGHUP) { None } else { Parent::watch()? };
        // Signals that are ignored, as under `nohup`, stay ignored. SIGTERM is the exception: we end a step with it,
        // and the step's launcher would not catch a signal that it inherited as ignored.
        let wanted = [SIGHUP, SIGINT, SIGQUIT].into_iter().filter(|&signal| !sys::is_ignored(signal));
        let signals = Signals::catch(wanted.chain([SIGTERM]))?;
        let allowed = Vec::new();
        Ok(Self {
            host_env,
            run_log,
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

    /// Runs one step to its end. `config` is changed only while the step's launcher is being forked.
    pub fn run(&mut self, config: &mut Config, step: Step) -> Result<StepResult, Error> {
        let Step { request, mut layer, input, format } = step;
        let ((stdin, stdin_writer), (stdout, output), (stderr, error)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&stdin_writer, true).map_err(io::Error::from)?;
        layer.network.allow.extend(self.allowed.iter().cloned());
        config.layers.push((Origin::BuiltIn("loop"), layer));
        let role = Role::Step { log: &self.run_log.log.place, is_first: !self.has_run };
        let job = Job { level: self.level, role, ..Job::new(config, self.host_env, request) };
        let streams = Streams { input: Some(stdin.into()), output: Some(output.into()), error: Some(error.into()) };
        let child = launch::spawn(&job, streams);
        config.layers.pop();
        self.has_run = true;
        let (mut child, mut exited) = (Some(child?), None);

        let mut input_pipe = InputPipe { pipe: Some(stdin_writer), rest: &input };
        let mut output_pipes =
            [stdout, stderr].map(|pipe| OutputPipe { pipe: Some(pipe), lines: LineSplitter::default() });
        let (mut turn, mut output, mut logged) = (Turn::default(), Tail::default(), 0);
        let (mut end_at, mut is_ending, mut lingered) = (None, false, false);
        let summary = loop {
            let mut watched: Vec<_> =
                output_pipes.iter().flat_map(|stream| &stream.pipe).map(|pipe| (pipe.as_fd(), PollFlags::IN)).collect();
            // The step is over only when both streams are closed. The launcher keeps standard error open until it has
            // cleaned up after the box.
            let open_streams = watched.len();
            if let Some(summary) = exited.take_if(|_| open_streams == 0) {
                break summary;
            }
            watched.extend(child.as_ref().map(|child| (child.as_fd(), PollFlags::IN)));
            input_pipe.write_some();
            watched.extend(input_pipe.pipe.as_ref().map(|pipe| (pipe.as_fd(), PollFlags::OUT)));
            let ready = self.wait(&watched, end_at)?;
            // Read the launcher's summary as soon as it comes. If it is larger than the pipe's buffer, the launcher
            // blocks on writing it, and would never close the streams.
            if let Some(child) = child.take_if(|_| ready.get(open_streams) == Some(&true)) {
                exited = Some(child.wait());
            }
            let mut ready = ready.into_iter();
            for (stream, is_stderr) in
                output_pipes.iter_mut().zip([false, true]).filter(|(stream, _)| stream.pipe.is_some())
            {
                if ready.next() != Some(true) {
                    continue;
                }
                let mut shown = String::new();
                stream.read(|line, is_whole| {
                    let text = if is_stderr { Some(line.into()) } else { turn.read(format, line, is_whole) };
                    text.iter()
                        .flat_map(|text| text.split('\n'))
                        .for_each(|line| shown.extend([&strip_controls(line), "\n"]));
                });
                output.push(&shown);
                self.show(&shown, is_stderr, &mut logged);
            }
            // End the box at once if the loop is interrupted, or after a grace period if the agent's turn is over.
            let now = Instant::now();
            if !is_ending {
                let lingers_until = turn.is_over.then(|| end_at.unwrap_or(now + GRACE));
                end_at = self.interruption.map(|_| now).or(lingers_until);
            }
            if end_at.is_some_and(|time| time <= now) {
                lingered |= !is_ending && self.interruption.is_none();
                // The signal is repeated later, because a launcher that has only just started can miss it.
                child.iter().for_each(|child| child.signal(Signal::TERM));
                (end_at, is_ending) = (Some(now + GRACE), true);
            }
        }?;
        turn.end(format, summary.ending);
        self.traffic.add_refusals(summary.traffic.refusals, &summary.traffic.refused);
        Ok(StepResult { summary, turn, output, lingered })
    }

    /// Waits for `time` while handling signals and requests. It returns early if the loop is interrupted.
    pub fn pause(&mut self, time: Duration) -> io::Result<()> {
        let end = Instant::now() + time;
        loop {
            self.wait(&[], Some(end))?;
            if self.interruption.is_some() || Instant::now() >= end {
                return Ok(());
            }
        }
    }

    /// Polls once, and returns for each of `watched` whether it is ready. It also handles the loop's own events:
    /// signals, requests on the control socket, and the parent's exit.
    fn wait(&mut self, watched: &[(BorrowedFd<'_>, PollFlags)], until: Option<Instant>) -> io::Result<Vec<bool>> {
        let own = [self.signals.as_fd(), self.run_log.control_socket.as_fd()]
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
            self.run_log.control_socket.serve(|ask| match ask {
                ControlRequest::Status => self.run_log.status(self.traffic.refusals),
                ControlRequest::Allow(text) => self.run_log.allow(&text, &self.network, |rule| self.allowed.push(rule)),
                ControlRequest::Stop => {
                    self.interruption = Some("`ralph-box stop` asked for it");
                    Reply::Done
                }
            });
        }
        Ok(ready)
    }

    /// Prints and logs a step's output. Write errors are ignored, so that a closed pipe does not stop the loop.
    fn show(&self, text: &str, is_stderr: bool, logged: &mut usize) {
        if is_stderr {
            let _ = io::stderr().write_all(text.as_bytes());
        } else if self.level > Level::Warning {
            let _ = io::stdout().write_all(text.as_bytes());
        }
        for line in text.lines().filter(|line| !line.is_empty()) {
            if *logged > MAX_LOGGED_BYTES {
                return;
            }
            // Even a short line takes about 100 bytes as a log record, and the log truncates a long one.
            *logged += line.len().clamp(100, 4096);
            let text = if *logged > MAX_LOGGED_BYTES { "(the rest of this box's output is left out)" } else { line };
            self.run_log.log.record("output", json!({"text": text}));
        }
    }
}

/// A box's standard input.
struct InputPipe<'a> {
    pipe: Option<PipeWriter>,
    rest: &'a [u8],
}

impl InputPipe<'_> {
    /// Writes as much as the pipe takes without blocking. It closes the pipe after the last byte or an error.
    fn write_some(&mut self) {
        match self.pipe.as_mut().map(|pipe| pipe.write(self.rest)) {
            Some(Ok(written)) if written < self.rest.len() => self.rest = &self.rest[written..],
            Some(Err(cause)) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            _ => self.pipe = None,
        }
    }
}

/// A box's standard output or standard error.
struct OutputPipe {
    pipe: Option<PipeReader>,
    lines: LineSplitter,
}

impl OutputPipe {
    /// Reads once, and passes each completed line to `on_line`. It closes the pipe at the end of the stream.
    fn read(&mut self, on_line: impl FnMut(&str, bool)) {
        let mut bytes = [0; 1 << 16];
        let length = self.pipe.as_mut().and_then(|pipe| pipe.read(&mut bytes).ok()).unwrap_or(0);
        self.pipe.take_if(|_| length == 0);
        self.lines.feed(&bytes[..length], on_line);
    }
}
