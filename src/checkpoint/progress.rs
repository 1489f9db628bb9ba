//! The progress bar that a terminal shows while a large project is copied.

use std::io::{self, IsTerminal, Write};

use project::checkpoint::Progress;

use crate::report::{self, Level};

const WIDTH: usize = 24;
/// Moves to the start of the line, and erases it.
const ERASE_LINE: &str = "\r\x1b[K";

/// It erases itself when it is dropped.
#[derive(Default)]
pub struct ProgressBar {
    is_drawn: bool,
}

impl ProgressBar {
    pub fn draw(&mut self, Progress { files_done, files }: &Progress) {
        if io::stderr().is_terminal() && report::LEVEL.get().is_none_or(|&level| level >= Level::Notice) {
            let done = "#".repeat((WIDTH * files_done).checked_div(*files).unwrap_or(0).min(WIDTH));
            let _ =
                write!(io::stderr(), "{ERASE_LINE}ralph-box: copying [{done:WIDTH$}] {files_done} of {files} files");
            self.is_drawn = true;
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.is_drawn {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}
