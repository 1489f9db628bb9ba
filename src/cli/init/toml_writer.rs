//! Builds a TOML file with comments. All text is either quoted or written as a one-line comment, so no input can add a
//! key.

use std::fmt;

use crate::config::stack::quoted;
use crate::report::printable;

/// Tables and keys are written in the order in which they were first added.
#[derive(Default)]
pub struct TomlWriter {
    tables: Vec<TomlTable>,
}

pub struct TomlTable {
    name: &'static str,
    entries: Vec<TableEntry>,
}

enum TableEntry {
    Line(String),
    /// A key and its items, in groups. Each group has a comment, which may be empty.
    List(&'static str, Vec<(String, Vec<String>)>),
}

impl TomlWriter {
    /// Returns the table of this name, adding it if needed. The top level has the empty name, and must be added first.
    pub fn table(&mut self, name: &'static str) -> &mut TomlTable {
        let index = self.tables.iter().position(|table| table.name == name).unwrap_or(self.tables.len());
        if index == self.tables.len() {
            self.tables.push(TomlTable { name, entries: Vec::new() });
        }
        &mut self.tables[index]
    }
}

impl TomlTable {
    pub fn comment(&mut self, text: &str) {
        self.entries.push(TableEntry::Line(comment_line(text)));
    }

    /// Adds a key whose value is a number or a string.
    pub fn value(&mut self, key: &'static str, value: impl Into<serde_json::Value>) {
        let value = value.into();
        let text = value.as_str().map_or_else(|| value.to_string(), quoted);
        self.entries.push(TableEntry::Line(format!("{key} = {text}")));
    }

    /// Adds `items` to the list under `key`, leaving out those that it has already.
    pub fn list(&mut self, key: &'static str, comment: &str, items: &[String]) {
        let mut items: Vec<String> = items.iter().map(|item| quoted(item)).collect();
        match self.groups(key) {
            Some(groups) => {
                items.retain(|item| groups.iter().all(|(_, known)| !known.contains(item)));
                groups.extend((!items.is_empty()).then(|| (comment.to_owned(), items)));
            }
            None if items.is_empty() => {}
            None => self.entries.push(TableEntry::List(key, vec![(comment.to_owned(), items)])),
        }
    }

    /// Adds a commented-out example for `key`, unless that list has real items.
    pub fn example(&mut self, key: &'static str, items: &[&str]) {
        if self.groups(key).is_none() {
            self.comment(&format!(
                "{key} = [{}]",
                items.iter().map(|item| quoted(item)).collect::<Vec<_>>().join(", ")
            ));
        }
    }

    fn groups(&mut self, key: &str) -> Option<&mut Vec<(String, Vec<String>)>> {
        self.entries.iter_mut().find_map(|entry| match entry {
            TableEntry::List(known, groups) if *known == key => Some(groups),
            _ => None,
        })
    }
}

fn comment_line(text: &str) -> String {
    format!("# {}", printable(text))
}

impl fmt::Display for TomlWriter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in self.tables.iter().filter(|table| !table.entries.is_empty()) {
            if !table.name.is_empty() {
                writeln!(out, "\n[{}]", table.name)?;
            }
            table.entries.iter().try_for_each(|entry| writeln!(out, "{entry}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for TableEntry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, groups) = match self {
            Self::Line(line) => return out.write_str(line),
            Self::List(key, groups) => (key, groups),
        };
        if let [(comment, items)] = groups.as_slice()
            && items.len() <= 3
        {
            if !comment.is_empty() {
                writeln!(out, "{}", comment_line(comment))?;
            }
            return write!(out, "{key} = [{}]", items.join(", "));
        }
        writeln!(out, "{key} = [")?;
        for (comment, items) in groups {
            if !comment.is_empty() {
                writeln!(out, "    {}", comment_line(comment))?;
            }
            items.iter().try_for_each(|item| writeln!(out, "    {item},"))?;
        }
        out.write_str("]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_add_a_key() {
        let text = "x\"]\nadded = 1\r\nother = [\"";
        let mut writer = TomlWriter::default();
        let top = writer.table("");
        top.comment(text);
        top.value("value", text);
        top.list("list", text, &[text.into()]);
        top.list("list", text, &[text.into(), "b".into()]);
        let read: toml::Table = toml::from_str(&writer.to_string()).unwrap();
        assert_eq!((read.len(), read["value"].as_str(), &read["list"]), (2, Some(text), &vec![text, "b"].into()));
    }
}
