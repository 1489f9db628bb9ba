//! Gives the agent one turn, and judges what came of it.

use std::time::{Duration, Instant, SystemTime};

use policy::{ApiError, Meter, tokens};
use sandbox::{ExitStatus, LimitExceeded};
use serde_json::json;

use super::budget::{Reason, Stop, counted, figures};
use super::done::{self, is_ticked};
use super::keeper::LoopRunner;
use super::steps::{Finished, Step};
use crate::report;

impl LoopRunner<'_> {
    /// A turn that met a rate limit is no iteration, and returns what is known of the reset.
    pub fn iterate(&mut self) -> Result<Option<Option<Duration>>, Stop> {
        let (started, refusals, tokens_before) = (Instant::now(), self.steps.traffic.refusals, self.used.tokens);
        let (finished, prompt) = self.take_turn()?;
        let (turn, usage, problem) = (&finished.turn, finished.summary.traffic.usage, problem(&finished));
        let tokens = if usage.tokens > 0 { usage.tokens } else { turn.tokens };
        self.used.tokens = self.used.tokens.saturating_add(tokens);
        self.used.cost = self.used.cost.into_iter().chain(turn.cost).reduce(|sum, cost| sum + cost);

        let has_marker = problem.is_none() && done::ends_in(&turn.answer, &self.settings.until, &prompt);
        let boxes = self.settings.boxes();
        let claims_done = has_marker || (problem.is_none() && is_ticked(boxes));
        // An agent with no events may well exit with 0 after a refusal.
        let is_explained = finished.summary.excess.is_some() || claims_done || (turn.has_events && problem.is_none());
        let snag = ApiError::best(turn.snag, usage.snag).filter(|_| !is_explained && self.steps.interruption.is_none());
        match snag {
            Some(ApiError::Limit { until }) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                return Ok(Some(until.map(|until| Duration::from_secs(until).saturating_sub(now))));
            }
            Some(ApiError::Login) => {
                let said = turn.error.as_deref().map_or("status 401".into(), args);
                return Err(
                    Reason::Login.because(format!("the agent's login failed ({said}); mend it, then: --resume"))
                );
            }
            None => {}
        }

        self.used.iterations += 1;
        self.used.feedback.clear();
        let objection = (claims_done && self.steps.interruption.is_none()).then(|| self.check()).transpose()?;
        let (is_done, changes) = (objection == Some(None), self.save_project());
        let has_services = self.config.value(|layer| layer.services.first_key_value()).is_some();
        let problem = match (problem, finished.summary.ending) {
            (Some(_), ExitStatus::Exited(125)) if has_services => Some("or one of the services did not start".into()),
            (None, _) if changes.is_none() => Some("left a project that could not be saved".into()),
            (problem, _) => problem,
        };
        let is_stall = changes.as_ref().is_some_and(|changes| changes.is_empty);
        self.used.failures = if problem.is_some() { self.used.failures + 1 } else { 0 };
        self.used.stalls = if is_stall { self.used.stalls + u32::from(problem.is_none()) } else { 0 };

        let outcome = match &problem {
            _ if is_done => "done".into(),
            _ if self.steps.interruption.is_some() => "interrupted".into(),
            _ if self.settings.budget.tokens.is_some_and(|most| self.used.tokens >= most) => "out of tokens".into(),
            Some(problem) => format!("the agent {problem}"),
            None if claims_done => format!("the check failed: it {}", objection.flatten().unwrap_or_default()),
            None if is_stall => "nothing changed".into(),
            None => "not done yet".into(),
        };
        let (time, refusals, tokens) =
            (started.elapsed(), self.steps.traffic.refusals - refusals, self.used.tokens - tokens_before);
        let (number, commits) = (self.used.iterations, changes.map_or(0, |changes| changes.commits));
        let plan = boxes.map(|(ticked, all)| format!(" ({ticked} of {all} ticked)")).unwrap_or_default();
        let line =
            format!("iteration {number}: {}: {outcome}{plan}", figures(time, tokens, turn.cost, commits, refusals));
        let fields = json!({
            "number": number, "seconds": time.as_secs(), "tokens": tokens, "cost": turn.cost, "commits": commits,
            "refusals": refusals, "checkpoint": self.used.latest.as_ref().map(|latest| &latest.id),
        });
        self.say("iteration", line, fields);
        if is_done {
            let claim = if has_marker { "the agent says so" } else { "every box of the plan is ticked" };
            let check = if self.settings.check.is_some() { ", and the check passes" } else { "" };
            let doubt = match boxes {
                Some((ticked, all)) if ticked < all => format!("; but only {ticked} of {all} boxes are ticked"),
                Some((_, all)) if all < self.used.boxes => {
                    format!("; but the plan had {} boxes, and now has {all}", self.used.boxes)
                }
                _ => String::new(),
            };
            return Err(Reason::Done.because(format!("{claim}{check}{doubt}")));
        }
        self.save_counters()?;
        self.judge(&finished, problem).map(|()| None)
    }

    /// Also returns the prompt that was given.
    fn take_turn(&mut self) -> Result<(Finished, Vec<u8>), Stop> {
        match self.settings.prompt.read().and_then(|prompt| self.agent.accepts(&prompt).map(|()| prompt)) {
            Ok(prompt) => self.prompt = prompt,
            Err(error) => report::print(format_args!("using the last prompt again: {error}")),
        }
        let (budget, prompt) = (&self.settings.budget, [&self.prompt, self.used.feedback.as_bytes()].concat());
        let (command, input) = self.agent.turn(&prompt, budget.cost.map(|most| most - self.used.cost.unwrap_or(0.0)));
        let mut step = Step { input, format: self.agent.output, ..self.step(command, self.settings.iteration_timeout) };
        step.layer.network.meter.get_or_insert(Meter { most: None });
        step.request.yolo = self.request.yolo;
        Ok((self.steps.run(&mut self.config, step)?, prompt))
    }

    /// Whether the loop goes on after an iteration that did not finish the work.
    fn judge(&mut self, finished: &Finished, problem: Option<String>) -> Result<(), Stop> {
        let (budget, used) = (&self.settings.budget, &self.used);
        let (failing, stalled) = (used.failures >= budget.failures, used.stalls >= budget.stalls);
        let has_no_cost = budget.cost.is_some() && problem.is_none() && finished.turn.cost.is_none();
        let is_unmetered = budget.tokens.is_some() && problem.is_none() && finished.summary.traffic.usage.tokens == 0;
        let (failures, stalls) = (counted(used.failures, "iteration"), counted(used.stalls, "iteration"));
        let outcome = self.go_on(Duration::ZERO);
        // That the loop is going nowhere says more than that its iterations are used up.
        if outcome.as_ref().is_err_and(|stop| stop.reason != Reason::MaxIterations || !(failing || stalled)) {
            return outcome;
        }
        match (problem, finished.summary.traffic.refusals) {
            (Some(problem), _) if failing => {
                Err(Reason::Failing.because(format!("{failures} in a row failed; in the last, the agent {problem}")))
            }
            // So that a moment without a network does not use up the failures.
            (Some(_), _) => self.go_on(Duration::from_secs(1 << (self.used.failures - 1).min(6))),
            (None, 0) if stalled => Err(Reason::Stalled.because(format!("{stalls} in a row changed nothing"))),
            (None, refusals) if stalled => Err(Reason::Stalled.because(format!(
                "{stalls} in a row changed nothing, and the last met {}",
                counted(refusals, "network refusal")
            ))),
            _ if has_no_cost => Err(Reason::MaxCost.because("the agent reported no cost, so --max-cost can't be kept")),
            _ if is_unmetered => {
                Err(Reason::MaxTokens.because("no model's reply passed the proxy, so --max-tokens can't be kept"))
            }
            _ => Ok(()),
        }
    }
}

/// What went wrong in a box, worded to follow its name.
pub fn problem(finished: &Finished) -> Option<String> {
    let Finished { summary, turn, lingered, .. } = finished;
    Some(match (summary.excess, &turn.error, summary.ending) {
        (Some(LimitExceeded::Memory), ..) => "ran out of memory".into(),
        (Some(LimitExceeded::Pids), ..) => "had too many processes".into(),
        (Some(LimitExceeded::Timeout), ..) if !turn.is_over => "timed out".into(),
        (_, Some(error), _) => format!("failed ({})", args(error)),
        (Some(LimitExceeded::Timeout), ..) | (.., ExitStatus::Exited(0)) => return None,
        _ if *lingered => return None,
        (.., ExitStatus::Exited(status)) => format!("exited with {status}"),
        (.., ExitStatus::Signalled(signal)) => format!("was ended by signal {signal}"),
    })
}

fn args(text: &str) -> String {
    tokens::mask(text.lines().next().unwrap_or_default()).chars().take(200).collect()
}
