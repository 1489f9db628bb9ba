//! Reads a configuration that a box may have written. It refuses whatever git might read differently from gix-config.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use gix_config::parse::{EventRef, Events};
use policy::{Keys, NO_VALUE};

use super::Config;

/// The only byte order mark that git skips.
pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

pub(super) struct Section {
    /// `section` or `section.subsection`.
    pub prefix: String,
    pub header: Range<usize>,
    pub entries: Vec<Entry>,
    /// Whether it has a comment that is not on an entry's line.
    pub has_comment: bool,
}

pub(super) struct Entry {
    pub key: String,
    pub value: OsString,
    /// From its name to the end of its value.
    pub place: Range<usize>,
}

impl Config {
    /// Each key with its values in order, and [`NO_VALUE`] where it has no `=`. Includes are not followed. `None` unless
    /// git is sure to read the same, except that git before 2.45 reads an unquoted tab inside a value as a space.
    pub fn keys(bytes: &[u8]) -> Option<Keys> {
        Some(keys_of(&sections(bytes)?))
    }
}

pub(super) fn keys_of(sections: &[Section]) -> Keys {
    let mut keys = Keys::new();
    for entry in sections.iter().flat_map(|section| &section.entries) {
        keys.entry(entry.key.clone()).or_default().push(entry.value.clone());
    }
    keys
}

pub(super) fn sections(bytes: &[u8]) -> Option<Vec<Section>> {
    // Git cuts text at a zero byte, and its versions differ on which of the others are white space.
    let is_ambiguous = |(at, byte): (usize, &u8)| match byte {
        b'\r' => bytes.get(at + 1) != Some(&b'\n'),
        _ => matches!(byte, 0 | 0x0b | 0x0c),
    };
    if bytes.len() as u64 > sys::disk::SMALL_FILE || bytes.iter().enumerate().any(is_ambiguous) {
        return None;
    }
    let (mut reader, mut written) = (Reader::default(), Vec::new());
    let mut at = if bytes.starts_with(BOM) { BOM.len() } else { 0 };
    for event in Events::from_bytes(bytes, None).ok()?.iter() {
        // Events have no positions. Writing each back gives them, and shows that the parser passed over nothing.
        written.clear();
        event.write_to(&mut written).ok()?;
        let rest = bytes.get(at..)?.strip_prefix(written.as_slice())?;
        reader.take(event, at..at + written.len(), rest)?;
        at += written.len();
    }
    (at == bytes.len() && reader.open.is_none()).then_some(reader.sections)
}

#[derive(Default)]
struct Reader {
    sections: Vec<Section>,
    open: Option<OpenEntry>,
    is_after_value: bool,
}

/// An entry whose value has not ended yet.
struct OpenEntry {
    key: String,
    start: usize,
    /// As it is written. `None` before the `=`.
    value: Option<Vec<u8>>,
}

impl Reader {
    /// `rest` is the text after the event.
    fn take(&mut self, event: EventRef<'_>, place: Range<usize>, rest: &[u8]) -> Option<()> {
        let ends_line = rest.starts_with(b"\n") || rest.starts_with(b"\r\n");
        match event {
            EventRef::SectionHeader { name, separator, subsection_name } => {
                let mut prefix = str::from_utf8(name).ok().filter(|name| !name.is_empty())?.to_ascii_lowercase();
                if let Some(subsection) = subsection_name {
                    let subsection = str::from_utf8(subsection).ok()?;
                    // In the old form, `[a.B]`, git folds the subsection's case too.
                    let is_old_form = separator.is_some_and(|separator| separator == ".");
                    prefix.push('.');
                    prefix.push_str(&if is_old_form { subsection.to_ascii_lowercase() } else { subsection.into() });
                }
                self.sections.push(Section { prefix, header: place, entries: Vec::new(), has_comment: false });
            }
            EventRef::SectionValueName(name) => {
                let key =
                    format!("{}.{}", self.sections.last()?.prefix, str::from_utf8(name).ok()?.to_ascii_lowercase());
                self.open = Some(OpenEntry { key, start: place.start, value: None });
            }
            EventRef::KeyValueSeparator => self.open.as_mut()?.value = Some(Vec::new()),
            // gix-config takes a backslash at the end of the file even inside quotes, where git fails.
            EventRef::ValueNotDone(_) if !ends_line => return None,
            EventRef::ValueNotDone(part) => self.open.as_mut()?.value.as_mut()?.extend_from_slice(part),
            EventRef::Value(part) | EventRef::ValueDone(part) => {
                let OpenEntry { key, start, value } = self.open.take()?;
                let value = match value {
                    Some(mut text) => {
                        text.extend_from_slice(part);
                        OsString::from_vec(gix_config::value::normalize(text.as_slice()).to_vec())
                    }
                    None if ends_line || rest.is_empty() => NO_VALUE.into(),
                    // gix-config reads `a b` as two keys, where git fails.
                    None => return None,
                };
                self.sections.last_mut()?.entries.push(Entry { key, value, place: start..place.end });
                self.is_after_value = true;
            }
            EventRef::Comment { .. } => {
                if let Some(section) = self.sections.last_mut() {
                    section.has_comment |= !self.is_after_value;
                }
            }
            EventRef::Newline(_) => self.is_after_value = false,
            EventRef::Whitespace(_) => {}
        }
        Some(())
    }
}
