//! Prints the launcher's own messages, at the level of detail that the flags ask for.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

pub use text::report::{Level, is_control, print, printable, some_of, typed};

/// The limit on the lines that can wait while the screen is busy or the reader has stalled.
const BACKLOG: usize = 1000;

/// The level that the flags ask for. It applies to the lines that come before a run has its [`Reporter`].
pub static LEVEL: OnceLock<Level> = OnceLock::new();

/// Prints `tracing`'s events on standard error, if `RALPH_BOX_LOG` names a level such as `debug`.
pub fn start_diagnostics() {
    let Some(level) = std::env::var("RALPH_BOX_LOG").ok().filter(|level| !level.is_empty()) else { return };
    match level.parse::<tracing::level_filters::LevelFilter>() {
        Ok(level) => {
            let format = tracing_subscriber::fmt().with_timer(tracing_subscriber::fmt::time::uptime());
            format.with_max_level(level).with_writer(io::stderr).init();
        }
        Err(_) => print("RALPH_BOX_LOG is ignored; set it to error, warn, info, debug or trace"),
    }
}

fn is_quiet() -> bool {
    LEVEL.get().is_some_and(|&level| level < Level::Notice)
}

/// Writes one line now, unless the user asked for quiet.
pub fn notice(message: impl Display) {
    if !is_quiet() {
        print(message);
    }
}

/// A line that a terminal shows while the user waits. It erases itself when it is dropped.
#[derive(Default)]
pub struct StatusLine {
    is_shown: bool,
}

impl StatusLine {
    /// Moves to the start of the line, and erases it.
    const ERASE: &str = "\r\x1b[K";

    pub fn show(&mut self, message: impl Display) {
        if io::stderr().is_terminal() && !is_quiet() {
            // Wrapping is switched off around the text, because only one row can be erased.
            let line = format!("{}\x1b[?7lralph-box: {}\x1b[?7h", Self::ERASE, printable(&message.to_string()));
            let _ = io::stderr().write_all(line.as_bytes());
            self.is_shown = true;
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = write!(io::stderr(), "{}", Self::ERASE);
        }
    }
}

/// Formats a count with a noun whose plural ends in `s`.
pub fn pluralize(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins the cells of each row into a line, with the columns aligned.
pub fn align<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> Vec<String> {
    let widths: Vec<usize> =
        (0..COLUMNS).map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)).collect();
    let line = |row: &[String; COLUMNS]| -> String {
        row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()
    };
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}

/// Answers whether a line printed now would land in the middle of a full-screen program.
pub type ScreenBusy = Arc<dyn Fn() -> bool + Send + Sync>;

/// Prints messages during a run, from a thread of its own. It never blocks its caller, so a box that fills the output
/// pipe can't stall the guards.
pub struct Reporter {
    level: Level,
    busy: ScreenBusy,
    ended: Arc<AtomicBool>,
    /// How many lines were dropped because the backlog was full.
    dropped: AtomicU64,
    /// The queue and the thread that prints from it. They are made when the first line comes.
    writer: Mutex<Option<(mpsc::SyncSender<String>, JoinHandle<()>)>>,
}

impl Reporter {
    pub fn new(level: Level, busy: ScreenBusy) -> Self {
        Self { level, busy, ended: Arc::default(), dropped: AtomicU64::new(0), writer: Mutex::default() }
    }

    pub fn say(&self, level: Level, message: impl Display) {
        if level > self.level {
            return;
        }
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        if writer.is_none() && !self.ended.load(Ordering::Relaxed) {
            *writer = self.start_writer().ok();
        }
        match &*writer {
            Some((lines, _)) => {
                self.dropped.fetch_add(lines.try_send(message.to_string()).is_err().into(), Ordering::Relaxed);
            }
            None => print(message),
        }
    }

    /// Prints the lines that are still waiting. Later lines are printed at once.
    pub fn finish(&self) {
        self.ended.store(true, Ordering::Relaxed);
        if let Some((lines, thread)) = self.writer.lock().unwrap_or_else(PoisonError::into_inner).take() {
            drop(lines);
            let _ = thread.join();
        }
        if let count @ 1.. = self.dropped.swap(0, Ordering::Relaxed) {
            print(format_args!(
                "left out {count} more of these lines, since {BACKLOG} were waiting; to see what happened: ralph-box log"
            ));
        }
    }

    fn start_writer(&self) -> io::Result<(mpsc::SyncSender<String>, JoinHandle<()>)> {
        let (sender, lines) = mpsc::sync_channel(BACKLOG);
        let (busy, ended) = (self.busy.clone(), self.ended.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            for line in lines {
                while !ended.load(Ordering::Relaxed) && busy() {
                    std::thread::sleep(Duration::from_millis(25));
                }
                print(line);
            }
        })?;
        Ok((sender, thread))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_beyond_the_backlog_are_counted_and_block_nobody() {
        let reporter = Reporter::new(Level::Notice, Arc::new(|| true));
        (0..BACKLOG + 10).for_each(|number| reporter.say(Level::Notice, number));
        // The writer may have taken one line from the queue.
        assert!((9..=10).contains(&reporter.dropped.load(Ordering::Relaxed)));
    }
}
