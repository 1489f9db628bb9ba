//! Tells the keys that the user has pressed from all else that a terminal sends.
//!
//! A box can make the terminal reply to its queries, and can choose what the user pastes. Both arrive inside escape
//! sequences. So input counts as a key only if it is outside any, and is all that one read has brought.

use anstyle_parse::{AsciiParser, Params, Parser, Perform};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    /// A character with Ctrl, in lower case.
    Control(u8),
    Plain(u8),
    Up,
    Down,
    Escape,
}

#[derive(Default)]
pub struct KeyReader {
    parser: Parser<AsciiParser>,
    found: Found,
}

#[derive(Default)]
struct Found {
    /// An entry for each key or other sequence in this read.
    events: Vec<Option<Key>>,
    is_in_paste: bool,
}

/// The bits of kitty's modifiers for Ctrl, and for Caps Lock and Num Lock.
const CONTROL: u16 = 4;
const LOCKS: u16 = 64 | 128;

impl KeyReader {
    /// Call it with every read from the terminal.
    pub fn key(&mut self, bytes: &[u8]) -> Option<Key> {
        if bytes == b"\x1b" {
            // A sequence is sent in one piece, so this is the key. It ends whatever was under way.
            self.parser = Parser::default();
            return Some(Key::Escape).filter(|_| !self.found.is_in_paste);
        }
        self.found.events.clear();
        // The parser's ASCII form takes no other bytes. They are never keys of the menu.
        bytes.iter().for_each(|&byte| self.parser.advance(&mut self.found, if byte.is_ascii() { byte } else { b'?' }));
        match (bytes, &self.found.events[..]) {
            _ if self.found.is_in_paste => None,
            (b"\x1bOA", _) => Some(Key::Up),
            (b"\x1bOB", _) => Some(Key::Down),
            ([_] | [0x1b, b'[', ..], [key]) => *key,
            _ => None,
        }
    }
}

impl Perform for Found {
    fn print(&mut self, letter: char) {
        self.events.push(Some(Key::Plain(letter as u8)));
    }

    fn execute(&mut self, byte: u8) {
        self.events.push(Some(Key::Control((byte | 0x40).to_ascii_lowercase())));
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        let params: Vec<&[u16]> = params.iter().collect();
        let with_control = |code: u16, modifiers: u16| {
            u8::try_from(code).ok().filter(|_| modifiers.wrapping_sub(1) & !LOCKS == CONTROL).map(Key::Control)
        };
        self.events.push(match (intermediates, action, &params[..]) {
            ([], b'~', [[mark @ (200 | 201)]]) => {
                self.is_in_paste = *mark == 200;
                None
            }
            // The kitty keyboard protocol, where event 1 is a press. And then xterm's modifyOtherKeys.
            ([], b'u', [[code, ..], [modifiers] | [modifiers, 1], ..]) => with_control(*code, *modifiers),
            ([], b'~', [[27], [modifiers], [code]]) => with_control(*code, *modifiers),
            ([], b'A', _) => Some(Key::Up),
            ([], b'B', _) => Some(Key::Down),
            _ => None,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_key(reads: &[&str]) -> Option<Key> {
        let mut reader = KeyReader::default();
        reads.iter().map(|read| reader.key(read.as_bytes())).collect::<Vec<_>>().into_iter().flatten().next_back()
    }

    #[test]
    fn the_key_is_known_in_each_encoding() {
        for read in ["\x1d", "\x1b[93;5u", "\x1b[93;5:1u", "\x1b[93::93;133u", "\x1b[27;5;93~"] {
            assert_eq!(last_key(&["\x1b[?62c", "é", read]), Some(Key::Control(b']')), "{read:?}");
        }
    }

    #[test]
    fn no_reply_and_no_paste_is_a_key() {
        for reads in [
            &["\x1b]l", "\x1d", "y", "\x1b\\"][..],
            &["\x1bP1$r", "\x1d", "y", "\x1b\\"],
            &["\x1b_G", "y"],
            &["\x1b]l\x07\x1d"],
            &["\x1b]l\x1b\\y"],
            &["\x1b[200~", "\x1d", "y", "\x1b[93;5u", "\x1b[201~"],
            &["\x1b[?93;5u", "\x1b[93;5R", "\x1b[93;5:3u", "\x1b[93;7u", "yy"],
            &["\x1b[?1;2$", "y"],
        ] {
            assert_eq!(last_key(reads), None, "{reads:?}");
        }
    }
}
