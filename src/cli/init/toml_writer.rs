//! A commented TOML file in the making. Text gets into it only quoted, or as a comment of one line.

use std::fmt;

use crate::config::stack::quoted;
use crate::report::printable;

/// Tables and keys come out in the order in which they were first named.
#[derive(Default)]
pub struct TomlWriter {
    tables: Vec<Table>,
}

pub struct Table {
    name: &'static str,
    entries: Vec<Entry>,
}

enum Entry {
    Line(String),
    /// Groups of items, each with a note that may be empty.
    List(&'static str, Vec<(String, Vec<String>)>),
}

impl TomlWriter {
    /// The top level has the empty name, and must be named first.
    pub fn table(&mut self, name: &'static str) -> &mut Table {
        let place = self.tables.iter().position(|table| table.name == name).unwrap_or(self.tables.len());
        if place == self.tables.len() {
            self.tables.push(Table { name, entries: Vec::new() });
        }
        &mut self.tables[place]
    }
}

impl Table {
    pub fn note(&mut self, text: &str) {
        self.entries.push(Entry::Line(comment(text)));
    }

    /// A number or a string.
    pub fn value(&mut self, key: &'static str, value: impl Into<serde_json::Value>) {
        let value = value.into();
        let text = value.as_str().map_or_else(|| value.to_string(), quoted);
        self.entries.push(Entry::Line(format!("{key} = {text}")));
    }

    /// Adds the items that the list of this key lacks.
    pub fn list(&mut self, key: &'static str, note: &str, items: &[String]) {
        let mut items: Vec<String> = items.iter().map(|item| quoted(item)).collect();
        match self.groups(key) {
            Some(groups) => {
                items.retain(|item| groups.iter().all(|(_, known)| !known.contains(item)));
                groups.extend((!items.is_empty()).then(|| (note.to_owned(), items)));
            }
            None if items.is_empty() => {}
            None => self.entries.push(Entry::List(key, vec![(note.to_owned(), items)])),
        }
    }

    /// Shows how to write a list, unless it has been written.
    pub fn example(&mut self, key: &'static str, items: &[&str]) {
        if self.groups(key).is_none() {
            self.note(&format!("{key} = [{}]", items.iter().map(|item| quoted(item)).collect::<Vec<_>>().join(", ")));
        }
    }

    fn groups(&mut self, key: &str) -> Option<&mut Vec<(String, Vec<String>)>> {
        self.entries.iter_mut().find_map(|entry| match entry {
            Entry::List(known, groups) if *known == key => Some(groups),
            _ => None,
        })
    }
}

fn comment(text: &str) -> String {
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

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, groups) = match self {
            Self::Line(line) => return out.write_str(line),
            Self::List(key, groups) => (key, groups),
        };
        if let [(note, items)] = groups.as_slice()
            && items.len() <= 3
        {
            if !note.is_empty() {
                writeln!(out, "{}", comment(note))?;
            }
            return write!(out, "{key} = [{}]", items.join(", "));
        }
        writeln!(out, "{key} = [")?;
        for (note, items) in groups {
            if !note.is_empty() {
                writeln!(out, "    {}", comment(note))?;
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
        let mut sheet = TomlWriter::default();
        let top = sheet.table("");
        top.note(text);
        top.value("value", text);
        top.list("list", text, &[text.into()]);
        top.list("list", text, &[text.into(), "b".into()]);
        let read: toml::Table = toml::from_str(&sheet.to_string()).unwrap();
        assert_eq!((read.len(), read["value"].as_str(), &read["list"]), (2, Some(text), &vec![text, "b"].into()));
    }
}
