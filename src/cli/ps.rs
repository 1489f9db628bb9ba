//! `ralph-box ps`: asks each running launcher for its status, and prints a table.

use std::time::Duration;

use policy::Span;

use super::{Error, output, outside};
use crate::state::live::{ControlRequest, Live, Reply, Status};

/// Lists the running boxes and loops of every project.
#[derive(clap::Parser)]
#[command(name = "ralph-box ps")]
pub struct Arguments {}

pub fn run(_: &Arguments) -> Result<u8, Error> {
    let all = outside("ps")?.state().live();
    let mut rows = vec![["RUN", "TIME", "MEMORY", "NET-REFUSALS", "FOLDER", "COMMAND"].map(String::from)];
    for live in all.iter().filter(|live| !live.is_step) {
        let Some(Status { project, command, seconds, memory, refusals }) = status(live) else {
            rows.push([&live.run, "-", "-", "-", &live.project, "(suspended)"].map(String::from));
            continue;
        };
        let steps = all.iter().filter(|step| step.is_step && step.run == live.run).filter_map(status);
        let refusals = refusals + steps.map(|step| step.refusals).sum::<u64>();
        rows.push([
            live.run.clone(),
            Span(Duration::from_secs(seconds)).to_string(),
            // This avoids the short form of `--memory`, since `2m` beside a time would read as minutes.
            format!("{}MiB", memory.div_ceil(1 << 20)),
            refusals.to_string(),
            project,
            command.chars().take(60).collect(),
        ]);
    }
    output::print_table(&rows);
    Ok(0)
}

fn status(live: &Live) -> Option<Status> {
    if let Ok(Reply::Status(status)) = live.ask(&ControlRequest::Status) { Some(status) } else { None }
}
