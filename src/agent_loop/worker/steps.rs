//! Runs a worker's steps. A step is one box: the set-up, the agent, the check or git.
//!
//! While a step runs, this passes on its output, reports what it spends, and obeys the coordinator's orders.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use policy::{Meter, Origin, Span};
use proxy::usage::{Tokens, Usage};
use rustix::process::Signal;
use sandbox::{ExitStatus, LimitExceeded};
use sys::Channel;

use super::Worker;
use super::recorder::Recorder;
use crate::agent_loop::Error;
use crate::agent_loop::lines::{OutputPipe, Tail, short_error};
use crate::agent_loop::messages::Report;
use crate::agent_loop::output::Turn;
use crate::agent_loop::state::Spending;
use crate::agent_loop::wait::{readable, writable};
use crate::config::Layer;
use crate::launch::{self, Child, Job, Streams, Summary};
use crate::resolve::RunRequest;
use crate::supervisor::Role;

/// How long an agent may keep running after its turn is over. It is also the interval at which SIGTERM is repeated.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    Agent,
    /// The set-up or the check. Its box has neither the agent's login nor its hosts.
    Shell,
    /// Like `Shell`, but ralph-box's own work, whose output the user is not shown.
    Git,
}

pub struct Step {
    pub kind: StepKind,
    pub request: RunRequest,
    /// Extra configuration for this box only, such as its hosts and its budget of tokens.
    pub layer: Layer,
    pub input: Vec<u8>,
}

pub struct StepResult {
    pub summary: Summary,
    pub turn: Turn,
    pub spent: Spending,
    /// The last part of standard output and standard error, interleaved.
    pub output: Tail,
    /// Whether we ended the agent because it kept running after its turn. That is not a failure.
    pub lingered: bool,
}

impl StepResult {
    /// Describes how the step failed, in words that follow its name, as in "the agent timed out". Returns `None` if it
    /// succeeded, which includes an agent that timed out only after it had finished its turn.
    pub fn failure(&self) -> Option<String> {
        Some(match (self.summary.excess, &self.turn.error, self.summary.ending) {
            (Some(LimitExceeded::Memory), ..) => "ran out of memory".into(),
            (Some(LimitExceeded::Pids), ..) => "had too many processes".into(),
            (Some(LimitExceeded::Timeout), ..) if !self.turn.is_over => "timed out".into(),
            (_, Some(error), _) => format!("failed ({})", short_error(error)),
            (Some(LimitExceeded::Timeout), ..) | (.., ExitStatus::Exited(0)) => return None,
            _ if self.lingered => return None,
            (.., ExitStatus::Exited(status)) => format!("exited with {status}"),
            (.., ExitStatus::Signalled(signal)) => format!("was ended by signal {signal}"),
        })
    }
}

impl Worker<'_, '_> {
    /// Prepares a box for `command`, on the terms of the latest permit.
    pub(super) fn new_step(&mut self, kind: StepKind, command: Vec<OsString>, timeout: Option<Duration>) -> Step {
        self.is_saved = false;
        let (mut layer, permit) = (Layer::default(), &self.link.permit);
        if kind != StepKind::Git {
            // Even with no budget of tokens, the proxy counts the agent's for the summary and watches for API errors.
            let is_metered = kind == StepKind::Agent || permit.tokens_left.is_some();
            layer.network.meter = is_metered.then_some(Meter { most: permit.tokens_left });
            layer.network.allow.clone_from(&permit.allowed);
        }
        layer.project.guarded.push(self.context.settings.prompt.path.clone());
        if let Some(task) = self.task() {
            layer.env.set.insert("RALPH_BOX_TASK".into(), task.text.trim().into());
            layer.env.set.insert("RALPH_BOX_TASK_ID".into(), task.id.as_str().into());
        }
        let request = RunRequest {
            command,
            yolo: kind == StepKind::Agent && self.context.request.yolo,
            with_services: kind != StepKind::Git,
            timeout: timeout.map(Span),
            ..self.context.request.clone()
        };
        Step { kind, request, layer, input: Vec::new() }
    }

    /// Runs one step to its end, and reports what it has spent.
    pub(super) fn run_step(&mut self, step: Step) -> Result<StepResult, Error> {
        let Step { kind, request, layer, input } = step;
        let ((stdin, stdin_writer), (stdout, output), (stderr, error)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&stdin_writer, true).map_err(io::Error::from)?;
        let (usage, usage_sender) = Channel::pair()?;
        let streams = Streams { input: Some(stdin.into()), output: Some(output.into()), error: Some(error.into()) };
        let (mut child, mut exited) = (Some(self.spawn(kind, request, layer, streams, &usage_sender)?), None);

        let mut input_pipe = InputPipe { pipe: Some(stdin_writer), rest: &input };
        let (mut pipes, mut recorder) = ([stdout, stderr].map(OutputPipe::new), Recorder::new(self, kind));
        let (mut end_at, mut is_ending, mut lingered, mut tokens) = (None::<Instant>, false, false, 0);
        let summary = loop {
            // The step is over only when both streams are closed. The launcher keeps standard error open until it has
            // cleaned up after the box.
            if let Some(summary) = exited.take_if(|_| pipes.iter().all(|pipe| pipe.fd().is_none())) {
                break summary;
            }
            input_pipe.write_some();
            let watched = [
                readable(pipes[0].fd()),
                readable(pipes[1].fd()),
                readable(child.as_ref().map(AsFd::as_fd)),
                readable(usage.as_fd()),
                writable(input_pipe.pipe.as_ref().map(AsFd::as_fd)),
            ];
            let ready = self.link.wait(&watched, end_at.map(|time| time.saturating_duration_since(Instant::now())))?;
            for (index, pipe) in pipes.iter_mut().enumerate().filter(|(index, _)| ready[*index]) {
                recorder.read(pipe, index == 1, &self.log);
            }
            // Read the launcher's summary as soon as it comes. If it is larger than the pipe's buffer, the launcher
            // blocks on writing it, and would never close the streams.
            if let Some(child) = child.take_if(|_| ready[2]) {
                exited = Some(child.wait());
            }
            if ready[3]
                && let Some((Usage { tokens: now, .. }, _)) = usage.receive()?
            {
                // An agent's own figure is better than the price, so the price is not used ahead of it.
                let cost = self.price_of(now).filter(|_| !self.context.agent.reports_cost);
                self.link.send(&Report::Spending(Spending { tokens: now.total, cost }));
                tokens = now.total;
            }

            // End the box at once if it must, or after a grace period if the agent's turn is over. A box that has used
            // up its own tokens is ended by its launcher, which first lets the agent report its cost.
            let has_tokens = self.link.permit.tokens_left.is_none_or(|left| tokens < left);
            let (now, must_end) = (Instant::now(), self.link.stop.is_some() || (self.link.must_end_turn && has_tokens));
            if !is_ending {
                end_at = must_end.then_some(now).or(recorder.turn.is_over.then(|| end_at.unwrap_or(now + GRACE)));
            }
            if end_at.is_some_and(|time| time <= now) {
                lingered |= !is_ending && !must_end;
                // The signal is repeated later, because a launcher that has only just started can miss it.
                child.iter().for_each(|child| child.signal(Signal::TERM));
                (end_at, is_ending) = (Some(now + GRACE), true);
            }
        }?;

        let (turn, output) = recorder.finish(summary.ending);
        let spent = self.spending(&turn, summary.traffic.usage.tokens);
        let (refusals, refused) = (summary.traffic.refusals, summary.traffic.refused.clone());
        self.link.send(&Report::Ended { spent, refusals, refused });
        (self.spent, self.refusals) = (self.spent.plus(spent), self.refusals + refusals);
        Ok(StepResult { summary, turn, spent, output, lingered })
    }

    fn spawn(
        &mut self,
        kind: StepKind,
        request: RunRequest,
        layer: Layer,
        streams: Streams,
        usage: &Channel,
    ) -> Result<Child, Error> {
        let is_first = kind != StepKind::Git && std::mem::take(&mut self.assignment.warns);
        let role = Role::Step { log: &self.log.place, worker: self.assignment.number, is_first };
        let level = self.context.level;
        let config =
            if kind == StepKind::Agent { &mut self.context.agent_config } else { &mut self.context.shell_config };
        config.layers.push((Origin::BuiltIn("loop"), layer));
        let child = launch::spawn(
            &Job { level, role, usage: Some(usage), ..Job::new(config, &self.host_env, request) },
            streams,
        );
        config.layers.pop();
        Ok(child?)
    }

    /// The proxy's count of tokens is preferred, since a box can't forge it. A cost of 0 is an agent's way of saying that
    /// it knows no price.
    fn spending(&self, turn: &Turn, metered: Tokens) -> Spending {
        let tokens = if metered.total > 0 { metered } else { Tokens { total: turn.tokens, ..Tokens::default() } };
        let reported = turn.cost.filter(|&cost| cost > 0.0 || tokens.total == 0);
        // An agent that is killed reports nothing. Its tokens are then taken to cost what the earlier ones did.
        let estimate = self.link.permit.token_cost.filter(|_| !turn.is_over && tokens.total > 0);
        let cost = reported.or(self.price_of(tokens)).or(estimate.map(|cost| cost * tokens.total as f64));
        Spending { tokens: tokens.total, cost }
    }

    fn price_of(&self, tokens: Tokens) -> Option<f64> {
        self.context.settings.price.filter(|_| tokens.total > 0).map(|price| price.of(tokens))
    }
}

/// A box's standard input.
struct InputPipe<'a> {
    pipe: Option<PipeWriter>,
    rest: &'a [u8],
}

impl InputPipe<'_> {
    /// Writes as much as the pipe takes without blocking. It closes the pipe after the last byte or an error.
    fn write_some(&mut self) {
        match self.pipe.as_mut().map(|pipe| pipe.write(self.rest)) {
            Some(Ok(written)) if written < self.rest.len() => self.rest = &self.rest[written..],
            Some(Err(cause)) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            _ => self.pipe = None,
        }
    }
}
