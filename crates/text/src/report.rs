//! Writes ralph-box's own lines to standard error, and makes names from a box safe to show there.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use rustix::termios::{OutputModes, tcgetattr};

/// How important a message is. `-q` prints only warnings, the default adds notices, and `-v` adds details.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Something is not enforced, or one of the user's files was changed.
    Warning,
    /// The box was refused something.
    Notice,
    Detail,
}

/// Writes one line to standard error at once. It also ends the line correctly when the terminal is in raw mode.
pub fn print(message: impl Display) {
    let mut line = format!("ralph-box: {}", printable(&message.to_string()));
    let raw = tcgetattr(io::stderr()).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST));
    line.push_str(if raw { "\r\n" } else { "\n" });
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Escapes control characters, so that a name chosen by a box can't send commands to the terminal.
pub fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if is_control(character) { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

/// Whether it is a control character, or a bidirectional override, which can make one name look like another.
pub fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Formats a path so that it can be pasted into a shell whose current directory is `folder`.
pub fn typed(path: &Path, folder: &Path) -> String {
    let text = path.strip_prefix(folder).unwrap_or(path).to_string_lossy();
    let text = if text.is_empty() || text.starts_with('-') { format!("./{text}") } else { text.into_owned() };
    let plain = text.chars().all(|character| character.is_alphanumeric() || "/._-+@:,=".contains(character));
    if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Lists the first `most` names, and says how many more there are.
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
