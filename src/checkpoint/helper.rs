//! Runs the checkpoint helper, which is this binary in a box of its own. The helper does one task, and prints the
//! result as a line of JSON. For a diff, the patch follows that line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use policy::{Span, Tier};
use project::checkpoint::copy::loop_branch::BranchAction;
use project::checkpoint::{FLAG, Progress, Task};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use sandbox::{ExitStatus, LimitExceeded};
use serde::de::DeserializeOwned;
use sys::{Signals, disk};

use super::progress::ProgressBar;
use super::{Error, Store};
use crate::config::Config;
use crate::launch::{self, Job, Streams};
use crate::report;
use crate::resolve::{HelperJob, HostEnv, ProjectAccess, RunRequest};
use crate::supervisor::Role;

/// How often to read the helper's standard error and check for signals while waiting.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// What a task needs besides itself.
#[derive(Clone, Copy)]
pub struct Helper<'a> {
    pub config: &'a Config,
    pub host_env: &'a HostEnv,
    pub store: &'a Store,
    /// It can only shorten the time that the helper has anyway.
    pub timeout: Option<Span>,
    /// The folder of the private copy that is made or applied.
    pub copy: Option<&'a Path>,
    /// Rules that apply besides the configuration's. Their paths are relative to the project's root.
    pub rules: &'a [(PathBuf, Tier)],
}

impl<'a> Helper<'a> {
    pub fn new(config: &'a Config, host_env: &'a HostEnv, store: &'a Store) -> Self {
        Self { config, host_env, store, timeout: None, copy: None, rules: &[] }
    }

    pub fn run<T: DeserializeOwned>(self, task: &Task) -> Result<T, Error> {
        self.run_with_output(task, |result, _| result)
    }

    /// Runs a task, and calls `receive` with its result and the rest of its output.
    pub fn run_with_output<T: DeserializeOwned, R>(
        self,
        task: &Task,
        receive: impl FnOnce(T, &mut dyn BufRead) -> R,
    ) -> Result<R, Error> {
        run_box(self, self.job(task), task, receive)
    }

    fn job(self, task: &Task) -> HelperJob {
        let store = self.store;
        let is_undo = matches!(task, Task::Prepare { .. } | Task::Restore { .. });
        let access = match task {
            Task::Pack { .. } => ProjectAccess::InState(Tier::ReadWrite),
            Task::MakeCopy(_) => ProjectAccess::Copy,
            Task::Merge { .. } | Task::Apply { .. } => ProjectAccess::Apply,
            Task::Branch(_, BranchAction::Advance { .. }) => ProjectAccess::Apply,
            _ if store.project.is_copy() => {
                ProjectAccess::InState(if is_undo { Tier::ReadWrite } else { Tier::ReadOnly })
            }
            _ if is_undo => ProjectAccess::Undo,
            _ => ProjectAccess::Save,
        };
        HelperJob {
            project: store.project.clone(),
            store: store.folder.clone(),
            store_tier: if let Task::Restore { .. } | Task::Apply { .. } | Task::Branch(..) = task {
                Tier::ReadOnly
            } else {
                Tier::ReadWrite
            },
            root: store.root.clone(),
            repository: store.repository.clone(),
            access,
            copy: self.copy.map(Path::to_owned),
            rules: self
                .rules
                .iter()
                .cloned()
                .chain(store.lent.iter().map(|path| (path.clone(), Tier::Denied)))
                .collect(),
        }
    }
}

fn run_box<T: DeserializeOwned, R>(
    Helper { config, host_env, timeout, .. }: Helper<'_>,
    helper: HelperJob,
    task: &Task,
    receive: impl FnOnce(T, &mut dyn BufRead) -> R,
) -> Result<R, Error> {
    let text = serde_json::to_string(task).map_err(|cause| launch::Error::Spawn(cause.into()))?;
    let command = vec![FLAG.into(), text.into()];
    let request = RunRequest { command, helper: Some(helper), timeout, ..RunRequest::default() };
    let job = Job { role: Role::HelperJob, ..Job::new(config, host_env, request) };

    let (mut stderr, error) = StderrPipe::new().map_err(launch::Error::Spawn)?;
    let (reader, writer) = io::pipe().map_err(launch::Error::Spawn)?;
    let streams = Streams {
        input: Some(File::open("/dev/null").map_err(launch::Error::Spawn)?.into()),
        output: Some(writer.into()),
        error: Some(error.into()),
    };
    let before = Signals::interruptions();
    let is_interrupted = || Signals::interruptions() != before;
    let child = launch::spawn(&job, streams)?;
    let mut wait_for = |fd: BorrowedFd<'_>| {
        while let Ok(0) | Err(rustix::io::Errno::INTR) =
            poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&POLL_INTERVAL))
        {
            stderr.collect();
            // The signal is repeated, because a launcher that has only just started can miss it.
            if is_interrupted() {
                child.signal(Signal::TERM);
            }
        }
    };
    let (mut reader, mut line, mut bar) = (BufReader::new(reader), String::new(), ProgressBar::default());
    let result = loop {
        if reader.buffer().is_empty() {
            wait_for(reader.get_ref().as_fd());
        }
        line.clear();
        let _ = reader.read_line(&mut line);
        match serde_json::from_str::<Progress>(&line).ok().filter(|_| line.starts_with('{')) {
            Some(progress) => bar.draw(&progress),
            None => break serde_json::from_str(&line).ok(),
        }
    };
    drop(bar);
    let received = result.map(|result| receive(result, &mut reader));
    drop(reader);
    wait_for(child.as_fd());
    let summary = child.wait();

    stderr.collect();
    let messages = String::from_utf8_lossy(&stderr.messages);
    let mut lines: Vec<&str> = messages.lines().map(|line| line.trim_start_matches("ralph-box: ")).collect();
    let step = task.description();
    let outcome = match (summary.map(|it| (it.ending, it.excess)), received) {
        (Ok((ExitStatus::Exited(0), _)), Some(received)) => Ok(received),
        _ if is_interrupted() => Err(Error::Interrupted),
        // `ralph-box stop` ends the helper's box directly, so this process sees no signal.
        (Ok((ExitStatus::Signalled(signal), None)), _) if signal == Signal::TERM.as_raw() => Err(Error::Interrupted),
        (Err(error), _) => return Err(error.into()),
        (Ok((_, Some(excess))), _) => {
            // Drop the launcher's own message. It suggests a flag, such as --timeout, that may not apply to this box.
            lines.pop();
            let what = match excess {
                LimitExceeded::Memory => "memory",
                LimitExceeded::Pids => "processes",
                LimitExceeded::Timeout => "time",
            };
            Err(Error::Failed { step, cause: format!("it ran out of {what}") })
        }
        _ => Err(Error::Failed { step, cause: lines.pop().unwrap_or("its box was ended").into() }),
    };
    lines.iter().for_each(report::print);
    outcome
}

/// Collects the helper's standard error. It is a pipe and not a file, because the error may be that the disk is full.
struct StderrPipe {
    pipe: PipeReader,
    messages: Vec<u8>,
}

impl StderrPipe {
    /// Both ends are non-blocking. Nothing reads the pipe while a patch is being shown, and the helper must not hang
    /// if it fills up.
    fn new() -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        [pipe.as_fd(), writer.as_fd()].into_iter().try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
        Ok((Self { pipe, messages: Vec::new() }, writer))
    }

    fn collect(&mut self) {
        let room = disk::SMALL_FILE.saturating_sub(self.messages.len() as u64);
        let _ = (&self.pipe).take(room).read_to_end(&mut self.messages);
    }
}
