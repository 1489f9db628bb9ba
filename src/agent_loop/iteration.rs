//! One iteration: runs the agent once, takes a checkpoint, and decides whether the loop continues.

use std::time::{Duration, Instant, SystemTime};

use policy::{ApiError, Meter};
use sandbox::ExitStatus;
use serde_json::json;

use super::budget::{Stop, StopReason, format_usage};
use super::checkboxes::Checkboxes;
use super::lines::short_error;
use super::marker;
use super::runner::LoopRunner;
use super::steps::{Step, StepResult};
use crate::report;
use crate::report::pluralize;

/// The outcome of running the agent, if the loop is to continue.
pub enum Attempt {
    /// The run counts as an iteration.
    Counted,
    /// The agent hit a rate limit, so the run does not count.
    RateLimited { resets_in: Option<Duration> },
}

pub fn run(runner: &mut LoopRunner<'_>) -> Result<Attempt, Stop> {
    let (started, refusals_before, tokens_before) =
        (Instant::now(), runner.steps.traffic.refusals, runner.state.tokens);

    // 1. Run the agent, and count what it spent. The proxy's count of tokens is preferred, since a box can't forge it.
    let (result, prompt) = run_agent(runner)?;
    let (turn, usage, failure) = (&result.turn, result.summary.traffic.usage, result.failure());
    let tokens = if usage.tokens > 0 { usage.tokens } else { turn.tokens };
    runner.state.tokens = runner.state.tokens.saturating_add(tokens);
    runner.state.cost = runner.state.cost.into_iter().chain(turn.cost).reduce(|sum, cost| sum + cost);

    let has_marker = failure.is_none() && marker::ends_answer(&turn.answer, &runner.settings.until, &prompt);
    let checkboxes = runner.settings.read_checkboxes();
    let claims_done = has_marker || (failure.is_none() && checkboxes.is_some_and(Checkboxes::are_all_ticked));

    // 2. Handle a rate limit or a failed login, unless the run clearly ended for another reason. Exit status 0 does not
    // show that, because an agent that prints no events may exit with 0 after the API has refused it.
    let ended_otherwise = result.summary.excess.is_some()
        || claims_done
        || (turn.has_events && failure.is_none())
        || runner.steps.interruption.is_some();
    match ApiError::best(turn.api_error, usage.api_error).filter(|_| !ended_otherwise) {
        Some(ApiError::Limit { until }) => {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let resets_in = until.map(|until| Duration::from_secs(until).saturating_sub(now));
            return Ok(Attempt::RateLimited { resets_in });
        }
        Some(ApiError::Login) => {
            let cause = turn.error.as_deref().map_or("status 401".into(), short_error);
            let text = format!("the agent's login failed ({cause}); fix it, then: --resume");
            return Err(StopReason::Login.because(text));
        }
        None => {}
    }

    // 3. Run the check if the agent claims to be done, take a checkpoint, and count failures and stalls.
    runner.state.iterations += 1;
    runner.state.feedback.clear();
    let runs_check = claims_done && runner.steps.interruption.is_none();
    let check_failure = if runs_check { runner.run_check()? } else { None };
    let is_done = runs_check && check_failure.is_none();
    let changes = runner.take_checkpoint();
    let has_services = runner.agent_config.value(|layer| layer.services.first_key_value()).is_some();
    // Each of these texts follows the words "the agent".
    let failure = match (failure, result.summary.ending) {
        (Some(_), ExitStatus::Exited(125)) if has_services => Some("or one of the services did not start".into()),
        (None, _) if changes.is_none() => Some("left a project that could not be saved".into()),
        (failure, _) => failure,
    };
    let is_unchanged = changes.as_ref().is_some_and(|changes| changes.is_empty);
    runner.state.failures = if failure.is_some() { runner.state.failures + 1 } else { 0 };
    // A failed iteration that changed nothing is not a stall, but it does not end a series of stalls either.
    runner.state.stalls = if is_unchanged { runner.state.stalls + u32::from(failure.is_none()) } else { 0 };

    // 4. Report the iteration.
    let outcome = match &failure {
        _ if is_done => "done".into(),
        _ if runner.steps.interruption.is_some() => "interrupted".into(),
        _ if runner.settings.budget.tokens.is_some_and(|max| runner.state.tokens >= max) => "out of tokens".into(),
        Some(failure) => format!("the agent {failure}"),
        None if claims_done => format!("the check failed: it {}", check_failure.unwrap_or_default()),
        None if is_unchanged => "nothing changed".into(),
        None => "not done yet".into(),
    };
    let (number, time) = (runner.state.iterations, started.elapsed());
    let (refusals, tokens) = (runner.steps.traffic.refusals - refusals_before, runner.state.tokens - tokens_before);
    let commits = changes.map_or(0, |changes| changes.commits);
    let spent = format_usage(time, tokens, turn.cost, commits, refusals);
    let progress = checkboxes.map(|checkboxes| format!(" ({checkboxes})")).unwrap_or_default();
    let fields = json!({
        "number": number, "seconds": time.as_secs(), "tokens": tokens, "cost": turn.cost, "commits": commits,
        "refusals": refusals, "checkpoint": runner.state.latest_checkpoint.as_ref().map(|latest| &latest.id),
    });
    runner.announce("iteration", format!("iteration {number}: {spent}: {outcome}{progress}"), fields);

    if is_done {
        return Err(StopReason::Done.because(why_done(runner, has_marker, checkboxes)));
    }
    runner.save_state()?;
    ensure_progress(runner, &result, failure).map(|()| Attempt::Counted)
}

/// Runs the agent in a fresh box. Returns the result, and the prompt that the agent was given.
fn run_agent(runner: &mut LoopRunner<'_>) -> Result<(StepResult, Vec<u8>), Stop> {
    // The user may edit the prompt while the loop runs.
    match runner.settings.prompt.read().and_then(|prompt| runner.agent.check_prompt(&prompt).map(|()| prompt)) {
        Ok(prompt) => runner.prompt = prompt,
        Err(error) => report::print(format_args!("using the last prompt again: {error}")),
    }
    let prompt = [&runner.prompt, runner.state.feedback.as_bytes()].concat();
    let dollars_left = runner.settings.budget.cost.map(|max| max - runner.state.cost.unwrap_or(0.0));
    let (command, input) = runner.agent.command_for(&prompt, dollars_left);
    let timeout = runner.settings.iteration_timeout;
    let mut step = Step { input, format: runner.agent.output, ..runner.new_step(command, timeout) };
    // Even with no budget of tokens, the proxy counts them for the summary and watches for API errors.
    step.layer.network.meter.get_or_insert(Meter { most: None });
    step.request.yolo = runner.request.yolo;
    Ok((runner.steps.run(&mut runner.agent_config, step)?, prompt))
}

/// Says why the work counts as done, and warns if the plan is unfinished or has lost some of its checkboxes.
fn why_done(runner: &LoopRunner<'_>, has_marker: bool, checkboxes: Option<Checkboxes>) -> String {
    let claim = if has_marker { "the agent says so" } else { "every checkbox in the plan is ticked" };
    let check = if runner.settings.check.is_some() { ", and the check passes" } else { "" };
    let initial = runner.state.initial_checkboxes;
    let warning = match checkboxes {
        Some(now) if now.ticked < now.total => format!("; but the plan has only {now}"),
        Some(now) if now.total < initial => {
            format!("; but the plan had {}, and now has {}", Checkboxes::format_count(initial), now.total)
        }
        _ => String::new(),
    };
    format!("{claim}{check}{warning}")
}

/// After an iteration that did not finish the work, stops the loop if it keeps failing, has stalled, or has a budget
/// that is spent or can't be measured.
fn ensure_progress(runner: &mut LoopRunner<'_>, result: &StepResult, failure: Option<String>) -> Result<(), Stop> {
    let (budget, state) = (&runner.settings.budget, &runner.state);
    let (is_failing, is_stalled) = (state.failures >= budget.failures, state.stalls >= budget.stalls);
    let has_no_cost = budget.cost.is_some() && failure.is_none() && result.turn.cost.is_none();
    let is_unmetered = budget.tokens.is_some() && failure.is_none() && result.summary.traffic.usage.tokens == 0;
    let (failures, stalls) = (pluralize(state.failures, "iteration"), pluralize(state.stalls, "iteration"));
    match runner.ensure_may_continue() {
        // If both apply, "failing" or "stalled" tells the user more than "out of iterations".
        Err(stop) if stop.reason == StopReason::MaxIterations && (is_failing || is_stalled) => {}
        outcome => outcome?,
    }
    match (failure, result.summary.traffic.refusals) {
        (Some(failure), _) if is_failing => {
            Err(StopReason::Failing.because(format!("{failures} in a row failed; in the last, the agent {failure}")))
        }
        // Back off for 1 to 64 seconds, so that a short network outage does not use up `--max-failures`.
        (Some(_), _) => runner.pause(Duration::from_secs(1 << (runner.state.failures - 1).min(6))),
        (None, 0) if is_stalled => Err(StopReason::Stalled.because(format!("{stalls} in a row changed nothing"))),
        (None, refusals) if is_stalled => Err(StopReason::Stalled.because(format!(
            "{stalls} in a row changed nothing, and the last met {}",
            pluralize(refusals, "network refusal")
        ))),
        _ if has_no_cost => {
            Err(StopReason::MaxCost.because("the agent reported no cost, so --max-cost can't be enforced"))
        }
        _ if is_unmetered => {
            Err(StopReason::MaxTokens.because("the proxy saw no reply from a model, so --max-tokens can't be enforced"))
        }
        _ => Ok(()),
    }
}
