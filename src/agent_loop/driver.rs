//! Takes a loop from its set-up, through its iterations, to its summary.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use policy::Span;
use serde_json::json;

use super::budget::{Stop, StopReason, rate_limit_wait};
use super::checkboxes::Checkboxes;
use super::iteration::{self, Attempt};
use super::runner::LoopRunner;
use super::summary::LoopSummary;
use crate::checkpoint::{self, ChangeSummary};
use crate::report;
use crate::resolve::{loop_inputs, shell};

/// Runs the loop to its end, and returns the exit status.
pub fn run(mut runner: LoopRunner<'_>) -> u8 {
    let Err(stop) = run_until_stopped(&mut runner);
    finish(runner, stop)
}

/// Every way of ending, even success, is a [`Stop`], so that `?` can end the loop from anywhere.
fn run_until_stopped(runner: &mut LoopRunner<'_>) -> Result<Infallible, Stop> {
    set_up(runner)?;
    let is_ticked = runner.settings.read_checkboxes().is_some_and(Checkboxes::are_all_ticked);
    // Checkboxes that a failed iteration ticked don't finish the work, not even after `--resume`.
    if is_ticked && runner.state.failures == 0 && runner.run_check()?.is_none() {
        return Err(StopReason::Done.because("every checkbox in the plan was already ticked"));
    }
    // Record that the set-up is done before any agent runs. Otherwise `--resume` would repeat it after a crash.
    runner.save_state()?;
    let mut rate_limits_in_a_row = 0;
    loop {
        runner.ensure_may_continue()?;
        match iteration::run(runner)? {
            Attempt::RateLimited { resets_in } => {
                rate_limits_in_a_row += 1;
                wait_out_rate_limit(runner, rate_limit_wait(resets_in, rate_limits_in_a_row))?;
            }
            Attempt::Counted => rate_limits_in_a_row = 0,
        }
    }
}

/// Runs the `[setup]` command. A resumed loop does not repeat it: by then the project holds the agent's code, which
/// must not run with the extra hosts that the set-up is allowed.
fn set_up(runner: &mut LoopRunner<'_>) -> Result<(), Stop> {
    let setup = runner.shell_config.value(|layer| layer.setup.as_ref()).filter(|_| !runner.state.is_set_up);
    if let Some((script, hosts)) = setup.map(|(setup, _)| (setup.run.to_string(), setup.allow.clone())) {
        runner.announce("setup", format!("set-up: {script}"), json!({}));
        let mut step = runner.new_step(shell(&script), None);
        step.layer.network.allow = hosts;
        step.request.with_services = false;
        let result = runner.run_shell_step(step)?;
        runner.ensure_may_continue()?;
        if let Some(failure) = result.failure() {
            return Err(StopReason::Setup.because(format!("the set-up {failure}; correct [setup]")));
        }
        runner.take_checkpoint();
    }
    runner.state.is_set_up = true;
    Ok(())
}

/// Waits for `time`, or stops the loop at once if the wait would outlast `--max-time`.
fn wait_out_rate_limit(runner: &mut LoopRunner<'_>, time: Duration) -> Result<(), Stop> {
    runner.save_state()?;
    runner.ensure_may_continue()?;
    let rounded_up = Span(Duration::from_secs(time.as_secs().saturating_add(u64::from(time.subsec_nanos() > 0))));
    if time >= runner.time_left() {
        let text = format!("the rate limit lasts another {rounded_up}, which is past --max-time; after that: --resume");
        return Err(StopReason::MaxTime.because(text));
    }
    runner.announce("wait", format!("rate limit: waiting {rounded_up}"), json!({"seconds": time.as_secs()}));
    runner.pause(time)
}

/// Saves the project and the counters, prints the summary and runs `--notify`. A failure in any of these is reported,
/// but does not change the exit status.
fn finish(mut runner: LoopRunner<'_>, stop: Stop) -> u8 {
    if !runner.is_checkpointed {
        runner.take_checkpoint();
    }
    runner.state.is_done = stop.reason == StopReason::Done;
    runner.save_state().unwrap_or_else(report::print);

    let LoopRunner { host_env, state, steps, .. } = &runner;
    let changes = changes_since_start(&runner).map_err(report::print).ok().flatten();
    let deleted_secrets =
        runner.project_secrets.iter().filter(|path| !path.exists()).map(|path| host_env.typed(path)).collect();
    let summary = LoopSummary::new(stop, state, host_env, steps.traffic.refused.clone(), changes, deleted_secrets);
    for line in summary.lines() {
        let _ = writeln!(std::io::stdout(), "{}", report::printable(&line));
        steps.run_log.log.record("report", json!({"text": line}));
    }
    notify(&runner, &summary);
    summary.status
}

/// Compares the first checkpoint with the latest, and lists the files that gained something like an access token.
/// Returns `None` if the latest checkpoint is out of date.
fn changes_since_start(runner: &LoopRunner<'_>) -> Result<Option<(ChangeSummary, Vec<String>)>, checkpoint::Error> {
    let LoopRunner { shell_config, host_env, state, is_checkpointed, .. } = runner;
    let (Some(first), Some(latest), true) = (&state.first_checkpoint, &state.latest_checkpoint, is_checkpointed) else {
        return Ok(None);
    };
    let changes = checkpoint::compare(shell_config, host_env, first, latest, None)?;
    Ok(Some((changes, checkpoint::files_with_tokens(shell_config, host_env, first, latest)?)))
}

fn notify(runner: &LoopRunner<'_>, summary: &LoopSummary) {
    let Some((text, base)) = &runner.settings.notify else { return };
    // The command was checked at the start, but a box may since have created a file that it names.
    match loop_inputs::command(&runner.agent_config, runner.host_env, text, base.as_deref()) {
        Ok(checked) => {
            if let Err(cause) = summary.send(checked.command()) {
                report::print(format_args!("--notify failed ({cause}); try its command by itself"));
            }
        }
        Err(error) => report::print(error),
    }
}
