//! Compares names as a file system that ignores case does.

use std::path::{Path, PathBuf};

/// Returns one spelling for all those that APFS takes for the same name. It folds more than ASCII: `ſ` is `s`, and `ﬁ`
/// is `fi`. HFS+ also ignores the characters that only steer the direction and joining of text.
pub fn fold(name: impl AsRef<Path>) -> PathBuf {
    let is_ignored =
        |it| matches!(it, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    name.as_ref().to_string_lossy().replace(is_ignored, "").to_lowercase().to_uppercase().to_lowercase().into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_spelling_of_an_ascii_name_folds_to_it() {
        let names = [".mcp.jſon", "hoo\u{212a}s", "conﬁg", "claẞ", "taﬆe", ".g\u{200c}it", ".ENVRC", "é"];
        let folded = [".mcp.json", "hooks", "config", "class", "taste", ".git", ".envrc", "é"];
        assert_eq!(names.map(super::fold), folded.map(std::path::PathBuf::from));
    }
}
