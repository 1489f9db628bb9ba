//! `ralph-box ps`: asks each running launcher for its status, and prints it.

mod watch;

use std::time::Duration;

use policy::Span;
use serde_json::{Value, json};

use super::{Error, output, outside, say};
use crate::config::amounts::Dollars;
use crate::state::State;
use crate::state::live::{ControlRequest, Live, LoopStatus, Reply, Status, WorkerStatus};

/// Lists the running boxes and loops of every project.
#[derive(clap::Parser)]
#[command(name = "ralph-box ps")]
pub struct Arguments {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    /// Show a live table, with the latest output of the chosen worker
    #[arg(long, conflicts_with = "json")]
    watch: bool,
}

/// A run and its status, which is `None` if it is suspended.
type Run = (Live, Option<Status>);

const LOOP_COLUMNS: [&str; 7] = ["LOOP/TASK", "ITER", "TICKS", "TOKENS", "COST", "STATE", "TITLE"];

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let state = outside("ps")?.state();
    match arguments {
        Arguments { watch: true, .. } => watch::run(&state)?,
        Arguments { json: true, .. } => {
            say(json!({"version": 1, "runs": Value::from_iter(ask_all(&state).into_iter().map(as_json))}))
        }
        _ => print_tables(&ask_all(&state)),
    }
    Ok(0)
}

fn ask_all(state: &State) -> Vec<Run> {
    let (steps, runs): (Vec<_>, Vec<_>) = state.live().into_iter().partition(|live| live.is_step);
    let ask = |live: &Live| {
        if let Ok(Reply::Status(status)) = live.ask(&ControlRequest::Status) { Some(*status) } else { None }
    };
    let with_status = |live: Live| {
        let of_steps =
            || steps.iter().filter(|step| step.run == live.run).filter_map(ask).map(|it| it.refusals).sum::<u64>();
        let status = ask(&live).map(|status| Status { refusals: status.refusals + of_steps(), ..status });
        (live, status)
    };
    runs.into_iter().map(with_status).collect()
}

fn as_json((live, status): Run) -> Value {
    let Some(Status { project, command, seconds, memory, refusals, looping, .. }) = status else {
        return json!({"run": live.run, "suspended": true});
    };
    json!({
        "run": live.run, "suspended": false, "folder": project, "command": command, "seconds": seconds, "memory": memory,
        "refusals": refusals, "loop": looping,
    })
}

fn print_tables(runs: &[Run]) {
    let mut rows = vec![["RUN", "TIME", "MEMORY", "NET-REFUSALS", "FOLDER", "COMMAND"].map(String::from)];
    rows.extend(runs.iter().map(|(live, status)| match status {
        None => [&live.run, "-", "-", "-", &live.project, "(suspended)"].map(String::from),
        Some(status) => [
            live.run.clone(),
            Span(Duration::from_secs(status.seconds)).to_string(),
            // This avoids the short form of `--memory`, since `2m` beside a time would read as minutes.
            format!("{}MiB", status.memory.div_ceil(1 << 20)),
            status.refusals.to_string(),
            status.project.clone(),
            status.command.chars().take(60).collect(),
        ],
    }));
    output::print_table(&rows);

    let loops = runs.iter().filter_map(|(live, status)| Some(loop_rows(&live.run, status.as_ref()?.looping.as_ref()?)));
    let rows: Vec<_> =
        [LOOP_COLUMNS.map(String::from)].into_iter().chain(loops.flatten().map(|(cells, _)| cells)).collect();
    if rows.len() > 1 {
        say("");
        output::print_table(&rows);
    }
}

/// Returns a row for the loop and one for each of its tasks, each with the worker that it stands for.
fn loop_rows<'a>(run: &str, status: &'a LoopStatus) -> Vec<([String; 7], Option<&'a WorkerStatus>)> {
    let cost = |cost: Option<f64>| cost.map_or("-".into(), |cost| Dollars(cost).to_string());
    let only = status.workers.first().filter(|worker| worker.task.is_none());
    let whole = [
        short_name(run).into(),
        only.map_or(status.iterations, |worker| worker.iteration).to_string(),
        status.ticked.zip(status.total).map_or("-".into(), |(ticked, total)| format!("{ticked}/{total}")),
        abbreviated(status.tokens),
        cost(status.cost),
        status.state.clone(),
        only.map_or(status.branch.clone(), |worker| worker.title.clone()).unwrap_or_default(),
    ];
    let of_task = |worker: &'a WorkerStatus| {
        let (id, title) = (format!("  {}", worker.task.as_ref()?), worker.title.clone().unwrap_or_default());
        let cells = [
            id,
            worker.iteration.to_string(),
            String::new(),
            abbreviated(worker.tokens),
            cost(worker.cost),
            worker.state.clone(),
            title,
        ];
        Some((cells, Some(worker)))
    };
    [(whole, only)].into_iter().chain(status.workers.iter().filter_map(of_task)).collect()
}

/// The last part of a run's id, which `log` and `stop` take for the whole.
fn short_name(run: &str) -> &str {
    run.rsplit('-').next().unwrap_or(run)
}

fn abbreviated(tokens: u64) -> String {
    match tokens {
        ..10_000 => tokens.to_string(),
        10_000..1_000_000 => format!("{}k", tokens / 1000),
        _ => format!("{:.1}m", tokens as f64 / 1e6),
    }
}
