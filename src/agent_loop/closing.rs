//! The report that ends a loop, for a person and for `--notify`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use globset::{GlobBuilder, GlobSet};
use serde::Serialize;

use super::budget::{Counters, Reason, Stop, counted, figures};
use crate::checkpoint::ChangeSummary;
use crate::report;

const PATTERNS: &str = include_str!("../../profiles/review.toml");
/// Of each kind. `diff` has them all.
const MOST_PRINTED: usize = 10;
const NOTIFY_TIME: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub struct Report {
    version: u32,
    run: String,
    folder: String,
    reason: Reason,
    pub status: u8,
    text: String,
    iterations: u32,
    seconds: u64,
    tokens: u64,
    cost: Option<f64>,
    commits: u64,
    refusals: u64,
    /// The latest different ones, each with what would allow it.
    refused: Vec<String>,
    checkpoint: Option<String>,
    /// `None` if the project could not be compared with its start.
    review: Option<Review>,
}

#[derive(Serialize)]
struct Review {
    changed: usize,
    lockfiles: Vec<String>,
    ci: Vec<String>,
    instructions: Vec<String>,
    deleted: Vec<String>,
    deleted_secrets: Vec<String>,
    rewritten_branches: Vec<String>,
    deleted_branches: Vec<String>,
    tokens: Vec<String>,
}

impl Review {
    fn new(changes: ChangeSummary, tokens: Vec<String>, deleted_secrets: Vec<String>) -> Self {
        let patterns: BTreeMap<String, Vec<String>> = toml::from_str(PATTERNS).unwrap_or_default();
        let of_kind = |kind: &str| -> Vec<String> {
            let glob = |pattern| GlobBuilder::new(&format!("**/{pattern}")).literal_separator(true).build();
            let set = GlobSet::new(patterns.get(kind).into_iter().flatten().flat_map(glob)).unwrap_or_default();
            changes.changed.iter().chain(&changes.deleted).filter(|path| set.is_match(path)).cloned().collect()
        };
        Self {
            changed: changes.changed.len() + changes.deleted.len(),
            lockfiles: of_kind("lockfiles"),
            ci: of_kind("ci"),
            instructions: of_kind("instructions"),
            deleted: changes.deleted,
            deleted_secrets,
            rewritten_branches: changes.rewritten_branches,
            deleted_branches: changes.deleted_branches,
            tokens,
        }
    }

    fn lines(&self) -> Vec<String> {
        let kinds = [
            ("lockfiles", &self.lockfiles),
            ("CI", &self.ci),
            ("agent instructions", &self.instructions),
            ("deleted files", &self.deleted),
            ("deleted secrets, which `undo` can't bring back", &self.deleted_secrets),
            ("rewritten branches", &self.rewritten_branches),
            ("deleted branches", &self.deleted_branches),
            ("token-shaped text in", &self.tokens),
        ];
        let line = |(kind, names): (&str, &Vec<String>)| format!("  {kind}: {}", report::some_of(names, MOST_PRINTED));
        let listed: Vec<String> = kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(line).collect();
        let head = format!(
            "{} changed{}",
            counted(self.changed as u64, "file"),
            if listed.is_empty() { "" } else { "; to review:" }
        );
        [head].into_iter().chain(listed).collect()
    }
}

impl Report {
    /// `found` is what has changed since the start, and the files that gained token-shaped text.
    pub fn new(
        stop: Stop,
        used: &Counters,
        folder: String,
        refused: Vec<String>,
        found: Option<(ChangeSummary, Vec<String>)>,
        lost: Vec<String>,
    ) -> Self {
        Self {
            version: 1,
            run: used.run.clone(),
            folder,
            reason: stop.reason,
            status: stop.status,
            text: stop.text,
            iterations: used.iterations,
            seconds: used.seconds as u64,
            tokens: used.tokens,
            cost: used.cost,
            commits: found.as_ref().map_or(0, |(changes, _)| changes.commits),
            refusals: used.refusals,
            refused,
            checkpoint: used.first.as_ref().map(|first| first.id.clone()),
            review: found.map(|(changes, tokens)| Review::new(changes, tokens, lost)),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let figures = figures(Duration::from_secs(self.seconds), self.tokens, self.cost, self.commits, self.refusals);
        let mut lines = vec![
            format!("{}: {}", if self.reason == Reason::Done { "Done" } else { "Stopped" }, self.text),
            format!("{}, {figures}", counted(self.iterations, "iteration")),
        ];
        // They may be why the work is not done.
        lines.extend(self.refused.iter().filter(|_| self.reason != Reason::Done).map(|notice| format!("  {notice}")));
        lines.extend(self.review.as_ref().map_or(vec!["The changes could not be listed".into()], Review::lines));
        lines
            .extend((self.refusals > 0).then(|| "To list the refused hosts, each with its flag: ralph-box log".into()));
        let ways = |id| format!("To see the changes: ralph-box diff {id}; to take them back: ralph-box undo {id}");
        lines.extend(self.checkpoint.as_ref().map(ways));
        lines
    }

    pub fn send(&self, mut command: Command) -> io::Result<()> {
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        let (input, report) = (child.stdin.take(), serde_json::to_string(self)? + "\n");
        // It need not read it. No box is started after this, so a thread does no harm.
        std::thread::Builder::new().spawn(move || input.map(|mut input| input.write_all(report.as_bytes())))?;
        let deadline = Instant::now() + NOTIFY_TIME;
        while Instant::now() < deadline {
            match child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(io::Error::other(status.to_string())),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        child.kill().and_then(|()| child.wait()).and(Err(io::ErrorKind::TimedOut.into()))
    }
}
