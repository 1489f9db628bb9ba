//! Takes a loop from its set-up to its report.

use std::convert::Infallible;
use std::io::Write;
use std::time::{Duration, Instant};

use policy::{Limits, Meter, Origin, Span};
use serde_json::json;

use super::Error;
use super::agent::Agent;
use super::budget::{Counters, Reason, Stop, wait_for_limit};
use super::closing::Report;
use super::done::is_ticked;
use super::iteration::problem;
use super::settings::Settings;
use super::steps::{Finished, Step, Steps};
use crate::checkpoint::{self, ChangeSummary, RunTrigger};
use crate::config::agent::Output;
use crate::config::{Config, Layer};
use crate::report;
use crate::resolve::{HostEnv, RunRequest, keeper, shell};
use crate::state::LoopClaim;

/// How far past `--max-time` a checkpoint may go.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(120);

pub struct LoopRunner<'a> {
    pub host_env: &'a HostEnv,
    pub config: Config,
    pub plain: Config,
    pub agent: Agent,
    /// The agent's, but for its command.
    pub request: RunRequest,
    pub settings: Settings,
    /// As it was last read.
    pub prompt: Vec<u8>,
    /// The project's, which no checkpoint holds.
    pub secrets: Vec<std::path::PathBuf>,
    pub steps: Steps<'a>,
    pub claim: LoopClaim,
    pub used: Counters,
    /// When this process took the loop on, and how long it had run before.
    pub clock: (Instant, Duration),
    /// Whether no box has run since the latest checkpoint.
    pub is_saved: bool,
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { status: error.status(), ..Reason::Error.because(error.to_string()) }
    }
}

impl LoopRunner<'_> {
    pub fn run(mut self) -> u8 {
        let Err(stop) = self.work();
        self.close(stop)
    }

    fn work(&mut self) -> Result<Infallible, Stop> {
        self.set_up()?;
        if self.used.failures == 0 && is_ticked(self.settings.boxes()) && self.check()?.is_none() {
            return Err(Reason::Done.because("every box of the plan was ticked already"));
        }
        // Before any agent runs, or a crash would bring the set-up again.
        self.save_counters()?;
        let mut limits_met = 0;
        loop {
            self.go_on(Duration::ZERO)?;
            match self.iterate()? {
                Some(reset) => {
                    limits_met += 1;
                    self.wait_for(wait_for_limit(reset, limits_met))?;
                }
                None => limits_met = 0,
            }
        }
    }

    /// Once only: a resumed loop's project holds the agent's code, which must not get the set-up's hosts.
    fn set_up(&mut self) -> Result<(), Stop> {
        let setup = self.plain.value(|layer| layer.setup.as_ref()).filter(|_| !self.used.is_set_up);
        if let Some((text, hosts)) = setup.map(|(setup, _)| (setup.run.to_string(), setup.allow.clone())) {
            self.say("setup", format!("set-up: {text}"), json!({}));
            let mut step = self.step(shell(&text), None);
            (step.layer.network.allow, step.request.with_services) = (hosts, false);
            let finished = self.run_plain(step)?;
            self.go_on(Duration::ZERO)?;
            if let Some(problem) = problem(&finished) {
                return Err(Reason::Setup.because(format!("the set-up {problem}; correct [setup]")));
            }
            self.save_project();
        }
        self.used.is_set_up = true;
        Ok(())
    }

    /// Returns what went wrong in it.
    pub fn check(&mut self) -> Result<Option<String>, Stop> {
        let Some(text) = self.settings.check.clone() else { return Ok(None) };
        self.say("check", format!("check: {text}"), json!({}));
        let step = self.step(shell(&text), self.settings.iteration_timeout);
        let finished = self.run_plain(step)?;
        let Some(problem) = problem(&finished) else {
            return Ok(self.steps.interruption.map(|_| "was interrupted".into()));
        };
        self.used.feedback = format!(
            "\n\nThe work is not done yet: the check `{text}` {problem}. The end of its output:\n\n{}",
            finished.output.text()
        );
        Ok(Some(problem))
    }

    /// The agent's code may run in it, so its tokens count too.
    fn run_plain(&mut self, step: Step) -> Result<Finished, Error> {
        let finished = self.steps.run(&mut self.plain, step)?;
        self.used.tokens = self.used.tokens.saturating_add(finished.summary.traffic.usage.tokens);
        Ok(finished)
    }

    /// The box's own launcher keeps the time, so a reader who stalls the loop's output can't lengthen it.
    pub fn step(&mut self, command: Vec<std::ffi::OsString>, timeout: Option<Duration>) -> Step {
        self.is_saved = false;
        let mut layer = Layer { only_tightens: true, ..Layer::default() };
        let left = self.settings.budget.tokens.map(|most| most.saturating_sub(self.used.tokens));
        layer.network.meter = left.map(|left| Meter { most: Some(left) });
        layer.project.guarded.push(self.settings.prompt.path.clone());
        layer.limits.timeout = Some(Span(timeout.unwrap_or(Duration::MAX).min(self.time_left())));
        let request = RunRequest { command, yolo: false, ..self.request.clone() };
        Step { request, layer, input: Vec::new(), format: Output::Text }
    }

    fn wait_for(&mut self, time: Duration) -> Result<(), Stop> {
        self.save_counters()?;
        self.go_on(Duration::ZERO)?;
        let span = Span(Duration::from_secs(time.as_secs().saturating_add(u64::from(time.subsec_nanos() > 0))));
        if time >= self.time_left() {
            let text = format!("the rate limit lasts another {span}, which is past --max-time; after that: --resume");
            return Err(Reason::MaxTime.because(text));
        }
        self.say("wait", format!("rate limit: waiting {span}"), json!({"seconds": time.as_secs()}));
        self.go_on(time)
    }

    /// Pauses. It fails if the loop is to stop.
    pub fn go_on(&mut self, pause: Duration) -> Result<(), Stop> {
        self.steps.pause(pause.min(self.time_left()))?;
        if !pause.is_zero() {
            // A wait counts towards `--max-time`, and may be hours.
            self.save_counters()?;
        }
        match self.steps.interruption {
            Some(why) => Err(Reason::Interrupted.because(format!("{why}; to go on: --resume"))),
            None => self.settings.budget.check(&self.used, self.elapsed()),
        }
    }

    fn elapsed(&self) -> Duration {
        self.clock.1.saturating_add(self.clock.0.elapsed())
    }

    fn time_left(&self) -> Duration {
        self.settings.budget.time.saturating_sub(self.elapsed())
    }

    pub fn save_counters(&mut self) -> Result<(), Error> {
        (self.used.seconds, self.used.refusals) = (self.elapsed().as_secs_f64(), self.steps.traffic.refusals);
        Ok(self.claim.save(&self.used)?)
    }

    /// Returns what has changed since the checkpoint before. A failure costs only this one: the start is safe.
    pub fn save_project(&mut self) -> Option<ChangeSummary> {
        let limits = Limits { timeout: Some(Span(self.time_left() + CHECKPOINT_GRACE)), ..Limits::default() };
        self.plain.layers.push((Origin::BuiltIn("checkpoint"), Layer { limits, ..Layer::default() }));
        let moment = RunTrigger::AfterIteration(self.used.iterations);
        let changes = checkpoint::take(&self.plain, self.host_env, &self.used.run, moment).and_then(|taken| {
            self.is_saved = true;
            let before = self.used.latest.replace(taken.clone());
            before.map(|before| checkpoint::compare(&self.plain, self.host_env, &before, &taken)).transpose()
        });
        self.plain.layers.pop();
        changes.inspect_err(|error| self.say("warning", error.to_string(), json!({}))).ok().flatten()
    }

    pub fn say(&self, event: &str, text: String, mut fields: serde_json::Value) {
        report::print(&text);
        fields["text"] = text.into();
        self.steps.record.log.record(event, fields);
    }

    fn close(mut self, stop: Stop) -> u8 {
        if !self.is_saved {
            self.save_project();
        }
        self.used.is_done = stop.reason == Reason::Done;
        self.save_counters().unwrap_or_else(report::print);
        let ends = self.used.first.as_ref().zip(self.used.latest.as_ref()).filter(|_| self.is_saved);
        let found = ends.map(|(first, last)| -> Result<_, checkpoint::Error> {
            let changes = checkpoint::compare(&self.plain, self.host_env, first, last)?;
            Ok((changes, checkpoint::files_with_tokens(&self.plain, self.host_env, first, last)?))
        });
        let found = found.and_then(|found| found.map_err(report::print).ok());
        let lost = self.secrets.iter().filter(|path| !path.exists()).map(|path| self.host_env.typed(path)).collect();
        let (folder, refused) = (self.host_env.folder.display().to_string(), self.steps.traffic.refused.clone());
        let closing = Report::new(stop, &self.used, folder, refused, found, lost);
        for line in closing.lines() {
            let _ = writeln!(std::io::stdout(), "{}", report::printable(&line));
            self.steps.record.log.record("report", json!({"text": line}));
        }
        if let Some((text, base)) = &self.settings.notify {
            // Judged again, since a box may have made a file that it names.
            match keeper::command(&self.config, self.host_env, text, base.as_deref())
                .map(|it| closing.send(it.command()))
            {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => report::print(format_args!("--notify failed ({cause}); try its command by itself")),
                Err(error) => report::print(error),
            }
        }
        closing.status
    }
}
