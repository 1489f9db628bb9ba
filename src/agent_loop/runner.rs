//! The state of a running loop, and the operations that its set-up, its iterations and its ending share.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use policy::{Meter, Span};
use serde_json::json;

use super::Error;
use super::budget::{LoopState, Stop, StopReason};
use super::headless::HeadlessAgent;
use super::settings::LoopSettings;
use super::steps::{Step, StepResult, StepRunner};
use crate::checkpoint::{self, ChangeSummary};
use crate::config::agent::Output;
use crate::config::{Config, Layer};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, shell};
use crate::state::LoopLock;

/// How far past `--max-time` a checkpoint may run, so that the last iteration's work is still saved.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(120);

pub struct LoopRunner<'a> {
    pub host_env: &'a HostEnv,
    pub agent_config: Config,
    pub shell_config: Config,
    pub agent: HeadlessAgent,
    /// The template for each step's request. A step sets its own command and timeout.
    pub request: RunRequest,
    pub settings: LoopSettings,
    /// The prompt as it was last read. It is used again if the file becomes unreadable.
    pub prompt: Vec<u8>,
    /// No checkpoint holds these files, so the summary warns if any of them was deleted.
    pub project_secrets: Vec<PathBuf>,
    pub steps: StepRunner<'a>,
    pub lock: LoopLock,
    pub state: LoopState,
    /// When this process started or resumed the loop.
    pub started: Instant,
    pub time_before_resume: Duration,
    /// Whether the latest checkpoint is up to date, because no box has run since it was taken.
    pub is_checkpointed: bool,
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { status: error.status(), ..StopReason::Error.because(error.to_string()) }
    }
}

impl LoopRunner<'_> {
    /// Prepares a box for `command`, limited to the time and the tokens that the budget has left.
    ///
    /// The box's own launcher enforces the timeout. This process could not, because it blocks whenever the reader of
    /// its output does.
    pub fn new_step(&mut self, command: Vec<OsString>, timeout: Option<Duration>) -> Step {
        self.is_checkpointed = false;
        let mut layer = Layer::default();
        let tokens_left = self.settings.budget.tokens.map(|max| max.saturating_sub(self.state.tokens));
        layer.network.meter = tokens_left.map(|left| Meter { most: Some(left) });
        layer.project.guarded.push(self.settings.prompt.path.clone());
        let timeout = Some(Span(timeout.unwrap_or(Duration::MAX).min(self.time_left())));
        let request = RunRequest { command, yolo: false, timeout, ..self.request.clone() };
        Step { request, layer, input: Vec::new(), format: Output::Text }
    }

    /// Runs the set-up or the check. Either may run code that calls a model, so its tokens count too.
    pub fn run_shell_step(&mut self, step: Step) -> Result<StepResult, Error> {
        let result = self.steps.run(&mut self.shell_config, step)?;
        self.state.tokens = self.state.tokens.saturating_add(result.summary.traffic.usage.tokens);
        Ok(result)
    }

    /// Runs `--check`, and returns how it failed. `None` means that it passed, or that there is no check. The output
    /// of a failed check is kept for the next prompt.
    pub fn run_check(&mut self) -> Result<Option<String>, Stop> {
        let Some(script) = self.settings.check.clone() else { return Ok(None) };
        self.announce("check", format!("check: {script}"), json!({}));
        let step = self.new_step(shell(&script), self.settings.iteration_timeout);
        let result = self.run_shell_step(step)?;
        let Some(failure) = result.failure() else {
            // An interrupted check may exit with 0 without having finished.
            return Ok(self.steps.interruption.map(|_| "was interrupted".into()));
        };
        self.state.feedback = format!(
            "\n\nThe work is not done yet: the check `{script}` {failure}. The end of its output:\n\n{}",
            result.output.text()
        );
        Ok(Some(failure))
    }

    /// Handles pending signals and requests, and fails if the loop was interrupted or a budget is spent.
    pub fn ensure_may_continue(&mut self) -> Result<(), Stop> {
        self.pause(Duration::ZERO)
    }

    /// Waits for `time`, but not past `--max-time`. It fails if the loop was interrupted or a budget is spent.
    pub fn pause(&mut self, time: Duration) -> Result<(), Stop> {
        self.steps.pause(time.min(self.time_left()))?;
        if !time.is_zero() {
            // A wait may take hours, and must still count towards `--max-time` if the loop is killed and resumed.
            self.save_state()?;
        }
        match self.steps.interruption {
            Some(why) => Err(StopReason::Interrupted.because(format!("{why}; to go on: --resume"))),
            None => self.settings.budget.check(&self.state, self.elapsed()),
        }
    }

    fn elapsed(&self) -> Duration {
        self.time_before_resume.saturating_add(self.started.elapsed())
    }

    pub fn time_left(&self) -> Duration {
        self.settings.budget.time.saturating_sub(self.elapsed())
    }

    /// Saves the counters for `--resume`.
    pub fn save_state(&mut self) -> Result<(), Error> {
        self.state.seconds = self.elapsed().as_secs_f64();
        self.state.refusals = self.steps.traffic.refusals;
        Ok(self.lock.save(&self.state)?)
    }

    /// Takes a checkpoint, and returns the changes since the previous one. A failure gives a warning and `None`. It
    /// does not stop the loop, because `undo` can still go back to the first checkpoint.
    pub fn take_checkpoint(&mut self) -> Option<ChangeSummary> {
        let (config, host_env) = (&self.shell_config, self.host_env);
        let timeout = Some(Span(self.time_left() + CHECKPOINT_GRACE));
        let changes = checkpoint::take_after(config, host_env, &self.state.run, self.state.iterations, timeout)
            .and_then(|taken| {
                self.is_checkpointed = true;
                let previous = self.state.latest_checkpoint.replace(taken.clone());
                previous.map(|previous| checkpoint::compare(config, host_env, &previous, &taken, timeout)).transpose()
            });
        changes.inspect_err(|error| self.announce("warning", error.to_string(), json!({}))).ok().flatten()
    }

    /// Prints `text` on standard error, and logs it as `event` together with `fields`.
    pub fn announce(&self, event: &str, text: String, mut fields: serde_json::Value) {
        report::print(&text);
        fields["text"] = text.into();
        self.steps.run_log.log.record(event, fields);
    }
}
