//! Keeps the state of a parallel loop's tasks, and chooses the next one.

use std::collections::{BTreeMap, BTreeSet};

use project::checkpoint::copy::loop_branch::{BranchAction, OpenedBranch};

use crate::agent_loop::budget::{Stop, StopReason};
use crate::agent_loop::plan::{Order, Plan, Task};
use crate::agent_loop::rows::Row;
use crate::agent_loop::settings::ParallelSettings;
use crate::agent_loop::state::{ParallelState, TaskState};
use crate::agent_loop::{Error, LoopContext, branch};
use crate::report::{self, pluralize};

/// Tasks are given by their positions in the plan.
pub struct Schedule {
    pub jobs: u32,
    order: Order,
    /// The tasks that this loop is to merge or has merged, the most urgent first.
    pub own: Vec<usize>,
    /// The tasks that are ticked or merged.
    pub finished: BTreeSet<usize>,
    /// The tasks that have had a worker since the loop was started or resumed.
    started: BTreeSet<usize>,
    /// With the reason for each.
    pub set_aside: BTreeMap<usize, String>,
}

impl Schedule {
    /// Opens the branch, and brings `state` in line with it and with the plan.
    pub fn open(context: &mut LoopContext<'_>, state: &mut ParallelState, run: &str) -> Result<Self, Error> {
        let (Some(file), Some(ParallelSettings { jobs, branch, shard })) =
            (&context.settings.plan, &context.settings.parallel)
        else {
            return Err(Error::NeedsPlan);
        };
        let (plan, order) = (&context.plan, Order::of(&context.plan).map_err(|problem| file.unusable(problem))?);
        match branch {
            _ if state.branch.start.is_none() => state.branch.name = branch.clone().unwrap_or(format!("ralph/{run}")),
            Some(name) if *name != state.branch.name => return Err(Error::OtherBranch(state.branch.name.clone())),
            _ => {}
        }
        let offered = state.tasks.values().filter_map(|task| task.progress.merging.offered.clone()).collect();
        let action = BranchAction::Open { plan: context.plan_in_project().as_deref().map(Into::into), offered };
        let opened: OpenedBranch = branch::ask(context, &state.branch, action)?;
        if !opened.uncommitted.is_empty() {
            let files = report::some_of(&opened.uncommitted, 3);
            report::print(format_args!(
                "the tasks start from a commit, so they lack your uncommitted changes to {files}"
            ));
        }
        if opened.plan.is_none() {
            report::print("git does not track the plan, so it will stay unticked; the report lists what is merged");
        }
        state.branch.start.get_or_insert(opened.tip);
        for task in state.tasks.values_mut() {
            if task.progress.merging.offered.take().is_some_and(|commit| opened.merged.contains(&commit)) {
                (task.is_merged, task.row.outcome, state.branch.is_made) = (true, "merged".into(), true);
                (task.row.iteration, task.row.check) =
                    (task.row.iteration + 1, context.settings.check.as_ref().map(|_| true));
            }
            // A task that was set aside gets another chance.
            (task.progress.failures, task.progress.stalls, task.progress.merging.rejections) = (0, 0, 0);
        }

        // An earlier loop may have merged tasks onto the same branch.
        let on_branch =
            opened.plan.clone().and_then(|bytes| Plan::parse(bytes).ok()).filter(|_| opened.has_own_commits);
        let is_merged = |task: &Task| state.tasks.get(&task.key).is_some_and(|it| it.is_merged);
        let is_finished = |task: &Task| {
            task.is_ticked()
                || is_merged(task)
                || on_branch.iter().any(|it| it.find(&task.key).is_some_and(Task::is_ticked))
        };
        let finished: BTreeSet<usize> = (0..plan.tasks.len()).filter(|&it| is_finished(&plan.tasks[it])).collect();
        let share = shard.map_or(vec![true; plan.tasks.len()], |shard| order.share(shard));
        let is_own = |it: &usize| is_merged(&plan.tasks[*it]) || (share[*it] && !finished.contains(it));
        let own: Vec<usize> = order.by_priority.iter().copied().filter(is_own).collect();
        for task in own.iter().map(|&position| &plan.tasks[position]) {
            context.agent.check_prompt(&[&context.prompt, context.task_prompt(task).as_bytes()].concat())?;
            let (copy, outcome) = (copy_name(task, run, state), "not started".into());
            let saved = state.tasks.entry(task.key.clone());
            let row = &mut saved
                .or_insert(TaskState { copy, row: Row { outcome, ..Row::default() }, ..TaskState::default() })
                .row;
            (row.task, row.title) = (Some(task.id.clone()), Some(task.title.clone()));
        }
        let jobs = *jobs;
        // Ticks on neighbouring lines would make the branches of two shards conflict.
        context.fixed_plan = opened.plan.filter(|_| plan.is_markdown && shard.is_some_and(|shard| shard.count > 1));
        context.settings.allow_for_tasks(&context.agent_config, own.len());
        Ok(Self { jobs, order, own, finished, started: BTreeSet::new(), set_aside: BTreeMap::new() })
    }

    pub fn merged(&self) -> usize {
        self.own.iter().filter(|task| self.finished.contains(task)).count()
    }

    /// Returns the most urgent task that can start now.
    pub fn next(&self) -> Option<usize> {
        self.unstarted().find(|&task| self.blockers(task).next().is_none())
    }

    pub fn note_start(&mut self, task: usize) {
        self.started.insert(task);
    }

    pub fn unstarted(&self) -> impl Iterator<Item = usize> {
        self.own.iter().copied().filter(|task| !self.finished.contains(task) && !self.started.contains(task))
    }

    /// The unfinished tasks that `task` waits for.
    pub fn blockers(&self, task: usize) -> impl Iterator<Item = usize> {
        self.order.needs[task].iter().copied().filter(|needed| !self.finished.contains(needed))
    }

    /// Says how the loop has ended, once no worker is left. `stop` is the reason why it started no more.
    pub fn outcome(&self, stop: Option<Stop>, branch: &str) -> Stop {
        let (merged, total) = (self.merged(), pluralize(self.own.len() as u64, "task"));
        match stop {
            _ if self.own.is_empty() => StopReason::Done.because("the plan has no open task for this loop"),
            _ if merged == self.own.len() => {
                StopReason::Done.because(format!("{merged} of {total} merged onto {branch}"))
            }
            Some(stop) => stop,
            None => StopReason::Failing.because(format!(
                "{merged} of {total} merged, and {} set aside; to try again: --resume",
                self.set_aside.len()
            )),
        }
    }
}

/// Chooses a name that no other task of this or another loop has.
fn copy_name(task: &Task, run: &str, state: &ParallelState) -> String {
    let id: String = task.id.chars().filter(|it| it.is_ascii_alphanumeric() || "-_".contains(*it)).take(14).collect();
    let name = format!("task-{id}-{}", run.get(4..15).unwrap_or(run));
    let is_free = |name: &String| state.tasks.values().all(|other| !other.copy.eq_ignore_ascii_case(name));
    [name.clone()].into_iter().chain((2..).map(|number| format!("{name}-{number}"))).find(is_free).unwrap_or(name)
}
