//! Splits a box's output into lines and makes them safe to show. Memory use is bounded, however much the box prints.

use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};

use text::tokens;

use crate::report;

/// A line that starts with `{` may be a JSON event. It can be parsed only as a whole, and may contain an entire file.
const MAX_EVENT_BYTES: usize = 4 << 20;
/// Any other line is passed on in pieces once it is longer than this.
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct LineSplitter {
    buffer: Vec<u8>,
    /// Whether the current line was too long, so that its start has been passed on already.
    is_cut: bool,
}

impl LineSplitter {
    /// Calls `on_line` with each line, and with whether it is a whole line or only a piece of one. An empty `bytes`
    /// means the end of the stream.
    pub fn feed(&mut self, bytes: &[u8], mut on_line: impl FnMut(&str, bool)) {
        let last = (bytes.is_empty() && !self.buffer.is_empty()).then_some(b"\n".as_slice());
        for piece in bytes.split_inclusive(|&byte| byte == b'\n').chain(last) {
            let is_complete = piece.ends_with(b"\n");
            self.buffer.extend_from_slice(piece);
            let limit = if self.buffer.starts_with(b"{") && !self.is_cut { MAX_EVENT_BYTES } else { MAX_LINE_BYTES };
            if is_complete || self.buffer.len() > limit {
                on_line(
                    String::from_utf8_lossy(&self.buffer).trim_end_matches(['\r', '\n']),
                    is_complete && !self.is_cut,
                );
                self.buffer.clear();
                self.is_cut = !is_complete;
            }
        }
    }
}

/// Another process's standard output or standard error.
pub struct OutputPipe {
    pipe: Option<PipeReader>,
    lines: LineSplitter,
}

impl OutputPipe {
    pub fn new(pipe: PipeReader) -> Self {
        Self { pipe: Some(pipe), lines: LineSplitter::default() }
    }

    /// Returns `None` once the stream has ended.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().map(AsFd::as_fd)
    }

    /// Reads once, and passes each completed line to `on_line`. It closes the pipe at the end of the stream.
    pub fn read(&mut self, on_line: impl FnMut(&str, bool)) {
        let mut bytes = [0; 1 << 16];
        let length = self.pipe.as_mut().and_then(|pipe| pipe.read(&mut bytes).ok()).unwrap_or(0);
        self.pipe.take_if(|_| length == 0);
        self.lines.feed(&bytes[..length], on_line);
    }
}

/// Keeps the last 16 KiB of the text that is pushed to it.
#[derive(Default)]
pub struct Tail(String);

impl Tail {
    const MAX_BYTES: usize = 16 << 10;

    pub fn push(&mut self, text: &str) {
        self.0.push_str(tail_of(text));
        if self.0.len() > 4 * Self::MAX_BYTES {
            self.0 = self.text().to_owned();
        }
    }

    pub fn text(&self) -> &str {
        tail_of(&self.0)
    }
}

fn tail_of(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(Tail::MAX_BYTES))..]
}

/// Shortens an agent's error message to one line for the user, and masks anything in it that looks like a token.
pub fn short_error(text: &str) -> String {
    tokens::mask(text.lines().next().unwrap_or_default()).chars().take(200).collect()
}

/// Picks the line of a failed check's output that most likely says why. Node's tools end with a stack trace.
pub fn likely_cause(output: &str) -> Option<&str> {
    let lines = || output.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("at "));
    let names_failure = |line: &&str| ["error", "fail"].iter().any(|word| line.to_lowercase().contains(word));
    lines().rfind(names_failure).or(lines().next_back())
}

/// Removes escape sequences, control characters other than tab, and characters that change the direction of text.
pub fn strip_controls(line: &str) -> std::borrow::Cow<'_, str> {
    let is_shown = |letter: &char| !report::is_control(*letter) || *letter == '\t';
    if line.chars().all(|letter| is_shown(&letter)) {
        return line.into();
    }
    anstream::adapter::strip_str(line).flat_map(str::chars).filter(is_shown).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_trace_is_not_the_cause_of_a_failure() {
        let node = "a.js:1\nSyntaxError: bad\n    at wrap (node:errors:1)\n\nNode.js v20.20.2\n";
        assert_eq!(likely_cause(node), Some("SyntaxError: bad"));
        assert_eq!(likely_cause("one\nexpected 2, got 3\n\n"), Some("expected 2, got 3"));
    }

    #[test]
    fn the_end_of_a_line_that_was_too_long_is_not_a_line() {
        let (mut lines, mut seen) = (LineSplitter::default(), Vec::new());
        for bytes in [&b"a\r\nb"[..], &vec![b'x'; MAX_LINE_BYTES], b"DONE\nlast", b""] {
            lines.feed(bytes, |line, is_whole| seen.push((line.chars().take(4).collect::<String>(), is_whole)));
        }
        let expected = [("a", true), ("bxxx", false), ("DONE", false), ("last", true)];
        assert_eq!(seen, expected.map(|(line, is_whole)| (line.to_owned(), is_whole)));
        assert_eq!(strip_controls("\x1b[31mred\x1b]0;title\x07\u{9b}\r\tend"), "red\tend");
        assert_eq!(strip_controls("rm \u{202e}txt.\u{2066}exe \u{5d0}"), "rm txt.exe \u{5d0}");
    }
}
