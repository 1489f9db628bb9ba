//! Describes a running loop for `ralph-box ps`.

use super::Coordinator;
use super::clock::rounded_up;
use super::handle::WorkerHandle;
use super::permits::Decision;
use crate::report::pluralize;
use crate::state::live::{LoopStatus, Status, WorkerStatus};

impl Coordinator<'_> {
    pub(super) fn status(&self) -> Status {
        let ticks = match &self.schedule {
            Some(schedule) => Some((schedule.merged(), schedule.own.len())),
            None => self.plan.as_ref().map(|(checkboxes, _)| (checkboxes.ticked, checkboxes.total)),
        };
        let workers: Vec<WorkerStatus> = self.workers.iter().map(|worker| self.worker_status(worker)).collect();
        let state = match (&self.schedule, workers.first(), self.clock.wait()) {
            _ if self.is_halted || workers.is_empty() => "ending".into(),
            _ if self.stop.is_some() => "ending after this iteration".into(),
            (_, _, Some((cause, time))) => format!("waiting {}: {cause}", rounded_up(time)),
            (Some(schedule), ..) if schedule.set_aside.is_empty() => pluralize(workers.len() as u64, "worker"),
            (Some(schedule), ..) => {
                format!("{}, {} set aside", pluralize(workers.len() as u64, "worker"), schedule.set_aside.len())
            }
            (None, worker, None) => worker.map(|worker| worker.state.clone()).unwrap_or_default(),
        };
        let looping = LoopStatus {
            iterations: self.state.iterations,
            ticked: ticks.map(|(ticked, _)| ticked),
            total: ticks.map(|(_, total)| total),
            tokens: self.spent().tokens,
            cost: self.spent().cost,
            branch: self.state.parallel.as_ref().map(|parallel| parallel.branch.name.clone()),
            state,
            workers,
        };
        Status { looping: Some(looping), ..self.run_log.status(self.traffic.refusals) }
    }

    fn worker_status(&self, worker: &WorkerHandle) -> WorkerStatus {
        let task = worker.task.and_then(|position| self.context.plan.tasks.get(position));
        let saved = task.and_then(|task| self.state.parallel.as_ref()?.tasks.get(&task.key));
        let (iterations, spent) =
            saved.map_or((self.state.iterations, self.state.spent), |it| (it.row.iteration, it.row.spent));
        WorkerStatus {
            task: task.map(|task| task.id.clone()),
            title: task.map(|task| task.title.clone()).or_else(|| self.plan.as_ref()?.1.clone()),
            iteration: iterations + 1,
            tokens: spent.plus(worker.spending).tokens,
            cost: spent.plus(worker.spending).cost,
            state: match self.decide(worker) {
                Some(Decision::Wait(cause, Some(time))) => format!("waiting {}: {cause}", rounded_up(time)),
                Some(Decision::Wait(cause, None)) => format!("waiting: {cause}"),
                _ => worker.activity.describe().into(),
            },
            output: worker.output.iter().map(|line| self.run_log.log.masked(line)).collect(),
        }
    }
}
