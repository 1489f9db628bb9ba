//! Takes a step's output to where it is needed: the parser, the user, the log and the agent's transcript.

use std::fs::File;
use std::io::{self, Write};

use rustix::fs::OFlags;
use sandbox::ExitStatus;
use serde_json::json;
use sys::disk;

use super::Worker;
use super::steps::StepKind;
use crate::agent_loop::lines::{OutputPipe, Tail, strip_controls};
use crate::agent_loop::output::Turn;
use crate::config::agent::Output;
use crate::state::log::Log;

/// How much of one step's output is written to the log.
const MAX_LOGGED_BYTES: usize = 1 << 20;
const MAX_TRANSCRIPT_BYTES: usize = 8 << 20;
const LEFT_OUT: &str = "(the rest of this box's output is left out)";

pub struct Recorder {
    pub turn: Turn,
    output: Tail,
    format: Output,
    is_shown: bool,
    task: Option<String>,
    logged: usize,
    /// With the number of bytes that it has got.
    transcript: Option<(File, usize)>,
}

impl Recorder {
    pub fn new(worker: &Worker<'_, '_>, kind: StepKind) -> Self {
        // The turn goes on without a transcript. The log has said so if the disk is full.
        let open = || {
            project::records::make_folder(&worker.log.place.transcripts()).ok()?;
            disk::open_file(&worker.transcript(), OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND).ok()
        };
        Self {
            turn: Turn::default(),
            output: Tail::default(),
            format: if kind == StepKind::Agent { worker.context.agent.output } else { Output::Text },
            is_shown: kind != StepKind::Git,
            task: worker.task().map(|task| task.id.clone()),
            logged: 0,
            transcript: (kind == StepKind::Agent).then(open).flatten().map(|file| (file, 0)),
        }
    }

    pub fn read(&mut self, pipe: &mut OutputPipe, is_stderr: bool, log: &Log) {
        let (mut shown, mut whole) = (String::new(), String::new());
        pipe.read(|line, is_whole| {
            if self.transcript.is_some() && !is_stderr {
                whole.extend([&strip_controls(line), "\n"]);
            }
            let text = if is_stderr { Some(line.into()) } else { self.turn.read(self.format, line, is_whole) };
            text.iter().flat_map(|text| text.split('\n')).for_each(|line| shown.extend([&strip_controls(line), "\n"]));
        });
        self.output.push(&shown);
        if let Some((file, written)) = &mut self.transcript {
            *written += whole.len();
            let is_full = *written > MAX_TRANSCRIPT_BYTES;
            let text = if is_full { format!("{LEFT_OUT}\n") } else { log.masked(&whole) };
            if file.write_all(text.as_bytes()).is_err() || is_full {
                self.transcript = None;
            }
        }
        if self.is_shown {
            // Both are pipes to the coordinator.
            let _ = if is_stderr {
                io::stderr().write_all(shown.as_bytes())
            } else {
                io::stdout().write_all(shown.as_bytes())
            };
        }
        for line in shown.lines().filter(|line| !line.is_empty()) {
            if self.logged > MAX_LOGGED_BYTES {
                return;
            }
            // Even a short line takes about 100 bytes as a log record, and the log truncates a long one.
            self.logged += line.len().clamp(100, 4096);
            let mut fields = json!({"text": if self.logged > MAX_LOGGED_BYTES { LEFT_OUT } else { line }});
            self.task.iter().for_each(|task| fields["task"] = json!(task));
            log.record("output", fields);
        }
    }

    /// Returns the turn, and the last part of the output.
    pub fn finish(mut self, ending: ExitStatus) -> (Turn, Tail) {
        self.turn.end(self.format, ending);
        (self.turn, self.output)
    }
}
