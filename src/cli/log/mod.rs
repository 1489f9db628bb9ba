//! `ralph-box log`: prints or follows a run's log.

mod overview;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::time::Duration;

use serde_json::{Map, Value};

use super::{Error, output, outside, run_matches};
use crate::report::{self, printable};
use crate::state::log::{LogLocation, VERSION};
use crate::state::{self, State};

/// Prints the log of a run or the report of a loop, or lists the runs.
#[derive(clap::Parser)]
#[command(name = "ralph-box log")]
pub struct Arguments {
    /// The run's id, or its start or last part [default: this project's latest run]
    run: Option<String>,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Also print each connection and request that was allowed
    #[arg(short, long)]
    verbose: bool,
    /// Print JSON; for a log, every line as it is stored
    #[arg(long)]
    json: bool,
    /// List this project's runs
    #[arg(long, conflicts_with_all = ["run", "follow", "report"])]
    list: bool,
    /// Print a loop's report [default: that of this project's latest loop]
    #[arg(long, conflicts_with = "follow")]
    report: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8, Error> {
    let host_env = outside("log")?;
    let state = host_env.state();
    if arguments.list {
        overview::list(&host_env, arguments.json);
        return Ok(0);
    }
    let place = match &arguments.run {
        Some(name) => {
            state.logs().into_iter().rfind(|log| run_matches(&log.run, name)).ok_or(format!("no run is called {name}"))
        }
        None => {
            let (logs, live) = (host_env.logs(), state.live());
            let running = logs.iter().rfind(|log| arguments.follow && live.iter().any(|live| live.run == log.run));
            let (latest, latest_loop) = (running.or(logs.last()), overview::latest_loop(&logs));
            if let Some(earlier) = latest_loop.filter(|it| !arguments.report && !arguments.json && Some(*it) != latest)
            {
                report::print(format_args!(
                    "this is not the latest loop, {}; for that: ralph-box log --report",
                    earlier.run
                ));
            }
            match arguments.report {
                true => latest_loop.cloned().ok_or("this project has no log of a loop".to_owned()),
                false => latest.cloned().ok_or("this project has no log".to_owned()),
            }
        }
    };
    let place = place.map_err(Error::NoRun)?;
    if arguments.report { overview::report(&place, &state, arguments.json) } else { print(&place, &state, arguments) }
        .map(|()| 0)
}

fn print(place: &LogLocation, state: &State, arguments: &Arguments) -> Result<(), Error> {
    let (mut number, mut line) = (0, Vec::new());
    let read_error =
        |cause| Error::Io { step: format!("read the log of {}", place.run), cause, fix: "check its permissions" };
    let mut reader = BufReader::new(File::open(place.part(0)).map_err(read_error)?);
    loop {
        // Check both before reading. If the run has ended or moved on to another part by now, the read below gets all
        // that it wrote to this one.
        let is_running = arguments.follow && state.live().iter().any(|live| live.run == place.run);
        let next = place.parts().into_iter().find(|&later| later > number);
        while reader.read_until(b'\n', &mut line).map_err(read_error)? > 0 && line.ends_with(b"\n") {
            // A line that a full disk cut short is skipped.
            if let Ok(fields) = serde_json::from_slice::<Map<String, Value>>(&line) {
                if let Some(version) =
                    fields.get("version").and_then(Value::as_u64).filter(|&version| version > VERSION.into())
                {
                    return Err(state::Error::Newer {
                        path: place.part(number),
                        version: version.try_into().unwrap_or(u32::MAX),
                    }
                    .into());
                }
                let lines = if arguments.json {
                    vec![String::from_utf8_lossy(line.trim_ascii_end()).into_owned()]
                } else if is_routine(&fields) && !arguments.verbose {
                    Vec::new()
                } else {
                    describe(fields)
                };
                if !lines.iter().all(|line| output::write(format_args!("{}\n", printable(line)))) {
                    return Ok(());
                }
            }
            line.clear();
        }
        match next {
            Some(later) => match File::open(place.part(later)) {
                // The part was deleted by log rotation while we waited for a slow reader. Look for the next one.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && !place.parts().contains(&later) => {}
                opened => {
                    if later > number + 1 {
                        report::print("lines are missing here: a log keeps only its first part and its latest ones");
                    }
                    (number, reader) = (later, BufReader::new(opened.map_err(read_error)?));
                    line.clear();
                }
            },
            None if is_running => std::thread::sleep(Duration::from_millis(100)),
            None => return Ok(()),
        }
    }
}

/// Whether the event is about a connection that was allowed. A night's work has thousands.
fn is_routine(fields: &Map<String, Value>) -> bool {
    let text = |key: &str| fields.get(key).and_then(Value::as_str);
    matches!((text("event"), text("verdict")), (Some("closed" | "request"), _) | (Some("connection"), Some("allowed")))
}

/// Formats one event as its time, its name, and either its text or its non-empty fields. The policy is long, so only
/// `--json` prints it.
fn describe(mut fields: Map<String, Value>) -> Vec<String> {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            items.iter().map(|item| item.as_str().map_or(item.to_string(), Into::into)).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    };
    let [time, event, ..] = ["time", "event", "version", "policy"]
        .map(|key| fields.shift_remove(key).as_ref().map(text).unwrap_or_default());
    let head = format!("{}Z {event:10}", time.get(..19).unwrap_or(&time));
    if let Some(Value::String(text)) = fields.get("text") {
        // Repeat the prefix on each line, so that a box's output can't imitate another event.
        let lines = text.strip_suffix('\n').unwrap_or(text).split('\n');
        let task = fields.get("task").and_then(Value::as_str).map(|id| format!("[{id}] ")).unwrap_or_default();
        return lines.map(|line| format!("{head}  {task}{line}")).collect();
    }
    let rest = fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key, text(value)));
    let rest: String =
        rest.filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("  {key}={value}")).collect();
    vec![head + &rest]
}
