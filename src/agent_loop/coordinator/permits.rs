//! Enforces the budget, and decides when a worker may begin a turn or a merge.

use std::time::{Duration, Instant};

use super::Coordinator;
use super::handle::WorkerHandle;
use crate::agent_loop::budget::Stop;
use crate::agent_loop::messages::{Activity, Order, Permit};
use crate::agent_loop::state::Spending;

/// The answer to a worker that asks.
pub enum Decision {
    Go,
    Stop(Stop),
    /// With what it waits for, and how long that takes if it is known.
    Wait(&'static str, Option<Duration>),
}

impl Coordinator<'_> {
    /// What the loop has spent, with the boxes that are running.
    pub(super) fn spent(&self) -> Spending {
        self.workers.iter().fold(self.state.spent, |sum, worker| sum.plus(worker.spending))
    }

    pub(super) fn enforce_budget(&mut self) {
        let budget = &self.context.settings.budget;
        let (time, spending) = (budget.check_time(self.clock.time_left(budget)), budget.check_spending(self.spent()));
        time.into_iter().for_each(|stop| self.halt(stop));
        spending.into_iter().for_each(|stop| self.end_turns(stop));
    }

    /// Ends the agents' turns, and begins no more. Finished work is still checked and merged.
    pub(super) fn end_turns(&mut self, stop: Stop) {
        self.stop.get_or_insert(stop);
        for worker in self.workers.iter_mut().filter(|worker| worker.activity == Activity::Turn) {
            worker.activity = Activity::Saving;
            worker.order(&Order::EndTurn);
        }
    }

    /// Answers each worker that need not wait, in the order in which they asked. Returns the time until the next answer
    /// is due, if that is known.
    pub(super) fn grant_permits(&mut self) -> Option<Duration> {
        let mut asking: Vec<usize> = (0..self.workers.len()).collect();
        asking.sort_by_key(|&index| self.workers[index].asking.map(|(_, time)| time));
        let answer = |index: usize| {
            match self.decide(&self.workers[index])? {
                Decision::Wait(_, time) => return time,
                Decision::Stop(stop) => {
                    self.workers[index].order(&Order::Stop(stop.clone()));
                    self.stop.get_or_insert(stop);
                }
                Decision::Go => self.grant(index),
            }
            None
        };
        asking.into_iter().filter_map(answer).min()
    }

    /// Returns `None` if the worker has not asked for anything.
    pub(super) fn decide(&self, worker: &WorkerHandle) -> Option<Decision> {
        let ((activity, not_before), budget) = (worker.asking?, &self.context.settings.budget);
        let under_way = self.workers.iter().filter(|other| other.is_in_iteration).count() as u32;
        let delay = not_before.saturating_duration_since(Instant::now());
        Some(match (activity, self.stop.clone().or(budget.check_iterations(self.state.iterations))) {
            (_, Some(stop)) if self.is_halted => Decision::Stop(stop),
            (Activity::Turn, Some(stop)) => Decision::Stop(stop),
            (Activity::Turn, None) => match self.clock.wait() {
                Some((cause, time)) => Decision::Wait(cause, Some(time)),
                None if !delay.is_zero() => Decision::Wait("after a failure", Some(delay)),
                None if self.state.iterations + under_way >= budget.iterations => {
                    Decision::Wait("no iteration is left", None)
                }
                None if self.share().is_some_and(|share| share <= 0.0) => Decision::Wait("no money is left", None),
                None => Decision::Go,
            },
            (Activity::Merge, _) if self.workers.iter().any(|other| other.is_merging) => {
                Decision::Wait("merge queue", None)
            }
            _ => Decision::Go,
        })
    }

    /// The dollars for one more turn. An agent reports its cost only when its turn ends, so each running turn has a
    /// share set aside for it.
    fn share(&self) -> Option<f64> {
        let reserved: f64 = self.workers.iter().map(|worker| worker.share).sum();
        let left = self.context.settings.budget.cost? - self.state.spent.cost.unwrap_or(0.0) - reserved;
        Some(left / self.workers.iter().filter(|worker| worker.share == 0.0).count().max(1) as f64)
    }

    fn grant(&mut self, index: usize) {
        let (budget, tokens, dollars) = (&self.context.settings.budget, self.spent().tokens, self.share());
        let permit = Permit {
            time_left: self.clock.time_left(budget),
            tokens_left: budget.tokens.map(|max| max.saturating_sub(tokens)),
            dollars,
            token_cost: self
                .state
                .spent
                .cost
                .filter(|_| tokens > 0)
                .map(|cost| cost / self.state.spent.tokens.max(1) as f64),
            allowed: self.allowed.clone(),
            has_reached_model: tokens > 0,
            finished: self.schedule.iter().flat_map(|schedule| schedule.finished.iter().copied()).collect(),
            is_branch_made: self.state.parallel.as_ref().is_some_and(|parallel| parallel.branch.is_made),
        };
        let worker = &mut self.workers[index];
        worker.activity = worker.asking.map_or(worker.activity, |(activity, _)| activity);
        match worker.activity {
            Activity::Turn => (worker.is_in_iteration, worker.share) = (true, dollars.unwrap_or(0.0)),
            Activity::Merge => worker.is_merging = true,
            _ => {}
        }
        worker.order(&Order::Go(permit));
    }
}
