//! Lends the terminal to the menu, and gives the program in the box its screen back.

use std::os::fd::AsFd;
use std::sync::PoisonError;
use std::time::Duration;

use rustix::termios::{self, Winsize};

use super::{Shared, TICK, is_readable, size_of, write_all};
use crate::supervisor::menu::{Console, Key, KeyReader, Menu};

/// After this long with no output, the box is unlikely to be in the middle of an escape sequence.
const QUIET_TIME: Duration = Duration::from_millis(10);
/// How long a program gets to notice a change of the window's size.
const RESIZE_TIME: Duration = Duration::from_millis(150);

const MAX_REPLY_BYTES: usize = 1000;

/// Ends any sequence or synchronised update that the box has begun.
const INTERRUPT: &str = "\x18\x1b\\\x1b[?2026l";
/// Turns the kitty keyboard protocol off, and resets the margins, the colours and the character set.
const PLAIN: &str = "\x1b[>0u\x1b[r\x1b[m\x1b(B\x0f";
const RESTORE_KEYBOARD: &str = "\x1b[<u";

struct Overlay<'a> {
    shared: &'a Shared,
    keys: &'a mut KeyReader,
    /// What the terminal has sent that is no key. The program may be waiting for it, but can't read while its output waits.
    replies: Vec<u8>,
}

impl Shared {
    /// Rings the terminal if the menu has news, and the agent has the screen so that no line can be printed.
    pub(super) fn notify(&self) {
        let Some(menu) = self.menu.get().filter(|_| self.state().saved.is_some()) else { return };
        if let Some(_writing) = self.last_output.try_lock().ok().filter(|time| time.elapsed() >= QUIET_TIME)
            && let Some(text) = menu.notification()
        {
            let _ = write_all(self.terminal.output.as_fd(), text.as_bytes());
        }
    }

    /// Returns whether the key that opened it is for the box after all.
    pub(super) fn show_menu(&self, menu: &Menu, keys: &mut KeyReader) -> bool {
        let writing = self.last_output.lock().unwrap_or_else(PoisonError::into_inner);
        let is_alternate = {
            let mut state = self.state();
            state.is_menu_open = true;
            state.screen.is_alternate
        };
        // The terminal keeps the main screen while the alternate one shows. If the program has that one, it must redraw.
        let (enter, leave) = if is_alternate { ("\x1b7", "\x1b[H\x1b[J\x1b8") } else { ("\x1b[?1049h", "\x1b[?1049l") };
        let mut overlay = Overlay { shared: self, keys, replies: Vec::new() };
        overlay.write(&format!("{INTERRUPT}{enter}{PLAIN}"));
        let is_for_box = menu.run(&mut overlay);
        overlay.write(&format!("{RESTORE_KEYBOARD}{leave}"));
        self.state().is_menu_open = false;
        drop(writing);
        let _ = write_all(self.pty.as_fd(), &overlay.replies);
        if is_alternate {
            // Programs redraw all of the screen when its size changes, and not for the signal alone.
            let size = size_of(&self.terminal.output);
            let _ = termios::tcsetwinsize(&self.pty, Winsize { ws_col: size.ws_col.saturating_sub(1), ..size });
            std::thread::sleep(RESIZE_TIME);
            self.resize();
        }
        is_for_box
    }
}

impl Console for Overlay<'_> {
    fn size(&self) -> (usize, usize) {
        match size_of(&self.shared.terminal.output) {
            Winsize { ws_col: 0, .. } | Winsize { ws_row: 0, .. } => (80, 24),
            size => (size.ws_col.into(), size.ws_row.into()),
        }
    }

    fn write(&mut self, text: &str) {
        let _ = write_all(self.shared.terminal.output.as_fd(), text.as_bytes());
    }

    fn next_key(&mut self) -> Option<Key> {
        let (input, mut buffer) = (self.shared.terminal.input.as_fd(), [0; 4096]);
        while self.shared.may_read() && !self.shared.state().has_box_ended {
            if is_readable(input, TICK) {
                let length =
                    rustix::io::retry_on_intr(|| rustix::io::read(input, &mut buffer)).ok().filter(|it| *it > 0)?;
                match self.keys.key(&buffer[..length]) {
                    Some(key) => return Some(key),
                    None if buffer[0] == 0x1b && self.replies.len() + length <= MAX_REPLY_BYTES => {
                        self.replies.extend_from_slice(&buffer[..length]);
                    }
                    None => {}
                }
            }
        }
        None
    }
}
