//! Changes some keys of a configuration, and leaves the rest of its text as it is.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use policy::{Keys, NO_VALUE};

use super::Config;
use super::keys::{BOM, keys_of, sections};

impl Config {
    /// Returns the text `bytes` with each key in `changes` set to its values. An empty list of values removes the key,
    /// and also its section if nothing else is left in it.
    ///
    /// Returns `None` unless [`Config::keys`] accepts `bytes` and finds exactly these changes in the result.
    pub fn with_keys(bytes: &[u8], changes: &Keys) -> Option<Vec<u8>> {
        let sections = sections(bytes)?;
        let mut expected = keys_of(&sections);
        // `replaced` holds the new lines for each existing key. `added` holds the lines of new keys, by section.
        let (mut replaced, mut added) = (BTreeMap::new(), BTreeMap::<&str, Vec<u8>>::new());
        for (key, values) in changes {
            let old =
                if values.is_empty() { expected.remove(key) } else { expected.insert(key.clone(), values.clone()) };
            if old.as_deref().unwrap_or_default() != values {
                let (prefix, name) = key.rsplit_once('.')?;
                if old.is_some() {
                    replaced.insert(key, lines(name, values));
                } else {
                    added.entry(prefix).or_default().extend(lines(name, values));
                }
            }
        }

        // Work backwards, because git puts new lines where the key or its section last appears.
        let mut edits: Vec<(Range<usize>, Vec<u8>)> = Vec::new();
        for section in sections.iter().rev() {
            let first_edit = edits.len();
            let last_line = section.entries.last().map(|entry| whole_line(bytes, &entry.range).end);
            let end = last_line.unwrap_or_else(|| after_header(bytes, section.header.end));
            let additions = added.remove(section.prefix.as_str());
            let mut is_emptied = additions.is_none() && !section.has_comment && last_line.is_some();
            edits.extend(additions.map(|lines| (end..end, lines)));
            for entry in section.entries.iter().rev() {
                let lines = replaced.get_mut(&entry.key).map(std::mem::take);
                is_emptied &= lines.as_ref().is_some_and(Vec::is_empty);
                edits.extend(lines.map(|lines| (whole_line(bytes, &entry.range), lines)));
            }
            if is_emptied {
                edits.truncate(first_edit);
                edits.push((whole_line(bytes, &section.header).start..end, Vec::new()));
            }
        }
        edits.reverse();
        let end = bytes.len();
        edits.extend(added.into_iter().map(|(prefix, lines)| (end..end, [header(prefix), lines].concat())));

        let (mut text, mut copied) = (Vec::new(), 0);
        for (range, lines) in edits {
            text.extend_from_slice(bytes.get(copied..range.start)?);
            end_line(&mut text);
            text.extend(lines);
            copied = range.end;
        }
        text.extend_from_slice(bytes.get(copied..)?);
        (Self::keys(&text)? == expected).then_some(text)
    }
}

/// Extends `range` over the blanks before it and the rest of its last line.
fn whole_line(bytes: &[u8], range: &Range<usize>) -> Range<usize> {
    let blanks = bytes[..range.start].iter().rev().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    let newline = bytes[range.end..].iter().position(|&byte| byte == b'\n');
    range.start - blanks..newline.map_or(bytes.len(), |newline| range.end + newline + 1)
}

/// The offset at which to add an entry to an empty section. Another header may follow on the same line.
fn after_header(bytes: &[u8], end: usize) -> usize {
    let next = bytes[end..].iter().find(|byte| !matches!(byte, b' ' | b'\t'));
    if next == Some(&b'[') { end } else { whole_line(bytes, &(end..end)).end }
}

/// Makes sure that what is added next starts a line, and does not continue a value.
fn end_line(text: &mut Vec<u8>) {
    let is_continued = text.ends_with(b"\\\n") || text.ends_with(b"\\\r\n");
    if is_continued || !(text.is_empty() || text == BOM || text.ends_with(b"\n")) {
        text.push(b'\n');
    }
}

fn header(prefix: &str) -> Vec<u8> {
    let quoted = |(name, subsection): (&str, &str)| {
        format!("[{name} \"{}\"]\n", subsection.replace('\\', r"\\").replace('"', "\\\""))
    };
    prefix.split_once('.').map_or_else(|| format!("[{prefix}]\n"), quoted).into_bytes()
}

fn lines(name: &str, values: &[OsString]) -> Vec<u8> {
    let line = |value: &OsString| match value == NO_VALUE {
        true => format!("\t{name}\n").into_bytes(),
        false => [b"\t", name.as_bytes(), b" = ", &escape(value.as_bytes()), b"\n"].concat(),
    };
    values.iter().flat_map(line).collect()
}

/// Quotes and escapes a value as git does.
fn escape(value: &[u8]) -> Vec<u8> {
    let needs_quotes =
        value.starts_with(b" ") || value.ends_with(b" ") || value.iter().any(|byte| b"#;".contains(byte));
    let quote = needs_quotes.then_some(b'"');
    let escaped = value.iter().flat_map(|&byte| match byte {
        b'"' | b'\\' => vec![b'\\', byte],
        b'\n' => br"\n".to_vec(),
        b'\t' => br"\t".to_vec(),
        _ => vec![byte],
    });
    quote.into_iter().chain(escaped).chain(quote).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, key: &str, values: &[&str]) -> Option<String> {
        let changes = Keys::from([(key.into(), values.iter().map(OsString::from).collect())]);
        Config::with_keys(text.as_bytes(), &changes).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn only_the_changed_lines_differ() {
        let text = "# mine\n[a]\n  x=1 ; why\n\n[b \"C\"]\n\ty\n";
        for (key, values, expected) in [
            ("a.x", &["1"][..], text),
            ("a.x", &["2", " #"], "# mine\n[a]\n\tx = 2\n\tx = \" #\"\n\n[b \"C\"]\n\ty\n"),
            ("a.z", &[NO_VALUE], "# mine\n[a]\n  x=1 ; why\n\tz\n\n[b \"C\"]\n\ty\n"),
            ("b.C.y", &[], "# mine\n[a]\n  x=1 ; why\n\n"),
            ("b.c.y", &[""], "# mine\n[a]\n  x=1 ; why\n\n[b \"C\"]\n\ty\n[b \"c\"]\n\ty = \n"),
            ("absent.key", &[], text),
        ] {
            assert_eq!(edited(text, key, values).unwrap(), expected);
        }
        assert_eq!(edited("[a]\n# why\nx = 1\n", "a.x", &[]).unwrap(), "[a]\n# why\n");
    }

    #[test]
    fn a_key_or_value_cannot_add_another_key() {
        for key in ["a.x\n[core]\nfsmonitor", "a]\n[core.fsmonitor", "a.b\n.x", "a.x = 1 #", "nodot", "A.x"] {
            assert_eq!(edited("", key, &["1"]), None, "{key}");
        }
        assert_eq!(edited("", "a.x", &["1\n[core]\\"]).unwrap(), "[a]\n\tx = 1\\n[core]\\\\\n");
    }
}
