//! One iteration: the agent's turn, the check or the merge, and the decision whether to go on.

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use policy::Span;
use serde_json::json;

use super::turn::TurnOutcome;
use super::{Worker, open_files};
use crate::agent_loop::budget::{Stop, StopReason, format_usage};
use crate::agent_loop::messages::{Activity, Report};
use crate::agent_loop::plan::Checkboxes;
use crate::agent_loop::rows::Row;
use crate::agent_loop::state::Spending;
use crate::checkpoint::{self, ChangeSummary};
use crate::copy;
use crate::report::pluralize;

/// How far past `--max-time` a checkpoint may run, so that the last iteration's work is still saved.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(120);

/// What came of the check or the merge after a turn.
#[derive(Default)]
pub struct Verdict {
    pub is_done: bool,
    /// Whether the check passed, if it ran.
    pub check: Option<bool>,
    /// The commits that a merge has added to the branch.
    pub commits: u64,
    /// Describes it for the user, if there is more to say than whether the check passed.
    pub text: Option<String>,
}

impl Worker<'_, '_> {
    pub(super) fn iterate(&mut self) -> Result<Infallible, Stop> {
        let mut delay = Duration::ZERO;
        loop {
            self.run_iteration(delay)?;
            // Back off for 1 to 64 seconds, so that a short network outage does not use up `--max-failures`.
            let failures = self.assignment.progress.failures;
            delay = failures.checked_sub(1).map_or(Duration::ZERO, |earlier| Duration::from_secs(1 << earlier.min(6)));
        }
    }

    fn run_iteration(&mut self, delay: Duration) -> Result<(), Stop> {
        let started = Instant::now() + delay;
        (self.spent, self.refusals) = (Spending::default(), 0);

        // 1. Run the agent, unless it had finished when an earlier run of the loop ended.
        let mut turn = match self.assignment.progress.merging.is_due {
            true => TurnOutcome { claims_done: true, ..TurnOutcome::default() },
            false => self.take_turn(delay)?,
        };
        let transcript = Some(self.transcript()).filter(|path| path.exists());
        self.assignment.iterations += 1;
        let overruled = turn.overruled.as_ref().map(|why| format!("\n\nThe work is not done yet: {why}\n"));
        self.assignment.progress.feedback = overruled.unwrap_or_default();

        // 2. Check or merge its work. If that is stopped, the iteration is still saved and reported.
        let (verdict, stop) = self.verify(&turn).map_or_else(|stop| (Verdict::default(), Some(stop)), |it| (it, None));
        let changes =
            if verdict.is_done && self.task().is_some() { Some((verdict.commits, false)) } else { self.measure() };
        let stop = stop.or(self.link.stop.clone());

        // 3. Count failures and stalls. A worker whose share of the money has run out has not failed.
        if changes.is_none() {
            turn.failure.get_or_insert("left a project that could not be saved".into());
        }
        let has_failed = turn.failure.is_some() && !(turn.out_of.is_some() && self.task().is_some());
        let ((commits, is_unchanged), progress) = (changes.unwrap_or_default(), &mut self.assignment.progress);
        progress.failures = if has_failed { progress.failures + 1 } else { 0 };
        // A failed iteration that changed nothing is not a stall, but it does not end a series of stalls either.
        progress.stalls = if is_unchanged { progress.stalls + u32::from(turn.failure.is_none()) } else { 0 };

        // 4. Report the iteration.
        let row = Row {
            iteration: self.assignment.iterations,
            seconds: started.elapsed().as_secs(),
            spent: self.spent,
            commits,
            check: verdict.check,
            checkpoint: self.assignment.progress.latest_checkpoint.as_ref().map(|latest| latest.id.clone()),
            outcome: self.describe(&turn, &verdict, stop.as_ref(), is_unchanged),
            transcript: transcript.map(|path| path.display().to_string()),
            ..Row::default()
        };
        if let Some(stop) = turn.unmeasured.clone().filter(|_| self.task().is_some()) {
            self.link.send(&Report::Unmeasured(stop));
        }
        self.report(row, verdict.is_done);
        match stop {
            _ if verdict.is_done => Err(StopReason::Done.because(self.why_done(&turn))),
            Some(stop) => Err(stop),
            None => self.ensure_progress(turn, verdict.text),
        }
    }

    fn verify(&mut self, turn: &TurnOutcome) -> Result<Verdict, Stop> {
        if turn.claims_done && self.task().is_some() {
            return self.merge();
        }
        let runs_check = turn.claims_done || (self.context.settings.checks_each && turn.failure.is_none());
        let check = if runs_check { self.run_check()? } else { None };
        Ok(Verdict { is_done: turn.claims_done && check != Some(false), check, ..Verdict::default() })
    }

    /// Returns the iteration's commits, and whether the agent has changed nothing. Returns `None` if that is unknown.
    pub(super) fn measure(&mut self) -> Option<(u64, bool)> {
        // A worker that has to stop still saves its work.
        let _ = self.link.ask(Activity::Saving);
        let Some(copy) = self.host_env.copy.as_ref().filter(|_| self.task().is_some()) else {
            let changes = self.take_checkpoint()?;
            // The loop's own output, or a server's log, may go to a file in the project.
            let is_unchanged = !changes.has_own_git_work
                && changes.deleted.is_empty()
                && open_files::are_all_being_written(&self.host_env, &changes.changed);
            return Some((changes.commits, is_unchanged));
        };
        let changes = copy::changes(&self.context.shell_config, &self.host_env, copy, None, |changes, _| changes);
        let changes = changes.inspect_err(|error| self.announce("warning", error.to_string(), json!({}))).ok()?;
        // An agent that is stuck writes down why, again and again. That brings its task no closer to the branch.
        let plan = self.context.plan_in_project();
        let is_note =
            |file: &String| Some(Path::new(file)) == plan.as_deref() || Path::new(file).ends_with("progress.txt");
        let has_only_notes = !changes.recent.is_empty() && changes.recent.iter().all(is_note);
        Some((0, self.digest.replace(changes.digest.clone()) == Some(changes.digest) || has_only_notes))
    }

    /// Takes a checkpoint, and returns the changes since the previous one. A failure gives a warning and `None`. It
    /// does not stop the loop, because `undo` can still go back to the first checkpoint.
    pub(super) fn take_checkpoint(&mut self) -> Option<ChangeSummary> {
        let (place, latest) =
            ((self.log.place.run.as_str(), self.assignment.iterations), &self.assignment.progress.latest_checkpoint);
        let timeout = Some(Span(self.link.permit.time_left + CHECKPOINT_GRACE));
        let taken = checkpoint::take_after(&self.context.shell_config, &self.host_env, place, latest.as_ref(), timeout);
        let (taken, changes) =
            taken.inspect_err(|error| self.announce("warning", error.to_string(), json!({}))).ok()?;
        (self.assignment.progress.latest_checkpoint, self.is_saved) = (Some(taken), true);
        changes
    }

    fn describe(&self, turn: &TurnOutcome, verdict: &Verdict, stop: Option<&Stop>, is_unchanged: bool) -> String {
        let check_failure = self.assignment.progress.check_failure.as_ref().filter(|_| verdict.check == Some(false));
        let outcome = match (&verdict.text, stop.map(|stop| stop.reason), turn.out_of, &turn.failure, check_failure) {
            (Some(text), ..) => text.clone(),
            _ if verdict.is_done => "done".into(),
            (_, Some(StopReason::MaxTime), ..) => "out of time".into(),
            (_, Some(StopReason::Interrupted), ..) => "interrupted".into(),
            (_, Some(_), ..) => "stopped".into(),
            (_, _, Some(unit), ..) => format!("out of {unit}"),
            (.., Some(failure), _) => format!("the agent {failure}"),
            (.., Some(failure)) => format!("the check failed: {failure}"),
            _ if turn.has_marker => "the agent says that it is done, but the plan does not".into(),
            _ if is_unchanged => "nothing changed".into(),
            _ => "not done yet".into(),
        };
        outcome + &turn.checkboxes.map(|checkboxes| format!(" ({checkboxes})")).unwrap_or_default()
    }

    fn report(&self, row: Row, is_done: bool) {
        let Row { iteration, seconds, spent, commits, checkpoint, outcome, .. } = &row;
        let usage = format_usage(*seconds, *spent, *commits, self.refusals);
        let fields = json!({
            "number": iteration, "seconds": seconds, "tokens": spent.tokens, "cost": spent.cost, "commits": commits,
            "refusals": self.refusals, "checkpoint": checkpoint,
        });
        let (text, is_merged) =
            (format!("iteration {iteration}: {usage}: {outcome}"), is_done && self.task().is_some());
        self.link.send(&Report::Iteration { row, progress: self.assignment.progress.clone(), is_merged });
        self.announce("iteration", text, fields);
    }

    /// Says why the work counts as done, and warns if the plan has lost some of its checkboxes.
    fn why_done(&self, turn: &TurnOutcome) -> String {
        let claim = if turn.has_marker { "the agent says so" } else { "every checkbox in the plan is ticked" };
        let check = if self.context.settings.check.is_some() { ", and the check passes" } else { "" };
        let initial = self.context.initial_checkboxes;
        let warning = turn
            .checkboxes
            .filter(|now| now.total < initial)
            .map(|now| format!("; but the plan had {}, and now has {}", Checkboxes::format_count(initial), now.total));
        format!("{claim}{check}{}", warning.unwrap_or_default())
    }

    /// After an iteration that did not finish the work, stops the worker if it keeps failing, has stalled, or has a
    /// budget that can't be measured.
    fn ensure_progress(&self, turn: TurnOutcome, rejection: Option<String>) -> Result<(), Stop> {
        let (budget, progress) = (&self.context.settings.budget, &self.assignment.progress);
        let [failures, stalls] = [progress.failures, progress.stalls].map(|count| pluralize(count, "iteration"));
        match turn.failure {
            Some(failure) if progress.failures >= budget.failures => {
                Err(StopReason::Failing
                    .because(format!("{failures} in a row failed; in the last, the agent {failure}")))
            }
            Some(_) => Ok(()),
            None if progress.merging.rejections >= budget.failures => {
                let times = pluralize(progress.merging.rejections, "time");
                let last = rejection.map(|text| format!(" ({text})")).unwrap_or_default();
                Err(StopReason::Failing.because(format!("its work was sent back {times}{last}")))
            }
            None if progress.stalls >= budget.stalls => {
                let met = (self.refusals > 0)
                    .then(|| format!(", and the last met {}", pluralize(self.refusals, "network refusal")));
                Err(StopReason::Stalled
                    .because(format!("{stalls} in a row changed nothing{}", met.unwrap_or_default())))
            }
            None => turn.unmeasured.map_or(Ok(()), Err),
        }
    }
}
