//! Takes the workers' reports into the loop's state.

use std::time::Instant;

use proxy::usage::ApiError;
use serde_json::json;

use super::Coordinator;
use super::clock::rounded_up;
use super::handle::WorkerHandle;
use crate::agent_loop::budget::StopReason;
use crate::agent_loop::messages::{Activity, Report};
use crate::agent_loop::rows::{Entry, Row};
use crate::agent_loop::state::{Progress, Spending, TaskState};

impl Coordinator<'_> {
    pub(super) fn take_report(&mut self, index: usize, report: Report) {
        let worker = &mut self.workers[index];
        let task = worker.task;
        match report {
            Report::Ask(activity, delay) => worker.asking = Some((activity, Instant::now() + delay)),
            Report::Spending(spending) => worker.spending = spending,
            Report::Ended { spent, refusals, refused } => {
                (worker.spending, worker.share, worker.activity) = (Spending::default(), 0.0, Activity::Saving);
                self.traffic.add_refusals(refusals, &refused);
                self.add_spending(task, spent);
            }
            Report::Refused(error) => {
                worker.is_in_iteration = false;
                self.wait_for_api(error);
            }
            Report::Unmeasured(stop) => self.end_turns(stop),
            Report::Progress(progress) => self.save_progress(task, progress),
            Report::Plan(checkboxes, title) => self.plan = Some((checkboxes, title)),
            Report::Iteration { row, progress, is_merged } => {
                (worker.is_in_iteration, worker.is_merging) = (false, false);
                self.state.iterations += 1;
                self.clock.note_iteration();
                match task {
                    Some(position) => self.add_to_task(position, row, is_merged),
                    None => self.add_to_report(Entry::Row(row)),
                }
                self.save_progress(task, progress);
            }
            Report::Finished { stop, is_saved } => (worker.finished, self.is_checkpointed) = (Some(stop), is_saved),
        }
    }

    pub(super) fn note_exit(&mut self, worker: WorkerHandle) {
        worker.reap();
        self.add_spending(worker.task, worker.spending);
        let stop =
            worker.finished.unwrap_or(StopReason::Error.because("a worker ended unexpectedly; to go on: --resume"));
        let is_fault = matches!(stop.reason, StopReason::Error | StopReason::Login | StopReason::Setup);
        if is_fault && self.stop.as_ref().is_some_and(|first| first.text != stop.text) {
            self.announce("warning", stop.text.clone(), json!({}));
        }
        match (worker.task, stop.reason) {
            (None, StopReason::Done) => self.stop = Some(stop),
            (Some(_), StopReason::Done) => {}
            (Some(position), StopReason::Failing | StopReason::Stalled) if !worker.is_told_to_stop => {
                let id = self.context.plan.tasks.get(position).map(|task| task.id.clone()).unwrap_or_default();
                self.announce("set-aside", format!("task {id} is set aside: {}", stop.text), json!({"task": id}));
                let last = self.task_state(position).map(|task| task.row.outcome.clone()).unwrap_or_default();
                self.set_outcome(position, format!("set aside; its last iteration: {last}"));
                self.schedule
                    .iter_mut()
                    .for_each(|schedule| _ = schedule.set_aside.insert(position, stop.text.clone()));
            }
            _ if worker.is_told_to_stop => _ = self.stop.get_or_insert(stop),
            (_, StopReason::Interrupted) => self.halt(stop),
            _ => self.end_turns(stop),
        }
    }

    fn wait_for_api(&mut self, error: ApiError) {
        match (self.clock.begin_wait(error, &self.context.settings.budget), self.clock.wait()) {
            (Err(stop), _) => self.end_turns(stop),
            (Ok(true), Some((cause, time))) if self.stop.is_none() => {
                self.announce(
                    "wait",
                    format!("{cause}: waiting {}", rounded_up(time)),
                    json!({"seconds": time.as_secs()}),
                );
            }
            _ => {}
        }
        self.save();
    }

    fn add_spending(&mut self, task: Option<usize>, spent: Spending) {
        self.state.spent = self.state.spent.plus(spent);
        if let Some(TaskState { row, .. }) = task.and_then(|position| self.task_state(position)) {
            row.spent = row.spent.plus(spent);
        }
    }

    fn save_progress(&mut self, task: Option<usize>, progress: Progress) {
        match task.and_then(|position| self.task_state(position)) {
            Some(task) => task.progress = progress,
            None => self.state.progress = progress,
        }
        self.save();
    }

    fn add_to_task(&mut self, position: usize, iteration: Row, is_merged: bool) {
        if let Some(task) = self.task_state(position) {
            let Row { iteration, seconds, commits, check, outcome, transcript, .. } = iteration;
            let (row, transcript) = (task.row.clone(), transcript.or(task.row.transcript.take()));
            task.row = Row {
                iteration,
                seconds: row.seconds + seconds,
                commits,
                check: check.or(row.check),
                outcome,
                transcript,
                ..row
            };
            task.is_merged = is_merged;
        }
        if let Some((schedule, parallel)) =
            self.schedule.as_mut().zip(self.state.parallel.as_mut()).filter(|_| is_merged)
        {
            schedule.finished.insert(position);
            parallel.branch.is_made = true;
        }
        self.report_task(position);
    }

    pub(super) fn task_state(&mut self, position: usize) -> Option<&mut TaskState> {
        self.state.parallel.as_mut()?.tasks.get_mut(&self.context.plan.tasks.get(position)?.key)
    }

    pub(super) fn set_outcome(&mut self, position: usize, outcome: String) {
        self.task_state(position).into_iter().for_each(|task| task.row.outcome.clone_from(&outcome));
        self.report_task(position);
    }

    pub(super) fn report_task(&mut self, position: usize) {
        if let Some(row) = self.task_state(position).map(|task| task.row.clone()) {
            self.add_to_report(Entry::Row(row));
        }
    }
}
