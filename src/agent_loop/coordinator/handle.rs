//! The coordinator's side of one worker.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::process::{Pid, Signal, WaitOptions};
use sys::Channel;

use super::console::Stream;
use crate::agent_loop::LoopContext;
use crate::agent_loop::budget::Stop;
use crate::agent_loop::lines::OutputPipe;
use crate::agent_loop::messages::{self, Activity, Order, Report};
use crate::agent_loop::state::Spending;
use crate::agent_loop::wait::{Watched, readable};
use crate::agent_loop::worker::{self, Assignment};
use crate::report;
use crate::state::log::Log;

/// How much of a worker's output is kept for `ps --watch`.
const KEPT_LINES: usize = 100;
const KEPT_LINE_CHARS: usize = 300;

pub struct WorkerHandle {
    pid: Pid,
    /// `None` once the worker has exited.
    channel: Option<Channel>,
    pipes: [(Stream, OutputPipe); 2],
    pub number: u32,
    /// The position of its task in the plan.
    pub task: Option<usize>,
    pub activity: Activity,
    /// What it has asked to do, and the time before which it may not.
    pub asking: Option<(Activity, Instant)>,
    /// Whether it has begun a turn, and not yet reported that iteration.
    pub is_in_iteration: bool,
    pub is_merging: bool,
    /// The dollars that its running turn may spend.
    pub share: f64,
    /// What its running box has spent so far.
    pub spending: Spending,
    pub is_told_to_stop: bool,
    pub finished: Option<Stop>,
    pub output: VecDeque<String>,
}

impl WorkerHandle {
    pub fn spawn(context: &mut LoopContext<'_>, assignment: Assignment, log: &Log) -> io::Result<Self> {
        let ((channel, theirs), (stdout, output), (stderr, error)) = (Channel::pair()?, io::pipe()?, io::pipe()?);
        let (number, task) = (assignment.number, assignment.task.as_ref().map(|task| task.position));
        let be_worker = || {
            // Elsewhere, the worker notices the loop's end as soon as it uses the channel.
            #[cfg(target_os = "linux")]
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from)?;
            rustix::stdio::dup2_stdout(&output).and(rustix::stdio::dup2_stderr(&error)).map_err(io::Error::from)?;
            sys::close_all_but(&[theirs.as_fd()])?;
            worker::run(context, assignment, log, theirs)
        };
        Ok(Self {
            pid: sys::fork(|| be_worker().inspect_err(|error| report::print(error)).map_or(125, |()| 0))?,
            channel: Some(channel),
            pipes: [(Stream::Output, OutputPipe::new(stdout)), (Stream::Error, OutputPipe::new(stderr))],
            number,
            task,
            activity: Activity::SetUp,
            asking: None,
            is_in_iteration: false,
            is_merging: false,
            share: 0.0,
            spending: Spending::default(),
            is_told_to_stop: false,
            finished: None,
            output: VecDeque::new(),
        })
    }

    /// Its standard output, its standard error and its channel.
    pub fn watched(&self, with_output: bool) -> [Watched<'_>; 3] {
        let [stdout, stderr] = self.pipes.each_ref().map(|(_, pipe)| readable(pipe.fd().filter(|_| with_output)));
        [stdout, stderr, readable(self.channel.as_ref().map(AsFd::as_fd))]
    }

    /// Reads those that are `ready`, and returns the worker's next report if there is one.
    pub fn read(&mut self, ready: &[bool], mut on_line: impl FnMut(Stream, &str)) -> Option<Report> {
        for ((stream, pipe), _) in self.pipes.iter_mut().zip(ready).filter(|(_, is_ready)| **is_ready) {
            pipe.read(|line, _| {
                on_line(*stream, line);
                self.output.push_back(line.chars().take(KEPT_LINE_CHARS).collect());
                self.output.drain(..self.output.len().saturating_sub(KEPT_LINES));
            });
        }
        let report = messages::receive(self.channel.as_ref().filter(|_| ready.get(2) == Some(&true))?).ok();
        self.channel.take_if(|_| report.is_none());
        report
    }

    /// A worker that can't be reached has exited, which [`Self::read`] finds out.
    pub fn order(&mut self, order: &Order) {
        if !self.is_told_to_stop {
            self.channel.iter().for_each(|channel| drop(messages::send(channel, order)));
        }
        self.is_told_to_stop |= matches!(order, Order::Stop(_));
        self.asking.take_if(|_| !matches!(order, Order::EndTurn));
    }

    /// Unlike an order, this also reaches a worker that waits for a checkpoint.
    pub fn interrupt(&self) {
        let _ = rustix::process::kill_process(self.pid, Signal::TERM);
    }

    pub fn has_exited(&self) -> bool {
        self.watched(true).iter().all(Option::is_none)
    }

    pub fn reap(&self) {
        let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(self.pid), WaitOptions::empty()));
    }
}
