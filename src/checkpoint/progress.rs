//! The progress bar that a terminal shows while a large project is copied.

use project::checkpoint::Progress;

use crate::report::StatusLine;

const WIDTH: usize = 24;

#[derive(Default)]
pub struct ProgressBar(StatusLine);

impl ProgressBar {
    pub fn draw(&mut self, Progress { files_done, files }: &Progress) {
        let done = "#".repeat((WIDTH * files_done).checked_div(*files).unwrap_or(0).min(WIDTH));
        self.0.show(format_args!("copying [{done:WIDTH$}] {files_done} of {files} files"));
    }
}
