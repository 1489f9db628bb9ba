//! Filters the box's output on its way to the user's terminal, and tracks whether it is using the alternate screen.

use std::collections::VecDeque;

/// The private modes that switch to the alternate screen.
const ALTERNATE: [&[u8]; 3] = [b"47", b"1047", b"1049"];
const PRIVATE_MODE: &[u8] = b"\x1b[?";

#[derive(Default)]
pub struct Screen {
    pub is_alternate: bool,
    /// The bytes so far of an escape sequence that may turn out to set a private mode.
    sequence: Vec<u8>,
    /// The echo that the pty is about to send for a typed line. It is dropped, because the user's terminal has already
    /// echoed that line.
    echo: VecDeque<u8>,
}

impl Screen {
    pub fn expect_echo(&mut self, line: &[u8]) {
        self.echo
            .extend(line.iter().flat_map(|byte| if *byte == b'\n' { b"\r\n" } else { std::slice::from_ref(byte) }));
    }

    /// Returns the bytes to write to the user's terminal for `output`.
    ///
    /// `adds_returns` says that the terminal puts a carriage return before each newline. The pty has done that already,
    /// so its carriage returns are removed.
    pub fn pass(&mut self, mut output: &[u8], adds_returns: bool) -> Vec<u8> {
        while let Some(expected) = output.first().and_then(|_| self.echo.pop_front()) {
            match output.strip_prefix(&[expected]) {
                Some(rest) => output = rest,
                None => self.echo.clear(),
            }
        }
        output.iter().for_each(|&byte| self.follow(byte));
        let is_doubled = |at: usize| adds_returns && output[at..].starts_with(b"\r\n");
        output.iter().enumerate().filter(|(at, _)| !is_doubled(*at)).map(|(_, byte)| *byte).collect()
    }

    /// Feeds one byte to the parser that looks for switches to and from the alternate screen.
    fn follow(&mut self, byte: u8) {
        match (self.sequence.strip_prefix(PRIVATE_MODE), byte) {
            (_, 0x1b) => self.sequence = vec![byte],
            (Some(modes), b'0'..=b'9' | b';') if modes.len() < 64 => self.sequence.push(byte),
            (Some(modes), b'h' | b'l') => {
                if modes.split(|&byte| byte == b';').any(|mode| ALTERNATE.contains(&mode)) {
                    self.is_alternate = byte == b'h';
                }
                self.sequence.clear();
            }
            (None, _) if PRIVATE_MODE.get(self.sequence.len()) == Some(&byte) => self.sequence.push(byte),
            _ => self.sequence.clear(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alternate_screen_is_followed_across_reads() {
        let mut screen = Screen::default();
        for (output, expected) in
            [("[?1049h \x1b[?25l\x1b[?10", false), ("49h", true), ("\x1b[?25h", true), ("\x1b[?25;1049l", false)]
        {
            assert_eq!(screen.pass(output.as_bytes(), false), output.as_bytes());
            assert_eq!(screen.is_alternate, expected, "{output:?}");
        }
    }

    #[test]
    fn a_typed_line_and_a_return_show_once() {
        let mut screen = Screen::default();
        screen.expect_echo(b"yes\n");
        assert_eq!(screen.pass(b"ye", true), b"");
        assert_eq!(screen.pass(b"s\r\nyes\r\n50%\r", true), b"yes\n50%\r");
    }
}
