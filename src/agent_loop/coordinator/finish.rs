//! Ends a loop: saves its state, prints its summary and runs `--notify`. A failure in any of these is reported, but does
//! not change the exit status.

use std::time::{Duration, Instant};

use project::checkpoint::copy::loop_branch::{BranchAction, BranchChanges};
use project::guard::review::{self, Action};
use serde_json::json;

use super::Coordinator;
use super::console::Stream;
use crate::agent_loop::budget::{Stop, StopReason};
use crate::agent_loop::rows::{self, Entry, Row};
use crate::agent_loop::summary::{LoopSummary, SetAside};
use crate::agent_loop::{Error, branch};
use crate::checkpoint::{self, Review};
use crate::report;
use crate::resolve::loop_inputs;

/// How long a stalled reader can delay `--notify`, or the exit of an interrupted loop.
const READER_TIMEOUT: Duration = Duration::from_secs(2);

impl Coordinator<'_> {
    pub(super) fn finish(mut self) -> u8 {
        let stop = match (&self.schedule, &self.state.parallel) {
            (Some(schedule), Some(parallel)) => schedule.outcome(self.stop.take(), &parallel.branch.name),
            _ => self.stop.take().unwrap_or_else(|| Stop::interrupted("it was interrupted")),
        };
        self.state.is_done = stop.reason == StopReason::Done;
        self.save();
        self.flush(Some(READER_TIMEOUT));

        let mut summary = LoopSummary::new(stop, &self.state, self.context.host_env, self.traffic.refused.clone());
        let table = rows::table(&self.finish_tasks(&mut summary), false);
        self.review(&mut summary).unwrap_or_else(|error| self.console.say(&error.to_string()));
        let lines = summary.lines();
        for line in table.iter().chain(&lines) {
            self.console.push(Stream::Output, &report::printable(line));
            self.run_log.log.record("report", json!({"text": line}));
        }
        self.add_to_report(Entry::End { lines, summary: json!(summary) });
        self.flush(Some(READER_TIMEOUT));
        self.notify(&summary);
        self.flush(None);
        summary.status
    }

    /// Returns each task's final row, and adds those that were set aside to the summary.
    fn finish_tasks(&mut self, summary: &mut LoopSummary) -> Vec<Row> {
        let Some(schedule) = self.schedule.take() else { return Vec::new() };
        for task in schedule.unstarted() {
            let ids: Vec<String> = schedule.blockers(task).map(|it| self.context.plan.tasks[it].id.clone()).collect();
            if !ids.is_empty() {
                self.set_outcome(task, format!("waits for {}", report::some_of(&ids, 3)));
            }
        }
        let mut rows = Vec::new();
        for position in &schedule.own {
            let Some(task) = self.task_state(*position).cloned() else { continue };
            let copy = self.context.host_env.project().copy(&task.copy);
            // A loop that was killed just after a merge has left that task's copy.
            if let Some(lock) = (task.is_merged && copy.exists()).then(|| copy.lock().ok().flatten()).flatten() {
                copy.remove(&lock).unwrap_or_else(|error| self.console.say(&error.to_string()));
            }
            let (id, why) = (task.row.task.clone().unwrap_or_default(), schedule.set_aside.get(position).cloned());
            summary.set_aside.extend(why.map(|why| SetAside { task: id, why, copy: task.copy }));
            rows.push(task.row);
        }
        rows
    }

    /// Adds what the loop has changed, and what waits for the user's trust.
    fn review(&self, summary: &mut LoopSummary) -> Result<(), Error> {
        let (context, host_env) = (&self.context, self.context.host_env);
        let git_dir = host_env.repository().ok().flatten().map(|repository| repository.common_dir);
        let places: Vec<_> = git_dir.into_iter().chain([host_env.project_root()]).collect();
        let private: Vec<_> = context.agent_config.list(|layer| &layer.project.private_settings).cloned().collect();
        let held = review::review(&host_env.state().records(), &private, &places, Action::List).unwrap_or_default();
        summary.held = held.iter().filter(|it| !it.is_private).map(|it| host_env.typed(&it.path)).collect();

        if let Some(parallel) = &self.state.parallel {
            let BranchChanges { changes, tokens, guarded, uncommitted } =
                branch::ask(context, &parallel.branch, BranchAction::Compare)?;
            (summary.commits, summary.uncommitted) = (changes.commits, uncommitted);
            summary.review.insert(Review::new(changes, tokens, Vec::new())).guarded = guarded;
        } else if let (Some(first), Some(latest), true) =
            (&self.state.first_checkpoint, &self.state.progress.latest_checkpoint, self.is_checkpointed)
        {
            let (changes, tokens) = checkpoint::compare(&context.shell_config, host_env, first, latest)?;
            let deleted = context.project_secrets.iter().filter(|path| !path.exists()).map(|path| host_env.typed(path));
            (summary.commits, summary.review) =
                (changes.commits, Some(Review::new(changes, tokens, deleted.collect())));
        }
        Ok(())
    }

    fn notify(&mut self, summary: &LoopSummary) {
        let Some((text, base)) = &self.context.settings.notify else { return };
        // The command was checked at the start, but a box may since have created a file that it names.
        let checked = loop_inputs::command(&self.context.agent_config, self.context.host_env, text, base.as_deref());
        match checked.map(|checked| summary.send(checked.command())) {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => self.console.say(&format!("--notify failed ({cause}); try its command by itself")),
            Err(error) => self.console.say(&error.to_string()),
        }
    }

    /// Waits until all output is written. With no `timeout`, only an interruption ends the wait early.
    fn flush(&mut self, timeout: Option<Duration>) {
        let started = Instant::now();
        let is_late = |timeout: Duration| started.elapsed() >= timeout;
        while !self.console.is_empty()
            && !timeout.or(self.is_interrupted.then_some(READER_TIMEOUT)).is_some_and(is_late)
        {
            if self.poll(Duration::from_millis(100)).is_err() {
                return;
            }
        }
    }
}
