//! Takes a loop from its set-up to its report.

use std::convert::Infallible;
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

use super::agent::Agent;
use super::budget::{Counters, Reason, Stop, counted, figures, wait_for_limit};
use super::closing::Report;
use super::done::is_ticked;
use super::settings::Settings;
use super::steps::{Finished, Step, Steps};
use super::{Error, done};
use crate::backend::{Ending, Excess};
use crate::checkpoint::{self, Changes, Moment};
use crate::config::agent::Output;
use crate::config::{Config, Layer};
use crate::policy::{Limits, Meter, Origin, Snag, Span, tokens};
use crate::report;
use crate::resolve::{Machine, Request, keeper, shell};
use crate::state::LoopClaim;

/// How far past `--max-time` a checkpoint may go.
const CHECKPOINT_GRACE: Duration = Duration::from_secs(120);

pub struct Keeper<'a> {
    pub machine: &'a Machine,
    pub config: Config,
    pub plain: Config,
    pub agent: Agent,
    /// The agent's, but for its command.
    pub request: Request,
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

impl Keeper<'_> {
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

    /// Gives the agent one turn. A turn that met a rate limit is no iteration, and returns what is known of the reset.
    fn iterate(&mut self) -> Result<Option<Option<Duration>>, Stop> {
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
        let snag = Snag::best(turn.snag, usage.snag).filter(|_| !is_explained && self.steps.interruption.is_none());
        match snag {
            Some(Snag::Limit { until }) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                return Ok(Some(until.map(|until| Duration::from_secs(until).saturating_sub(now))));
            }
            Some(Snag::Login) => {
                let said = turn.error.as_deref().map_or("status 401".into(), brief);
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
            (Some(_), Ending::Exited(125)) if has_services => Some("or one of the services did not start".into()),
            (None, _) if changes.is_none() => Some("left a project that could not be saved".into()),
            (problem, _) => problem,
        };
        let is_stall = changes.as_ref().is_some_and(|changes| changes.is_none);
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
                counted(refusals, "refusal")
            ))),
            _ if has_no_cost => Err(Reason::MaxCost.because("the agent reported no cost, so --max-cost can't be kept")),
            _ if is_unmetered => {
                Err(Reason::MaxTokens.because("no model's reply passed the proxy, so --max-tokens can't be kept"))
            }
            _ => Ok(()),
        }
    }

    /// Returns what went wrong in it.
    fn check(&mut self) -> Result<Option<String>, Stop> {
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
    fn step(&mut self, command: Vec<std::ffi::OsString>, timeout: Option<Duration>) -> Step {
        self.is_saved = false;
        let mut layer = Layer { only_tightens: true, ..Layer::default() };
        let left = self.settings.budget.tokens.map(|most| most.saturating_sub(self.used.tokens));
        layer.network.meter = left.map(|left| Meter { most: Some(left) });
        layer.project.guarded.push(self.settings.prompt.path.clone());
        layer.limits.timeout = Some(Span(timeout.unwrap_or(Duration::MAX).min(self.time_left())));
        let request = Request { command, yolo: false, ..self.request.clone() };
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
    fn go_on(&mut self, pause: Duration) -> Result<(), Stop> {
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

    fn save_counters(&mut self) -> Result<(), Error> {
        (self.used.seconds, self.used.refusals) = (self.elapsed().as_secs_f64(), self.steps.traffic.refusals);
        Ok(self.claim.save(&self.used)?)
    }

    /// Returns what has changed since the checkpoint before. A failure costs only this one: the start is safe.
    fn save_project(&mut self) -> Option<Changes> {
        let limits = Limits { timeout: Some(Span(self.time_left() + CHECKPOINT_GRACE)), ..Limits::default() };
        self.plain.layers.push((Origin::BuiltIn("checkpoint"), Layer { limits, ..Layer::default() }));
        let moment = Moment::AfterIteration(self.used.iterations);
        let changes = checkpoint::take(&self.plain, self.machine, &self.used.run, moment).and_then(|taken| {
            self.is_saved = true;
            let before = self.used.latest.replace(taken.clone());
            before.map(|before| checkpoint::compare(&self.plain, self.machine, &before, &taken)).transpose()
        });
        self.plain.layers.pop();
        changes.inspect_err(|error| self.say("warning", error.to_string(), json!({}))).ok().flatten()
    }

    fn say(&self, event: &str, text: String, mut fields: serde_json::Value) {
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
            let changes = checkpoint::compare(&self.plain, self.machine, first, last)?;
            Ok((changes, checkpoint::files_with_tokens(&self.plain, self.machine, first, last)?))
        });
        let found = found.and_then(|found| found.map_err(report::print).ok());
        let lost = self.secrets.iter().filter(|path| !path.exists()).map(|path| self.machine.typed(path)).collect();
        let (folder, refused) = (self.machine.folder.display().to_string(), self.steps.traffic.refused.clone());
        let closing = Report::new(stop, &self.used, folder, refused, found, lost);
        for line in closing.lines() {
            let _ = writeln!(std::io::stdout(), "{}", report::printable(&line));
            self.steps.record.log.record("report", json!({"text": line}));
        }
        if let Some((text, base)) = &self.settings.notify {
            // Judged again, since a box may have made a file that it names.
            match keeper::command(&self.config, self.machine, text, base.as_deref())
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

/// What went wrong in a box, worded to follow its name.
fn problem(finished: &Finished) -> Option<String> {
    let Finished { summary, turn, lingered, .. } = finished;
    Some(match (summary.excess, &turn.error, summary.ending) {
        (Some(Excess::Memory), ..) => "ran out of memory".into(),
        (Some(Excess::Pids), ..) => "had too many processes".into(),
        (Some(Excess::Timeout), ..) if !turn.is_over => "timed out".into(),
        (_, Some(error), _) => format!("failed ({})", brief(error)),
        (Some(Excess::Timeout), ..) | (.., Ending::Exited(0)) => return None,
        _ if *lingered => return None,
        (.., Ending::Exited(status)) => format!("exited with {status}"),
        (.., Ending::Signalled(signal)) => format!("was ended by signal {signal}"),
    })
}

fn brief(text: &str) -> String {
    tokens::mask(text.lines().next().unwrap_or_default()).chars().take(200).collect()
}
