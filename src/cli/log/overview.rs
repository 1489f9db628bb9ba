//! `ralph-box log --list` and `log --report`.

use serde_json::{Value, json};

use crate::agent_loop::rows::{self, LoopReport};
use crate::cli::{Error, output, say};
use crate::resolve::HostEnv;
use crate::state::State;
use crate::state::log::LogLocation;

/// Returns the loop that has worked most recently. A resumed loop keeps its id, so that may not be the last.
pub fn latest_loop(logs: &[LogLocation]) -> Option<&LogLocation> {
    let reports = logs.iter().filter_map(|log| Some((log.report().metadata().ok()?.modified().ok()?, log)));
    reports.max().map(|(_, log)| log).or_else(|| logs.iter().rfind(|log| is_loop(log)))
}

fn is_loop(log: &LogLocation) -> bool {
    log.events(0).next().is_some_and(|event| event["event"] == "loop")
}

pub fn list(host_env: &HostEnv, as_json: bool) {
    let live = host_env.state().live();
    let describe = |log: &LogLocation| {
        let first = log.events(0).next().unwrap_or_default();
        let words = first["command"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let ending = match is_loop(log) {
            _ if live.iter().any(|live| live.run == log.run) => Some("running".into()),
            true => read(log).ok().and_then(|report| report.end).map(|(lines, summary)| {
                let is_done = lines.first().is_some_and(|line| line.starts_with("Done"));
                summary["reason"].as_str().unwrap_or(if is_done { "done" } else { "stopped" }).into()
            }),
            false => log.last_event("exit").map(|exit| match (exit["status"].as_u64(), exit["signal"].as_u64()) {
                (Some(status), _) => format!("exit {status}"),
                (_, Some(signal)) => format!("signal {signal}"),
                _ => "error".into(),
            }),
        };
        let (started, kind) =
            (first["time"].as_str().and_then(|it| it.get(..19)), if is_loop(log) { "loop" } else { "run" });
        [
            log.run.clone(),
            format!("{}Z", started.unwrap_or("-")),
            kind.into(),
            ending.unwrap_or("killed".into()),
            Vec::from_iter(words).join(" "),
        ]
    };
    let runs = host_env.logs().iter().map(describe).collect::<Vec<_>>().into_iter();
    if as_json {
        let object = |[run, started, kind, ending, command]: [String; 5]| json!({"run": run, "started": started, "kind": kind, "ending": ending, "command": command});
        return say(json!({"version": 1, "runs": Value::from_iter(runs.map(object))}));
    }
    let shortened = runs.map(|mut cells| {
        cells[4].truncate(cells[4].floor_char_boundary(60));
        cells
    });
    output::print_table(&Vec::from_iter(
        [["RUN", "STARTED", "KIND", "ENDING", "COMMAND"].map(String::from)].into_iter().chain(shortened),
    ));
}

pub fn report(log: &LogLocation, state: &State, as_json: bool) -> Result<(), Error> {
    let LoopReport { rows, end } = read(log)?;
    let is_running = state.live().iter().any(|live| live.run == log.run);
    if as_json {
        say(
            json!({"version": 1, "run": log.run, "running": is_running, "rows": rows, "summary": end.map(|(_, it)| it)}),
        );
        return Ok(());
    }
    say(format_args!("Loop {}", log.run));
    rows::table(&rows, true).iter().for_each(say);
    match end {
        Some((lines, _)) => lines.iter().for_each(say),
        None if is_running => say("It is still running; to watch it: ralph-box ps --watch"),
        None => say("It was killed, or its machine was turned off; to go on: ralph-box loop --resume"),
    }
    Ok(())
}

fn read(log: &LogLocation) -> Result<LoopReport, Error> {
    match LoopReport::read(log) {
        Err(_) if !is_loop(log) => Err(Error::NoRun(format!("{} is not a loop, so it has no report", log.run))),
        // A loop of the first release has only its summary, in its log.
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
            let events = log.parts().into_iter().flat_map(|part| log.events(part)).filter(|it| it["event"] == "report");
            let lines: Vec<String> = events.filter_map(|event| Some(event["text"].as_str()?.into())).collect();
            Ok(LoopReport { rows: Vec::new(), end: (!lines.is_empty()).then_some((lines, Value::Null)) })
        }
        read => read.map_err(|cause| Error::Io {
            step: format!("read the report of {}", log.run),
            cause,
            fix: "check its permissions",
        }),
    }
}
