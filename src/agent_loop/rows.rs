//! The file from which `ralph-box log --report` prints a loop: a row for each iteration or task, and then the summary.
//! It grows while the loop runs, so that a loop that is still running or was killed has a report too.

use std::io::{self, BufRead, BufReader, Write};
use std::time::Duration;

use policy::Span;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sys::disk;

use super::state::Spending;
use crate::config::amounts::Dollars;
use crate::state::log::{LogLocation, VERSION};

/// The field names are those of `log --report --json`, which docs/record.md documents.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    /// The id of the task, or `None` if the row is for one iteration.
    pub task: Option<String>,
    pub title: Option<String>,
    /// The iteration's number, or the number of iterations that the task has had.
    pub iteration: u32,
    pub seconds: u64,
    #[serde(flatten)]
    pub spent: Spending,
    pub commits: u64,
    /// Whether the check passed, if it ran.
    pub check: Option<bool>,
    pub checkpoint: Option<String>,
    pub outcome: String,
    pub transcript: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The loop was started or resumed. In a parallel loop, a row for each task follows.
    Begin { is_parallel: bool },
    /// A task's row replaces its earlier one.
    Row(Row),
    /// The summary, as text and as the JSON for `--notify`.
    End { lines: Vec<String>, summary: Value },
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    #[serde(flatten)]
    entry: Entry,
}

pub fn append(log: &LogLocation, entry: Entry) -> io::Result<()> {
    // The line break comes first, so that a line that a full disk has cut short spoils no other.
    let line = format!("\n{}", serde_json::to_string(&Line { version: VERSION, entry })?);
    disk::open_file(&log.report(), OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?.write_all(line.as_bytes())
}

#[derive(Default)]
pub struct LoopReport {
    pub rows: Vec<Row>,
    /// The summary's lines and its JSON, unless the loop is running or was killed.
    pub end: Option<(Vec<String>, Value)>,
}

impl LoopReport {
    pub fn read(log: &LogLocation) -> io::Result<Self> {
        let mut report = Self::default();
        for line in BufReader::new(disk::open_file(&log.report(), OFlags::RDONLY)?).split(b'\n') {
            let Ok(Line { version: ..=VERSION, entry }) = serde_json::from_slice(&line?) else { continue };
            match entry {
                Entry::Begin { is_parallel: true } => report = Self::default(),
                Entry::Begin { is_parallel: false } => report.end = None,
                Entry::Row(row) => match report.rows.iter_mut().find(|it| it.task.is_some() && it.task == row.task) {
                    Some(earlier) => *earlier = row,
                    None => report.rows.push(row),
                },
                Entry::End { lines, summary } => report.end = Some((lines, summary)),
            }
        }
        Ok(report)
    }
}

/// Formats rows as a table. A row's title and its transcript, which are long, each get a line beneath it.
pub fn table(rows: &[Row], with_transcripts: bool) -> Vec<String> {
    let has_tasks = rows.iter().any(|row| row.task.is_some());
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let [first, second] = if has_tasks { ["TASK", "ITERATIONS"] } else { ["ITERATION", "CHECKPOINT"] };
    let mut cells = vec![[first, second, "TIME", "TOKENS", "COST", "COMMITS", "CHECK", "OUTCOME"].map(String::from)];
    cells.extend(rows.iter().map(|row| {
        [
            row.task.clone().unwrap_or(row.iteration.to_string()),
            if has_tasks { row.iteration.to_string() } else { or_dash(row.checkpoint.clone()) },
            Span(Duration::from_secs(row.seconds)).to_string(),
            row.spent.tokens.to_string(),
            or_dash(row.spent.cost.map(|cost| Dollars(cost).to_string())),
            row.commits.to_string(),
            or_dash(row.check.map(|has_passed| if has_passed { "passed" } else { "failed" }.into())),
            row.outcome.clone(),
        ]
    }));
    let mut aligned = crate::report::align(&cells).into_iter();
    let mut lines = Vec::from_iter(aligned.next().filter(|_| !rows.is_empty()));
    for (line, row) in aligned.zip(rows) {
        let details = row.title.iter().chain(row.transcript.iter().filter(|_| with_transcripts));
        lines.extend([line].into_iter().chain(details.map(|detail| format!("  {detail}"))));
    }
    lines
}
