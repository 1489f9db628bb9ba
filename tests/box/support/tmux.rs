//! A real terminal with a job-control shell in it, on a private tmux server.

use std::process::Command;
use std::thread;

use tempfile::TempDir;

use super::{Launch, eventually, host, write};

pub struct Terminal {
    /// Holds the server's socket.
    folder: TempDir,
}

impl Terminal {
    fn tmux(&self, args: &[&str]) -> String {
        let mut command = Command::new("tmux");
        command.arg("-S").arg(self.folder.path().join("socket"));
        let output = command.args(["-f", "/dev/null"]).args(args).output().unwrap();
        assert!(output.status.success(), "tmux {args:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    /// Opens a terminal of 100 columns by 30 rows.
    pub fn open() -> Self {
        // Without line editing the shell leaves the modes alone, so any change is the box's.
        let shell = "exec env PS1='outer$ ' bash --norc --noprofile --noediting";
        let terminal = Self { folder: TempDir::new().unwrap() };
        terminal.tmux(&["new", "-d", "-x", "100", "-y", "30", shell]);
        terminal.wait_for_prompt();
        terminal
    }

    /// Types the command that runs `script` in a box, then `rest` on the same line. The script is kept in a file, so
    /// that the terminal's echo of it is not mistaken for its output.
    pub fn launch(&self, launch: &Launch, script: &str, rest: &str) {
        write("job.sh", script);
        self.enter(&format!("{} bash job.sh {rest}", launch.typed()));
    }

    pub fn type_text(&self, text: &str) {
        self.tmux(&["send-keys", "-l", text]);
    }

    pub fn enter(&self, line: &str) {
        self.type_text(line);
        self.press("Enter");
    }

    /// Presses a key, given by its tmux name, such as `C-c`.
    pub fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    pub fn resize(&self, columns: usize, rows: usize) {
        let (columns, rows) = (columns.to_string(), rows.to_string());
        self.tmux(&["resize-window", "-x", &columns, "-y", &rows]);
        let query = format!("stty -F {} size", self.device());
        eventually("the new size", || host(&query).stdout == format!("{rows} {columns}\n"));
    }

    pub fn screen(&self) -> String {
        let screen = self.tmux(&["capture-pane", "-pJ"]);
        screen.lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        eventually(text, || self.screen().contains(text));
    }

    #[track_caller]
    pub fn wait_for_prompt(&self) {
        eventually("the prompt", || self.screen().ends_with("outer$"));
    }

    pub fn has_rung(&self) -> bool {
        self.tmux(&["display", "-p", "#{window_bell_flag}"]) == "1"
    }

    pub fn device(&self) -> String {
        self.tmux(&["display", "-p", "#{pane_tty}"])
    }

    pub fn modes(&self) -> String {
        host(&format!("stty -g -F {}", self.device())).stdout
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the screen:\n{}", self.screen());
        } else {
            self.tmux(&["kill-server"]);
        }
    }
}
