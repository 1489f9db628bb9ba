//! Builds a profile's text. A path never appears in it, only the name of the parameter that holds the path.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use super::Profile;
use super::escape::{self, Extent};

#[derive(Default)]
pub struct Writer {
    text: String,
    parameters: Vec<(String, OsString)>,
    keys: HashMap<OsString, String>,
    /// The action and operations of the last rule in the text.
    last_head: String,
}

impl Writer {
    /// Starts a section with a template or a comment.
    pub fn section(&mut self, text: &'static str) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
        self.text.push_str(text);
        self.last_head.clear();
    }

    /// Adds a rule, or extends the last one if it has the same head. It takes a filter, because a rule without one
    /// would match everything.
    pub fn rule(&mut self, head: &str, filter: &str) {
        if self.last_head == head {
            self.text.truncate(self.text.len() - ")\n".len());
        } else {
            self.text.extend(["(", head]);
            head.clone_into(&mut self.last_head);
        }
        self.text.extend(["\n  ", filter, ")\n"]);
    }

    /// Returns a filter for `path`, with or without the data volume's prefix.
    pub fn exact(&mut self, path: &Path, extent: Extent) -> String {
        match (extent, path.parent()) {
            (Extent::Tree, None) => r#"(subpath "/")"#.to_owned(),
            (Extent::Tree, Some(_)) => format!("(box-tree {})", self.key(path)),
            (Extent::Entry, _) => format!("(box-entry {})", self.key(path)),
        }
    }

    /// Returns a filter for `path` in any letter case. Use it only to deny, since it also matches other files on a
    /// case-sensitive volume.
    pub fn any_case(&mut self, path: &Path, extent: Extent) -> String {
        format!("(box-any-case {})", self.key(escape::any_case(path, extent)))
    }

    /// Returns the quoted name of the parameter that holds `value`.
    pub fn key(&mut self, value: impl Into<OsString>) -> String {
        let key = self.keys.entry(value.into()).or_insert_with_key(|value| {
            let key = format!("P{}", self.parameters.len());
            self.parameters.push((key.clone(), value.clone()));
            key
        });
        format!("\"{key}\"")
    }

    pub fn finish(self) -> Profile {
        Profile { text: self.text, parameters: self.parameters }
    }
}
