//! A box with a launcher of its own, for a caller that goes on afterwards.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::{Pid, Signal, WaitOptions};

use super::{Error, Job};
use crate::launch::Summary;

/// The most that [`output`] keeps.
const MOST_OUTPUT: u64 = 1 << 20;

/// `None` is the caller's own.
#[derive(Default)]
pub struct Streams {
    pub input: Option<OwnedFd>,
    pub output: Option<OwnedFd>,
    pub error: Option<OwnedFd>,
}

/// It ends with the process that started it.
pub struct Child {
    pid: Pid,
    report: PipeReader,
}

/// The caller must have started no thread.
pub fn spawn(job: &Job<'_>, streams: Streams) -> Result<Child, Error> {
    let (report, mut writer) = io::pipe().map_err(Error::Spawn)?;
    let be_launcher = || {
        let prepare = || -> io::Result<()> {
            streams.input.as_ref().map(rustix::stdio::dup2_stdin).transpose()?;
            streams.output.as_ref().map(rustix::stdio::dup2_stdout).transpose()?;
            streams.error.as_ref().map(rustix::stdio::dup2_stderr).transpose()?;
            sys::close_all_but(&Vec::from_iter(job.usage.map(AsFd::as_fd).into_iter().chain([writer.as_fd()])))
        };
        let outcome = prepare().map_err(Error::Spawn).and_then(|()| super::run(job));
        let outcome = outcome.map_err(|error| (error.status(), error.to_string()));
        i32::from(
            serde_json::to_vec(&outcome).map_err(io::Error::from).and_then(|bytes| writer.write_all(&bytes)).is_err(),
        )
    };
    Ok(Child { pid: sys::fork(be_launcher).map_err(Error::Spawn)?, report })
}

/// Runs a box with no input, and returns the start of its standard output. Its standard error is dropped.
pub fn output(job: &Job<'_>) -> Result<(Summary, Vec<u8>), Error> {
    let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from).map_err(Error::Spawn);
    let (reader, writer) = io::pipe().map_err(Error::Spawn)?;
    let child = spawn(job, Streams { input: Some(null()?), output: Some(writer.into()), error: Some(null()?) })?;
    let mut bytes = Vec::new();
    let _ = reader.take(MOST_OUTPUT).read_to_end(&mut bytes);
    Ok((child.wait()?, bytes))
}

impl Child {
    /// The launcher passes it on to the command.
    pub fn signal(&self, signal: Signal) {
        let _ = rustix::process::kill_process(self.pid, signal);
    }

    pub fn wait(mut self) -> Result<Summary, Error> {
        let mut bytes = Vec::new();
        let _ = self.report.read_to_end(&mut bytes);
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.pid), WaitOptions::empty()));
        let outcome: Result<Summary, (u8, String)> = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| Err((125, "a box's launcher ended unexpectedly; run the command again".into())));
        outcome.map_err(|(status, message)| Error::Reported { status, message })
    }
}

impl AsFd for Child {
    /// Readable once the box has ended.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.report.as_fd()
    }
}
