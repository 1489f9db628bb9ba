//! The strict reader, for a config that a box may have written. It refuses any text that git might read differently
//! from gix-config, since a box could hide a key in such a difference.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use gix_config::parse::{EventRef, Events};
use policy::{Keys, NO_VALUE};

use super::{Config, MAX_KEYS_SIZE};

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
    /// The bytes from the start of the name to the end of the value.
    pub range: Range<usize>,
}

impl Config {
    /// Returns each key with its values in order. A key with no `=` gets [`NO_VALUE`]. Includes are not followed.
    ///
    /// Returns `None` unless git is sure to read the same keys and values. One difference remains: git before 2.45
    /// reads an unquoted tab inside a value as a space.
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
    // Git cuts text at a zero byte. Its versions differ on whether a lone CR, a VT or an FF is white space.
    let is_ambiguous = |(at, byte): (usize, &u8)| match byte {
        b'\r' => bytes.get(at + 1) != Some(&b'\n'),
        _ => matches!(byte, 0 | 0x0b | 0x0c),
    };
    if bytes.len() as u64 > sys::disk::SMALL_FILE || bytes.iter().enumerate().any(is_ambiguous) {
        return None;
    }
    let (mut parser, mut written) = (SectionParser::default(), Vec::new());
    let mut at = if bytes.starts_with(BOM) { BOM.len() } else { 0 };
    for event in Events::from_bytes(bytes, None).ok()?.iter() {
        // gix-config gives no positions. Writing each event back yields its length, and shows that nothing was skipped.
        written.clear();
        event.write_to(&mut written).ok()?;
        let rest = bytes.get(at..)?.strip_prefix(written.as_slice())?;
        parser.handle(event, at..at + written.len(), rest)?;
        at += written.len();
    }
    (at == bytes.len() && parser.pending.is_none()).then_some(parser.sections)
}

#[derive(Default)]
struct SectionParser {
    sections: Vec<Section>,
    pending: Option<PendingEntry>,
    is_after_value: bool,
    keys_size: usize,
}

/// An entry whose value has not ended yet.
struct PendingEntry {
    key: String,
    start: usize,
    /// The value so far, with its quotes and escapes. `None` before the `=`.
    value: Option<Vec<u8>>,
}

impl SectionParser {
    /// Handles one event, which `rest` follows in the text. Returns `None` to refuse the file.
    fn handle(&mut self, event: EventRef<'_>, range: Range<usize>, rest: &[u8]) -> Option<()> {
        let ends_line = rest.starts_with(b"\n") || rest.starts_with(b"\r\n");
        match event {
            EventRef::SectionHeader { name, separator, subsection_name } => {
                // A key with nothing before its first dot could not be written back under a header.
                let name = str::from_utf8(name).ok().filter(|name| !name.is_empty() && !name.starts_with('.'))?;
                let mut prefix = name.to_ascii_lowercase();
                if let Some(subsection) = subsection_name {
                    let subsection = str::from_utf8(subsection).ok()?;
                    // In the deprecated form, `[a.B]`, git lower-cases the subsection too.
                    let is_old_form = separator.is_some_and(|separator| separator == ".");
                    prefix.push('.');
                    prefix.push_str(&if is_old_form { subsection.to_ascii_lowercase() } else { subsection.into() });
                }
                self.sections.push(Section { prefix, header: range, entries: Vec::new(), has_comment: false });
            }
            EventRef::SectionValueName(name) => {
                let key =
                    format!("{}.{}", self.sections.last()?.prefix, str::from_utf8(name).ok()?.to_ascii_lowercase());
                self.keys_size += key.len();
                if self.keys_size > MAX_KEYS_SIZE {
                    return None;
                }
                self.pending = Some(PendingEntry { key, start: range.start, value: None });
            }
            EventRef::KeyValueSeparator => self.pending.as_mut()?.value = Some(Vec::new()),
            // gix-config accepts a backslash at the end of the file even inside quotes, but git reports an error.
            EventRef::ValueNotDone(_) if !ends_line => return None,
            EventRef::ValueNotDone(part) => self.pending.as_mut()?.value.as_mut()?.extend_from_slice(part),
            EventRef::Value(part) | EventRef::ValueDone(part) => {
                let PendingEntry { key, start, value } = self.pending.take()?;
                let value = match value {
                    Some(mut text) => {
                        text.extend_from_slice(part);
                        OsString::from_vec(gix_config::value::normalize(text.as_slice()).to_vec())
                    }
                    None if ends_line || rest.is_empty() => NO_VALUE.into(),
                    // gix-config reads `a b` as two keys, but git reports an error.
                    None => return None,
                };
                self.sections.last_mut()?.entries.push(Entry { key, value, range: start..range.end });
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
