//! Writes ralph-box's own lines to standard error, and makes names from a box safe to show there.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use rustix::termios::{OutputModes, tcgetattr};

/// Which lines are printed: `-q`, the default, `-v`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// What is not enforced, and what was done to the user's files.
    Warning,
    /// What was refused.
    Notice,
    Detail,
}

/// Writes one line now.
pub fn print(message: impl Display) {
    let mut line = format!("ralph-box: {}", printable(&message.to_string()));
    let raw = tcgetattr(io::stderr()).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST));
    line.push_str(if raw { "\r\n" } else { "\n" });
    let _ = io::stderr().write_all(line.as_bytes());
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
