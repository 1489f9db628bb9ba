//! Builds a profile's text. A path never appears in it, only the name of the parameter that holds the path.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use super::Profile;
use super::escape::{self, Extent};

/// Seatbelt can't compile a rule with more than 64 KiB of data, and it has each path in two forms.
pub const MAX_RULE_SIZE: usize = 16 << 10;

#[derive(Default)]
pub struct Writer {
    text: String,
    parameters: Vec<(String, OsString)>,
    keys: HashMap<OsString, String>,
    /// The action and operations of the last rule in the text.
    last_head: String,
    /// The bytes of that rule's filters and their values, and of the values for the next filter.
    rule_size: usize,
    filter_size: usize,
}

impl Writer {
    pub fn new(run: &str) -> Self {
        Self { parameters: vec![("RUN".into(), run.into())], ..Self::default() }
    }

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
        let size = std::mem::take(&mut self.filter_size) + filter.len();
        if self.last_head == head && self.rule_size + size <= MAX_RULE_SIZE {
            self.text.truncate(self.text.len() - ")\n".len());
            self.rule_size += size;
        } else {
            self.text.extend([
                "(",
                head,
                if head.starts_with("deny") { r#" (with message (param "RUN"))"# } else { "" },
            ]);
            (self.last_head, self.rule_size) = (head.into(), size);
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
        let value = value.into();
        self.filter_size += value.len();
        let key = self.keys.entry(value).or_insert_with_key(|value| {
            let key = format!("P{}", self.parameters.len() - 1);
            self.parameters.push((key.clone(), value.clone()));
            key
        });
        format!("\"{key}\"")
    }

    pub fn finish(self) -> Profile {
        Profile { text: self.text, parameters: self.parameters }
    }
}
