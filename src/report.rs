//! The launcher's own lines on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::termios::{OutputModes, tcgetattr};

/// The most lines that wait for the screen, or for a reader that has stalled.
const BACKLOG: usize = 1000;

/// Which lines are printed: `-q`, the default, `-v`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// What is not enforced, and what was done to the user's files.
    Warning,
    /// What was refused.
    Notice,
    Detail,
}

/// What the flags ask for, for the lines that come before a run has its [`Reporter`].
pub static LEVEL: OnceLock<Level> = OnceLock::new();

/// Writes one line now.
pub fn print(message: impl Display) {
    let mut line = format!("ralph-box: {}", printable(&message.to_string()));
    let raw = tcgetattr(io::stderr()).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST));
    line.push_str(if raw { "\r\n" } else { "\n" });
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Writes one line now, unless the user asked for quiet.
pub fn notice(message: impl Display) {
    if LEVEL.get().is_none_or(|&level| level >= Level::Notice) {
        print(message);
    }
}

/// Names come from the box, which must not drive the terminal through them.
pub fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if is_control(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

/// With those that turn the direction of the text, by which one name can pass for another.
pub fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A path as it is to be typed in a shell that stands in `folder`.
pub fn typed(path: &Path, folder: &Path) -> String {
    let text = path.strip_prefix(folder).unwrap_or(path).to_string_lossy();
    let text = if text.is_empty() || text.starts_with('-') { format!("./{text}") } else { text.into_owned() };
    let plain = text.chars().all(|character| character.is_alphanumeric() || "/._-+@:,=".contains(character));
    if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The first `most` names, and how many more there are.
pub fn some_of(names: &[String], most: usize) -> String {
    let (shown, rest) = names.split_at(names.len().min(most));
    shown.join(", ") + &if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) }
}

/// Says whether a line would land across a full-screen program.
pub type ScreenBusy = Arc<dyn Fn() -> bool + Send + Sync>;

/// Prints during a run. It never blocks its caller, so a box that fills the pipe can't stall the guards.
pub struct Reporter {
    level: Level,
    busy: ScreenBusy,
    ended: Arc<AtomicBool>,
    /// The lines for which the backlog had no room.
    dropped: AtomicU64,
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

    /// Prints what was held back. Later lines are printed at once.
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
    fn a_suggested_path_is_safe_to_paste() {
        let typed = |path: &str| typed(path.as_ref(), "/p".as_ref());
        assert_eq!(["/p/a/.envrc", "/q/x", "/p/-r"].map(typed), ["a/.envrc", "/q/x", "./-r"]);
        assert_eq!(typed("/p/$(x)'/.envrc"), r"'$(x)'\''/.envrc'");
    }
}
