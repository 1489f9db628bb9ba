//! Cuts a box's output into lines, in bounded memory.

use crate::report;

/// An event is of use only whole, and may hold a file.
const LONGEST_EVENT: usize = 4 << 20;
const LONGEST_LINE: usize = 64 << 10;

#[derive(Default)]
pub struct Lines {
    held: Vec<u8>,
    /// The line's start has been given out already.
    is_cut: bool,
}

impl Lines {
    /// Calls `take` with each line and whether it is whole. No bytes is the stream's end.
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(&str, bool)) {
        let last = (bytes.is_empty() && !self.held.is_empty()).then_some(b"\n".as_slice());
        for piece in bytes.split_inclusive(|&byte| byte == b'\n').chain(last) {
            let ends = piece.ends_with(b"\n");
            self.held.extend_from_slice(piece);
            if ends
                || self.held.len()
                    > if self.held.starts_with(b"{") && !self.is_cut { LONGEST_EVENT } else { LONGEST_LINE }
            {
                take(String::from_utf8_lossy(&self.held).trim_end_matches(['\r', '\n']), ends && !self.is_cut);
                self.held.clear();
                self.is_cut = !ends;
            }
        }
    }
}

/// The end of some text.
#[derive(Default)]
pub struct Tail(String);

impl Tail {
    const KEPT: usize = 16 << 10;

    pub fn push(&mut self, text: &str) {
        self.0.push_str(end_of(text));
        if self.0.len() > 4 * Self::KEPT {
            self.0 = self.text().to_owned();
        }
    }

    pub fn text(&self) -> &str {
        end_of(&self.0)
    }
}

fn end_of(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(Tail::KEPT))..]
}

/// Without colours, and with nothing that a terminal would act on or that turns the text's direction.
pub fn plain(line: &str) -> std::borrow::Cow<'_, str> {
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
    fn the_end_of_a_line_that_was_too_long_is_not_a_line() {
        let (mut lines, mut seen) = (Lines::default(), Vec::new());
        for bytes in [&b"a\r\nb"[..], &vec![b'x'; LONGEST_LINE], b"DONE\nlast", b""] {
            lines.feed(bytes, |line, is_whole| seen.push((line.chars().take(4).collect::<String>(), is_whole)));
        }
        let expected = [("a", true), ("bxxx", false), ("DONE", false), ("last", true)];
        assert_eq!(seen, expected.map(|(line, is_whole)| (line.to_owned(), is_whole)));
        assert_eq!(plain("\x1b[31mred\x1b]0;title\x07\u{9b}\r\tend"), "red\tend");
        assert_eq!(plain("rm \u{202e}txt.\u{2066}exe \u{5d0}"), "rm txt.exe \u{5d0}");
    }
}
