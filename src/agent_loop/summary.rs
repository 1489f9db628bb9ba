//! The summary at the end of a loop, which the documentation calls its report. It is printed as text, and given to the
//! `--notify` command as JSON.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::budget::{Stop, StopReason, format_usage};
use super::state::{LoopState, Spending};
use crate::checkpoint::Review;
use crate::copy;
use crate::report::{pluralize, some_of, typed};
use crate::resolve::HostEnv;

const NOTIFY_TIMEOUT: Duration = Duration::from_secs(60);

/// The field names are those of the JSON, which docs/loop.md documents.
#[derive(Serialize)]
pub struct LoopSummary {
    version: u32,
    run: String,
    folder: String,
    reason: StopReason,
    pub status: u8,
    text: String,
    iterations: u32,
    seconds: u64,
    #[serde(flatten)]
    spent: Spending,
    pub commits: u64,
    refusals: u64,
    /// The messages for the most recent distinct refusals, each with the flag that would allow it.
    refused: Vec<String>,
    /// The id of the checkpoint from before the loop.
    checkpoint: Option<String>,
    /// The name of the private copy that the loop worked in.
    copy: Option<String>,
    /// `None` if the project could not be compared with its start.
    pub review: Option<Review>,
    /// How the latest check failed, if it did.
    check_failure: Option<String>,
    /// The guarded files whose changes wait for `ralph-box trust`.
    pub held: Vec<String>,
    /// A parallel loop's branch, once it has a task.
    branch: Option<String>,
    /// The commit at which that loop began.
    start: Option<String>,
    pub set_aside: Vec<SetAside>,
    /// The user's uncommitted files that the branch changes too.
    pub uncommitted: Vec<String>,
}

#[derive(Serialize)]
pub struct SetAside {
    pub task: String,
    pub why: String,
    pub copy: String,
}

impl LoopSummary {
    pub fn new(stop: Stop, state: &LoopState, host_env: &HostEnv, refused: Vec<String>) -> Self {
        let branch = state.parallel.as_ref().map(|parallel| &parallel.branch);
        Self {
            version: 1,
            run: state.run.clone(),
            folder: host_env.folder.display().to_string(),
            copy: host_env.copy.as_ref().map(|copy| copy.name.clone()),
            reason: stop.reason,
            status: stop.status,
            text: stop.text,
            iterations: state.iterations,
            seconds: state.seconds as u64,
            spent: state.spent,
            commits: 0,
            refusals: state.refusals,
            refused,
            checkpoint: state.first_checkpoint.as_ref().map(|first| first.id.clone()),
            review: None,
            check_failure: state.progress.check_failure.as_deref().map(text::tokens::mask),
            held: Vec::new(),
            branch: branch.filter(|branch| branch.is_made).map(|branch| branch.name.clone()),
            start: branch.and_then(|branch| branch.start.clone()),
            set_aside: Vec::new(),
            uncommitted: Vec::new(),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let totals = format_usage(self.seconds, self.spent, self.commits, self.refusals);
        let mut lines = vec![
            format!("{}: {}", if self.reason == StopReason::Done { "Done" } else { "Stopped" }, self.text),
            format!("{}, {totals}", pluralize(self.iterations, "iteration")),
        ];
        // A refused host may be the reason why the work is not done.
        lines.extend(
            self.refused.iter().filter(|_| self.reason != StopReason::Done).map(|notice| format!("  {notice}")),
        );
        lines.extend(self.check_failure.iter().map(|failure| format!("The latest check failed: {failure}")));
        lines.extend(self.set_aside.iter().map(|SetAside { task, why, copy }| {
            format!("Task {task} is set aside, since {why}; to see its work: {}", copy::command("diff", copy))
        }));
        lines.extend(self.review.as_ref().map_or(vec!["The changes could not be listed".into()], Review::lines));
        if !self.held.is_empty() {
            lines.push(format!(
                "Held for your review: {}; to see the changes: ralph-box trust --show",
                some_of(&self.held, 10)
            ));
        }
        lines.extend(self.branch.iter().zip(&self.start).map(|(branch, start)| {
            let branch = typed(branch.as_ref(), "-".as_ref());
            format!("To see the work: git log -p {start:.12}..{branch}; to take it: git merge {branch}")
        }));
        if !self.uncommitted.is_empty() {
            let files = some_of(&self.uncommitted, 5);
            lines.push(format!("Before you merge, commit or stash your own changes to {files}"));
        }
        lines
            .extend((self.refusals > 0).then(|| "To list the refused hosts, each with its flag: ralph-box log".into()));
        let next_steps =
            |id| format!("To see the changes: ralph-box diff {id}; to take them back: ralph-box undo {id}");
        let in_copy =
            self.copy.as_ref().map(|name| format!("The work is in the copy {name}; {}", copy::next_steps(name)));
        lines.extend(in_copy.or(self.checkpoint.as_ref().map(next_steps)));
        lines
    }

    /// Runs the `--notify` command with the summary on its standard input, and kills it if it takes too long.
    pub fn send(&self, mut command: Command) -> io::Result<()> {
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        let (input, report) = (child.stdin.take(), serde_json::to_string(self)? + "\n");
        // Write from a thread, because the command may never read its input. Having a thread would make a later fork
        // unsafe, but no box is started after this.
        std::thread::Builder::new().spawn(move || input.map(|mut input| input.write_all(report.as_bytes())))?;
        let deadline = Instant::now() + NOTIFY_TIMEOUT;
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
