//! A worker: the process that runs one agent again and again, in the project or in a task's private copy.
//!
//! It asks the coordinator before it starts a box, and reports all that must be counted or saved. `iteration` has one
//! round, `turn` the agent's part of it, and `merge` takes a finished task to the branch.

mod iteration;
mod link;
mod merge;
mod open_files;
mod recorder;
mod steps;
mod turn;

use std::convert::Infallible;
use std::path::PathBuf;

use project::checkpoint::copy::loop_branch::LoopBranch;
use serde_json::json;
use sys::Channel;

use self::link::Link;
use self::steps::StepKind;
use super::budget::{Stop, StopReason};
use super::lines::{likely_cause, short_error};
use super::messages::{self, Activity, Report};
use super::plan::{Plan, Task};
use super::state::{Progress, Spending};
use super::{Error, LoopContext};
use crate::config::agent::Output;
use crate::resolve::{HostEnv, shell};
use crate::state::log::Log;
use crate::{copy, report};

/// What a worker starts with.
pub struct Assignment {
    /// It differs from that of every other running worker, and is never 0.
    pub number: u32,
    /// Whether its first box warns about what is not enforced.
    pub warns: bool,
    /// The iterations so far, of the task if it has one.
    pub iterations: u32,
    pub progress: Progress,
    pub task: Option<TaskAssignment>,
}

pub struct TaskAssignment {
    /// The task's position in the plan.
    pub position: usize,
    pub copy: String,
    pub branch: LoopBranch,
}

struct Worker<'a, 'b> {
    context: &'a mut LoopContext<'b>,
    assignment: Assignment,
    /// That of the task's copy, once it has been made.
    host_env: HostEnv,
    link: Link,
    log: Log,
    /// What the current iteration has used.
    spent: Spending,
    refusals: u64,
    /// Whether the latest checkpoint is up to date, because no box has run since it was taken.
    is_saved: bool,
    /// Changes whenever the files or the refs of the task's copy do.
    digest: Option<String>,
}

/// Works until the assignment is done or must stop, and tells the coordinator why.
pub fn run(context: &mut LoopContext<'_>, assignment: Assignment, log: &Log, channel: Channel) -> Result<(), Error> {
    let log = match log.reopen() {
        Ok(log) => log,
        Err(error) => return Ok(messages::send(&channel, &Report::Finished { stop: error.into(), is_saved: false })?),
    };
    // A detached loop has left this to its workers.
    sandbox::prepare_limits();
    let mut worker = Worker {
        host_env: context.host_env.clone(),
        is_saved: !context.is_resumed,
        context,
        assignment,
        link: Link::new(channel)?,
        log,
        spent: Spending::default(),
        refusals: 0,
        digest: None,
    };
    let stop = match worker.assignment.task.as_ref().map(|task| task.copy.clone()) {
        Some(copy) => worker.do_task(&copy).unwrap_or_else(|stop| stop),
        None => {
            let Err(stop) = worker.do_whole_plan();
            if !worker.is_saved {
                worker.take_checkpoint();
            }
            stop
        }
    };
    worker.save_progress();
    worker.link.send(&Report::Finished { stop, is_saved: worker.is_saved });
    Ok(())
}

impl Worker<'_, '_> {
    /// Every way of ending, even success, is a [`Stop`], so that `?` can end the work from anywhere.
    fn do_whole_plan(&mut self) -> Result<Infallible, Stop> {
        if self.set_up()? {
            self.take_checkpoint();
        }
        let is_ticked = self.read_plan().is_some_and(|plan| plan.is_ok_and(|plan| plan.checkboxes().are_all_ticked()));
        // Checkboxes that a failed iteration ticked don't finish the work, not even after `--resume`.
        if is_ticked && self.assignment.progress.failures == 0 && self.run_check()? != Some(false) {
            return Err(StopReason::Done.because("every checkbox in the plan was already ticked"));
        }
        self.iterate()
    }

    fn do_task(&mut self, copy: &str) -> Result<Stop, Stop> {
        self.link.ask(Activity::Copying)?;
        // The user may have dropped the copy of a task that was set aside, to have it started afresh.
        if !self.host_env.project().copy(copy).exists() {
            self.assignment.progress = Progress::default();
            self.save_progress();
        }
        let lock = copy::enter(&self.context.shell_config, &mut self.host_env, copy)?;
        self.set_up()?;
        self.start_task()?;
        let Err(stop) = self.iterate();
        if let Some(copy) = self.host_env.copy.as_ref().filter(|_| stop.reason == StopReason::Done) {
            copy.remove(&lock).unwrap_or_else(report::print);
        }
        Ok(stop)
    }

    /// Runs the `[setup]` command, and returns whether there was one to run. A resumed loop does not repeat it: by then
    /// the project holds the agent's code, which must not run with the extra hosts that the set-up is allowed.
    fn set_up(&mut self) -> Result<bool, Stop> {
        let setup = self.context.shell_config.value(|layer| layer.setup.as_ref());
        let setup =
            setup.filter(|_| !self.assignment.progress.is_set_up).map(|(it, _)| (it.run.to_string(), it.allow.clone()));
        if let Some((script, hosts)) = setup.clone() {
            self.link.ask(Activity::SetUp)?;
            self.announce("setup", format!("set-up: {script}"), json!({}));
            let mut step = self.new_step(StepKind::Shell, shell(&script), None);
            step.layer.network.allow.extend(hosts);
            step.request.with_services = false;
            let result = self.run_step(step)?;
            self.link.ask(Activity::Saving)?;
            if let Some(failure) = result.failure() {
                return Err(StopReason::Setup.because(format!("the set-up {failure}; correct [setup]")));
            }
        }
        self.assignment.progress.is_set_up = true;
        self.save_progress();
        Ok(setup.is_some())
    }

    /// Runs `--check`, and returns whether it passed, or `None` if there is none. The output of a failed check is kept
    /// for the next prompt.
    fn run_check(&mut self) -> Result<Option<bool>, Stop> {
        let Some(script) = self.context.settings.check.clone() else { return Ok(None) };
        self.link.ask(Activity::Check)?;
        self.announce("check", format!("check: {script}"), json!({}));
        let step = self.new_step(StepKind::Shell, shell(&script), self.context.settings.iteration_timeout);
        let result = self.run_step(step)?;
        // A check that was interrupted, or ended for its tokens, may exit with 0 without having finished.
        let is_out_of_tokens = self.link.permit.tokens_left.is_some_and(|left| result.spent.tokens >= left.max(1));
        self.link.ask(Activity::Saving)?;
        let (progress, output) = (&mut self.assignment.progress, result.output.text());
        progress.check_failure =
            result.failure().or(is_out_of_tokens.then(|| "ran out of tokens".into())).map(|failure| {
                progress.feedback += &format!(
                    "\n\nThe work is not done yet: the check `{script}` {failure}. The end of its output:\n\n{output}"
                );
                format!(
                    "`{script}` {failure}{}",
                    likely_cause(output).map(|it| format!(" ({})", short_error(it))).unwrap_or_default()
                )
            });
        Ok(Some(progress.check_failure.is_none()))
    }

    fn task(&self) -> Option<&Task> {
        self.context.plan.tasks.get(self.assignment.task.as_ref()?.position)
    }

    /// Reads the plan as the agent has left it. Returns `None` if the loop has no plan.
    fn read_plan(&self) -> Option<Result<Plan, Error>> {
        let mut file = self.context.settings.plan.clone()?;
        if self.task().is_some() {
            file.path = self.host_env.stored_path(&file.path);
        }
        Some(file.read_plan().inspect(|plan| {
            self.link.send(&Report::Plan(plan.checkboxes(), plan.open_titles().into_iter().next()));
        }))
    }

    /// The file with all that the agent prints in the current iteration.
    fn transcript(&self) -> PathBuf {
        let task = self.assignment.task.as_ref().map(|task| format!("{}-", task.copy)).unwrap_or_default();
        let kind = if matches!(self.context.agent.output, Output::Text | Output::Aider) { "txt" } else { "jsonl" };
        self.log.place.transcripts().join(format!("{task}{}.{kind}", self.assignment.iterations + 1))
    }

    fn save_progress(&self) {
        self.link.send(&Report::Progress(self.assignment.progress.clone()));
    }

    /// Prints `text` on standard error, and logs it as `event` together with `fields`.
    fn announce(&self, event: &str, text: String, mut fields: serde_json::Value) {
        report::print(&text);
        fields["text"] = text.into();
        self.task().iter().for_each(|task| fields["task"] = json!(task.id));
        self.log.record(event, fields);
    }
}
