//! Writes a subcommand's results to standard output. A reader that stops early, as `head` does, is no error. Any other
//! failure, such as a full disk, is kept, and ends the subcommand with an error.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::sync::{Mutex, PoisonError};

use super::Error;
use crate::report;

static FAILURE: Mutex<Option<io::Error>> = Mutex::new(None);

/// Prints a line, with control characters escaped.
pub fn say(line: impl std::fmt::Display) {
    write(format_args!("{}\n", report::printable(&line.to_string())));
}

/// Prints text as it is, and returns whether that worked.
pub fn write(text: impl std::fmt::Display) -> bool {
    let mut out = io::stdout().lock();
    keep_failure(write!(out, "{text}").and_then(|()| out.flush()))
}

/// Prints a patch. A pipe gets the exact bytes. On a terminal, control characters are escaped, because a box wrote the
/// text and could otherwise control the terminal.
pub fn print_patch(patch: &mut dyn BufRead) {
    let mut out = io::stdout().lock();
    let mut print = || {
        if !out.is_terminal() {
            return io::copy(patch, &mut out).and_then(|_| out.flush());
        }
        let mut line = Vec::new();
        while (&mut *patch).take(1 << 20).read_until(b'\n', &mut line)? > 0 {
            let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line));
            writeln!(out, "{}", text.split('\t').map(report::printable).collect::<Vec<_>>().join("\t"))?;
            line.clear();
        }
        Ok(())
    };
    keep_failure(print());
}

/// Prints rows with their columns aligned.
pub fn print_table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) {
    report::align(rows).iter().for_each(say);
}

/// Fails if some output could not be written.
pub fn check() -> Result<(), Error> {
    let failure = FAILURE.lock().unwrap_or_else(PoisonError::into_inner).take();
    failure.map_or(Ok(()), |cause| {
        Err(Error::Io { step: "write the output".into(), cause, fix: "send it somewhere else" })
    })
}

fn keep_failure(outcome: io::Result<()>) -> bool {
    let is_ok = outcome.is_ok();
    if let Some(cause) = outcome.err().filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
        FAILURE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
    }
    is_ok
}
