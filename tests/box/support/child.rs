//! A running process and its outcome. Commands and their output are echoed, so that a failed test shows all it did.

use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};

use super::{CANARY, eventually, host};

/// Reads a pipe in the background, so that it can be looked at while the process runs.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                eprint!("{}", String::from_utf8_lossy(&chunk[..length]));
                sink.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    #[track_caller]
    fn finish(self) -> String {
        eventually("the stream's end", || self.reader.is_finished());
        self.text()
    }
}

pub struct Running {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub fn spawn(command: &mut Command) -> Self {
        eprintln!("$ {command:?}");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            stdout: Capture::new(child.stdout.take().unwrap()),
            stderr: Capture::new(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Kills the box's first process, which is the launcher's only child.
    #[track_caller]
    pub fn kill_init(&self) {
        let parent = self.child.id();
        host(&format!("kill -9 $(grep -ls '^PPid:.{parent}$' /proc/[0-9]*/status | cut -d/ -f3)"));
    }

    pub fn send_line(&mut self, line: &str) {
        eprintln!("> {line}");
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) {
        // A closed stream ends the wait early.
        eventually(text, || self.stdout.reader.is_finished() || self.stdout().contains(text));
        assert!(self.stdout().contains(text), "ended without {text:?}");
    }

    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) {
        eventually(text, || self.stderr.text().contains(text));
    }

    /// Waits for a line on standard error that has all of `words`.
    #[track_caller]
    pub fn wait_for_notice(&self, words: &[&str]) {
        eventually(&words.join(", "), || self.stderr().lines().any(|line| has_all(line, words)));
    }

    /// Closes standard input and waits for the end.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let status = self.child.wait().unwrap();
        eprintln!("[{status}]");
        Outcome { status, stdout: self.stdout.finish(), stderr: self.stderr.finish() }
    }
}

fn has_all(line: &str, words: &[&str]) -> bool {
    words.iter().all(|word| line.contains(word))
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{}", self.status);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts that the command itself failed, rather than the launcher (125) or the search for a program (127).
    #[track_caller]
    pub fn fails(self) -> Self {
        let code = self.status.code();
        assert!(!matches!(code, None | Some(0 | 125 | 127)), "{code:?}");
        self
    }

    /// Asserts success, and that standard output is exactly `text` once it is trimmed.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert_eq!(self.stdout.trim(), text);
        self.ok()
    }

    #[track_caller]
    pub fn shows(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} on stdout");
        self
    }

    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        let seen = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(!seen, "{text:?} was printed");
        self
    }

    #[track_caller]
    pub fn leaks_nothing(self) -> Self {
        self.lacks(CANARY)
    }

    /// The lines that the launcher itself printed on standard error.
    pub fn notices(&self) -> Vec<&str> {
        // The command shares the stream, and may be in the middle of a line of its own.
        self.stderr.lines().filter_map(|line| line.get(line.find("ralph-box: ")?..)).collect()
    }

    /// Asserts that exactly one of the launcher's lines has all of `words`.
    #[track_caller]
    pub fn notes(self, words: &[&str]) -> Self {
        let count = self.notices().into_iter().filter(|line| has_all(line, words)).count();
        assert_eq!(count, 1, "notices with {words:?}");
        self
    }

    /// Asserts that at least one of the launcher's lines has all of `words`.
    #[track_caller]
    pub fn mentions(self, words: &[&str]) -> Self {
        assert!(self.notices().iter().any(|line| has_all(line, words)), "no notice with {words:?}");
        self
    }

    /// Asserts that the launcher reported a held change to `path`, and said how to accept it.
    #[track_caller]
    pub fn holds(self, path: &str) -> Self {
        self.mentions(&["held", path, "ralph-box trust"])
    }

    #[track_caller]
    pub fn notes_nothing(self) -> Self {
        assert_eq!(self.notices(), [""; 0]);
        self
    }

    /// Asserts that the launcher refused to run: it exited with 125 and printed one line, which has all of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) -> Self {
        assert_eq!(self.stdout, "");
        assert_eq!(self.stderr.lines().count(), 1, "lines on stderr");
        self.exits(125).notes(words)
    }
}
