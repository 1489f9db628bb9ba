//! The coordinator: the loop's own process, which keeps the budget and the state and starts the workers.
//!
//! It runs no box while the loop works and never blocks, so it always enforces the budget and answers `ps`, `allow` and
//! `stop`. `permits` decides what a worker may do, `reports` takes in what it has done, and `finish` ends the loop.

mod clock;
mod console;
mod finish;
mod handle;
mod permits;
mod reports;
mod schedule;
mod status;

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::SIGHUP;
use policy::{HostPattern, Network};
use sys::Signals;

use self::clock::Clock;
use self::console::{Console, Stream};
use self::handle::WorkerHandle;
pub use self::schedule::Schedule;
use super::budget::{Stop, StopReason};
use super::messages::Order;
use super::plan::Checkboxes;
use super::rows::{self, Entry};
use super::state::{LoopState, Progress, TaskState};
use super::wait::{self, readable};
use super::worker::{Assignment, TaskAssignment};
use super::{Error, LoopContext};
use crate::report::Level;
use crate::state::LoopLock;
use crate::state::live::{ControlRequest, Reply};
use crate::supervisor::{Parent, RunLog, Traffic};

/// The counters are saved at least this often, so that little is lost if the loop is killed.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// A loop that has passed its checks and is ready to start.
pub struct Prepared<'a> {
    pub context: LoopContext<'a>,
    pub state: LoopState,
    pub lock: LoopLock,
    pub run_log: RunLog,
    /// The loop's network policy, against which `ralph-box allow` requests are checked.
    pub network: Network,
    /// `None` unless the loop is parallel.
    pub schedule: Option<Schedule>,
}

struct Coordinator<'a> {
    context: LoopContext<'a>,
    state: LoopState,
    lock: LoopLock,
    run_log: RunLog,
    network: Network,
    schedule: Option<Schedule>,
    /// The hosts that `ralph-box allow` has added. Every later box gets them too.
    allowed: Vec<HostPattern>,
    signals: Signals,
    /// Watches the parent process, unless the loop is meant to outlive it.
    parent: Option<Parent>,
    console: Console,
    clock: Clock,
    workers: Vec<WorkerHandle>,
    has_started_worker: bool,
    /// The network refusals of all boxes so far.
    traffic: Traffic,
    /// How the plan stands, with the title of its first open task.
    plan: Option<(Checkboxes, Option<String>)>,
    /// Why no more turns begin. The iterations that are under way may finish, unless `is_halted` is set.
    stop: Option<Stop>,
    is_halted: bool,
    /// Whether the user has asked the loop to end at once.
    is_interrupted: bool,
    /// Whether the latest checkpoint is up to date.
    is_checkpointed: bool,
    saved_at: Instant,
}

/// Runs the loop to its end, and returns the exit status.
pub fn run(prepared: Prepared<'_>) -> Result<u8, Error> {
    let Prepared { context, state, lock, run_log, network, schedule } = prepared;
    let mut coordinator = Coordinator {
        parent: if sys::is_ignored(SIGHUP) { None } else { Parent::watch()? },
        signals: wait::catch_interruptions()?,
        clock: Clock::resume(&state),
        traffic: Traffic { refusals: state.refusals, ..Traffic::default() },
        context,
        state,
        lock,
        run_log,
        network,
        schedule,
        allowed: Vec::new(),
        console: Console::default(),
        workers: Vec::new(),
        has_started_worker: false,
        plan: None,
        stop: None,
        is_halted: false,
        is_interrupted: false,
        is_checkpointed: false,
        saved_at: Instant::now(),
    };
    if let Err(cause) = coordinator.work() {
        coordinator.halt(cause.into());
    }
    Ok(coordinator.finish())
}

impl Coordinator<'_> {
    fn work(&mut self) -> io::Result<()> {
        self.add_to_report(Entry::Begin { is_parallel: self.schedule.is_some() });
        self.schedule
            .iter()
            .flat_map(|it| it.own.clone())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|task| self.report_task(task));
        loop {
            self.clock.update();
            self.enforce_budget();
            if let Err(cause) = self.start_workers() {
                self.halt(cause.into());
            }
            if self.workers.is_empty() {
                return Ok(());
            }
            let due = self.grant_permits();
            let time_left = Some(self.clock.time_left(&self.context.settings.budget)).filter(|_| !self.is_halted);
            self.poll(due.into_iter().chain(time_left).fold(SAVE_INTERVAL, Duration::min))?;
            while let Some(index) = self.workers.iter().position(WorkerHandle::has_exited) {
                let worker = self.workers.remove(index);
                self.note_exit(worker);
            }
            if self.saved_at.elapsed() >= SAVE_INTERVAL {
                self.save();
            }
        }
    }

    fn start_workers(&mut self) -> io::Result<()> {
        if self.schedule.is_none() && !self.has_started_worker {
            return self.spawn(self.state.iterations, self.state.progress.clone(), None);
        }
        while let Some(schedule) = self.schedule.as_mut().filter(|it| self.workers.len() < it.jobs as usize)
            && let Some(position) = schedule.next().filter(|_| self.stop.is_none())
        {
            self.stop = self.context.settings.budget.check_iterations(self.state.iterations);
            if self.stop.is_some() {
                break;
            }
            schedule.note_start(position);
            let branch = self.state.parallel.as_ref().map(|parallel| parallel.branch.clone()).unwrap_or_default();
            let TaskState { copy, progress, row, .. } = self.task_state(position).cloned().unwrap_or_default();
            self.spawn(row.iteration, progress, Some(TaskAssignment { position, copy, branch }))?;
            self.set_outcome(position, "unfinished".into());
        }
        Ok(())
    }

    fn spawn(&mut self, iterations: u32, progress: Progress, task: Option<TaskAssignment>) -> io::Result<()> {
        let number = (1..).find(|number| self.workers.iter().all(|worker| worker.number != *number)).unwrap_or(1);
        let warns = !std::mem::replace(&mut self.has_started_worker, true);
        let assignment = Assignment { number, warns, iterations, progress, task };
        WorkerHandle::spawn(&mut self.context, assignment, &self.run_log.log).map(|worker| self.workers.push(worker))
    }

    /// Waits for at most `timeout`, and handles whatever has happened.
    fn poll(&mut self, timeout: Duration) -> io::Result<()> {
        let own = [
            readable(self.parent.as_ref().map(Parent::as_fd)),
            readable(self.run_log.control_socket.as_fd()),
            readable(self.signals.as_fd()),
            self.console.watched(),
        ];
        // The workers wait for a slow reader. If it has stalled or the loop is ending, their output is dropped instead,
        // since a worker that waits takes no orders.
        let is_full = self.console.is_full();
        let must_wait = is_full && !self.is_halted && !self.console.has_stalled();
        let timeout = if must_wait { timeout.min(Duration::from_secs(1)) } else { timeout };
        let of_workers = self.workers.iter().flat_map(|worker| worker.watched(!must_wait));
        let ready = wait::ready(&Vec::from_iter(own.into_iter().chain(of_workers)), Some(timeout))?;

        if self.parent.take_if(|_| ready[0]).is_some() {
            self.interrupt("the parent process ended; to outlive it: --keep-running");
        }
        while let Some(caught) = self.signals.next() {
            // The terminal has signalled the workers itself.
            self.workers.iter().filter(|_| !caught.from_terminal).for_each(WorkerHandle::interrupt);
            self.interrupt("it was interrupted");
        }
        for (index, ready) in ready[4..].chunks(3).enumerate() {
            let (worker, is_quiet) = (&mut self.workers[index], self.context.level == Level::Warning);
            let task = worker.task.and_then(|position| self.context.plan.tasks.get(position));
            let report = worker.read(ready, |stream, line| match task {
                _ if is_quiet && stream == Stream::Output => {}
                _ if is_full => self.console.leave_out(),
                Some(task) => self.console.push(stream, &labelled(line, &task.id)),
                None => self.console.push(stream, line),
            });
            report.into_iter().for_each(|report| self.take_report(index, report));
        }
        if ready[1] {
            self.answer_requests();
        }
        self.console.write_some();
        Ok(())
    }

    fn answer_requests(&mut self) {
        let (mut stops, mut allowed) = (Vec::new(), Vec::new());
        self.run_log.control_socket.serve(|ask| match ask {
            ControlRequest::Status => Reply::Status(self.status().into()),
            ControlRequest::Refuse(_) => Reply::Done,
            ControlRequest::Publish(_) | ControlRequest::HostPort(_) => {
                Reply::Refused("a loop takes ports only when it starts; stop it, and add the flag to --resume".into())
            }
            ControlRequest::Allow(text) => self.run_log.allow(&text, &self.network, |rule| allowed.push(rule)),
            stop => {
                stops.push(stop);
                Reply::Done
            }
        });
        self.allowed.extend(allowed);
        for stop in stops {
            match stop {
                ControlRequest::Stop => self.interrupt("`ralph-box stop` asked for it"),
                _ => _ = self.stop.get_or_insert(Stop::interrupted("`ralph-box stop --after-iteration` asked for it")),
            }
        }
    }

    fn interrupt(&mut self, why: &str) {
        self.is_interrupted = true;
        self.halt(Stop::interrupted(why));
    }

    /// Ends every box now.
    fn halt(&mut self, stop: Stop) {
        if !std::mem::replace(&mut self.is_halted, true) {
            self.workers.iter_mut().for_each(|worker| worker.order(&Order::Stop(stop.clone())));
            self.stop = Some(stop);
        }
    }

    /// Saves the state for `--resume`. Without that, a killed loop could repeat work or forget what it has spent.
    fn save(&mut self) {
        (self.state.seconds, self.state.seconds_waited) =
            (self.clock.elapsed().as_secs_f64(), self.clock.waited().as_secs_f64());
        (self.state.refusals, self.saved_at) = (self.traffic.refusals, Instant::now());
        let with_running_boxes = self.spent();
        let settled = std::mem::replace(&mut self.state.spent, with_running_boxes);
        let saved = self.lock.save(&self.state);
        self.state.spent = settled;
        match saved {
            Err(error) if self.is_halted || self.workers.is_empty() => self.console.say(&error.to_string()),
            Err(error) => self.halt(StopReason::Error.because(error.to_string())),
            Ok(()) => {}
        }
    }

    /// Prints `text` on standard error, and logs it as `event` together with `fields`.
    fn announce(&mut self, event: &str, text: String, mut fields: serde_json::Value) {
        self.console.say(&text);
        fields["text"] = text.into();
        self.run_log.log.record(event, fields);
    }

    fn add_to_report(&mut self, entry: Entry) {
        if let Err(cause) = rows::append(&self.run_log.log.place, entry) {
            self.console.say(&format!("cannot write the loop's report ({cause}); free some space"));
        }
    }
}

/// Says which task a line is from.
fn labelled(line: &str, id: &str) -> String {
    match line.strip_prefix("ralph-box: ") {
        Some(message) => format!("ralph-box: [{id}] {message}"),
        None => format!("[{id}] {line}"),
    }
}
