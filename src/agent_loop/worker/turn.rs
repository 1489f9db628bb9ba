//! The agent's turn: what it is told, and what its answer and the plan say afterwards.

use std::time::Duration;

use proxy::usage::ApiError;
use sandbox::ExitStatus;

use super::Worker;
use super::steps::{StepKind, StepResult};
use crate::agent_loop::budget::{Stop, StopReason};
use crate::agent_loop::lines::short_error;
use crate::agent_loop::marker;
use crate::agent_loop::messages::{Activity, Report};
use crate::agent_loop::plan::Checkboxes;
use crate::report;

/// How many open tasks the next prompt names.
const MAX_NAMED_TASKS: usize = 20;

#[derive(Default)]
pub struct TurnOutcome {
    /// How the turn failed, in words that follow "the agent".
    pub failure: Option<String>,
    pub has_marker: bool,
    /// Whether the marker or the plan says that the work is done, and the plan does not contradict it.
    pub claims_done: bool,
    /// Set if the plan has overruled the marker. It says why, for the agent.
    pub overruled: Option<String>,
    pub checkboxes: Option<Checkboxes>,
    /// Set if the turn was cut short for a budget. It names the budget's unit.
    pub out_of: Option<&'static str>,
    /// Set if the turn succeeded without anything for a budget to count.
    pub unmeasured: Option<Stop>,
}

impl Worker<'_, '_> {
    /// Runs the agent, after `delay`. A turn that the model's API refuses is repeated when the coordinator allows it.
    pub(super) fn take_turn(&mut self, mut delay: Duration) -> Result<TurnOutcome, Stop> {
        loop {
            self.link.ask_after(Activity::Turn, std::mem::take(&mut delay))?;
            let (result, prompt) = self.run_agent()?;
            let (outcome, turn) = (self.judge(&result, &prompt), &result.turn);
            // Exit status 0 does not show that the API played no part, because an agent that prints no events may exit
            // with 0 after the API has refused it.
            let ended_otherwise = result.summary.excess.is_some()
                // After a failed check or merge, the ticks are an earlier turn's.
                || (outcome.claims_done && (outcome.has_marker || self.assignment.progress.feedback.is_empty()))
                || outcome.out_of.is_some()
                || (turn.has_events && outcome.failure.is_none())
                || self.link.stop.is_some();
            let cause = |status: &str| turn.error.as_deref().map_or(status.into(), short_error);
            let text = match ApiError::best(turn.api_error, result.summary.traffic.usage.api_error) {
                _ if ended_otherwise => return Ok(outcome),
                None => return Ok(outcome),
                // A model that has never answered is more likely misconfigured than down.
                Some(ApiError::Unreachable) if !self.link.permit.has_reached_model && result.spent.tokens == 0 => {
                    return Ok(outcome);
                }
                Some(ApiError::Login) => format!("the agent's login failed ({})", cause("status 401")),
                Some(ApiError::NoCredit) => format!("the account has no credit ({})", cause("says the API")),
                Some(error) => {
                    self.link.send(&Report::Refused(error));
                    continue;
                }
            };
            return Err(StopReason::Login.because(format!("{text}; fix it, then: --resume")));
        }
    }

    /// Returns the result, and the prompt that the agent was given.
    fn run_agent(&mut self) -> Result<(StepResult, Vec<u8>), Stop> {
        let task = self.task().map(|task| self.context.task_prompt(task)).unwrap_or_default();
        let (agent, settings) = (&self.context.agent, &self.context.settings);
        // The user may edit the prompt while the loop runs.
        let read = settings.prompt.read();
        match read.and_then(|prompt| agent.check_prompt(&[&prompt, task.as_bytes()].concat()).map(|()| prompt)) {
            Ok(prompt) => self.context.prompt = prompt,
            Err(error) => report::print(format_args!("using the last prompt again: {error}")),
        }
        let prompt = [&self.context.prompt, task.as_bytes(), self.assignment.progress.feedback.as_bytes()].concat();
        let (command, input) = agent.command_for(&prompt, self.link.permit.dollars);
        let mut step = self.new_step(StepKind::Agent, command, settings.iteration_timeout);
        step.input = input;
        Ok((self.run_step(step)?, prompt))
    }

    fn judge(&self, result: &StepResult, prompt: &[u8]) -> TurnOutcome {
        let (settings, permit, metered) =
            (&self.context.settings, &self.link.permit, result.summary.traffic.usage.tokens.total);
        let has_services = self.context.agent_config.value(|layer| layer.services.first_key_value()).is_some();
        let failure = result.failure().map(|failure| match result.summary.ending {
            ExitStatus::Exited(125) if has_services => "or one of the services did not start".into(),
            _ => failure,
        });
        let has_marker = marker::is_given(&result.turn.answer, settings.until.as_deref(), prompt);
        let (plan, mut overruled) = (self.read_plan(), None);
        let checkboxes = plan.iter().flatten().map(|plan| plan.checkboxes()).next().filter(|_| self.task().is_none());
        let claims_done = match (self.task(), &plan) {
            (Some(task), _) => {
                let is_ticked =
                    plan.iter().flatten().any(|it| it.find(&task.key).is_some_and(|now| now.is_ticked_since(task)));
                has_marker || is_ticked || self.assignment.progress.merging.has_come_back
            }
            (None, None) => has_marker,
            (None, Some(Ok(plan))) if plan.open_titles().is_empty() => has_marker || plan.checkboxes().are_all_ticked(),
            (None, Some(Ok(plan))) => {
                let open: Vec<String> = plan.open_titles().iter().map(|title| format!("\n- {title}")).collect();
                let (named, others) = open.split_at(open.len().min(MAX_NAMED_TASKS));
                let more = if others.is_empty() { String::new() } else { format!("\n- and {} more", others.len()) };
                overruled = has_marker
                    .then(|| format!("the plan has open tasks. Do them, and tick each:\n{}{more}", named.concat()));
                false
            }
            (None, Some(Err(error))) => {
                overruled = Some(format!("the plan can't be read, so repair it. {error}"));
                false
            }
        };

        let is_out_of_tokens = permit.tokens_left.is_some_and(|left| metered >= left);
        let is_out_of_money = permit.dollars.zip(result.spent.cost).is_some_and(|(share, cost)| cost >= share);
        let unmeasured = if settings.budget.cost.is_some() && result.spent.cost.is_none() {
            Some(
                StopReason::MaxCost
                    .because("the agent reported no cost, so --max-cost can't be enforced; give a --price"),
            )
        } else {
            let text = "the proxy saw no reply from a model, so --max-tokens can't be enforced";
            (settings.budget.tokens.is_some() && metered == 0).then(|| StopReason::MaxTokens.because(text))
        };
        TurnOutcome {
            has_marker: has_marker && failure.is_none(),
            claims_done: claims_done && failure.is_none(),
            overruled,
            checkboxes,
            out_of: match failure {
                _ if is_out_of_tokens => Some("tokens"),
                Some(_) if is_out_of_money => Some("money"),
                _ => self.link.must_end_turn.then_some("budget"),
            },
            unmeasured: unmeasured.filter(|_| failure.is_none()),
            failure,
        }
    }
}
