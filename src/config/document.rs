//! Parses one TOML configuration file, finds the keys in it that widen a policy, and explains its errors.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use policy::HostPattern;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use sys::disk;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::{Error, Layer};

const TOO_LARGE: &str = "it is over 1 MiB; use fewer rules, such as wildcards";
/// The most characters of a key or a value that a message repeats.
const MAX_QUOTED: usize = 200;

/// The keys that can only take access away. Every other key counts as widening, so a newly added key needs trust by
/// default.
const TIGHTENING: [&str; 14] = [
    "version",
    "filesystem.deny",
    "filesystem.secrets",
    "project.secrets",
    "project.secret_folders",
    "project.manifests",
    "project.guarded",
    "network.block",
    "network.block_ranges",
    "network.reasons",
    "env.deny",
    "limits",
    "ceiling",
    "policy",
];

pub struct Document {
    /// The path as it was given, with no link followed.
    pub path: PathBuf,
    text: String,
}

/// Reads a settings file of any format as text.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let invalid = |problem: String| Error::Invalid { path: path.to_owned(), problem };
    let bytes = disk::read(&disk::resolve(&std::path::absolute(path).unwrap_or_default()).real, disk::SMALL_FILE)
        .map_err(|cause| {
            invalid(match cause.kind() {
                std::io::ErrorKind::NotFound => "no such file; check its name".into(),
                std::io::ErrorKind::FileTooLarge => TOO_LARGE.into(),
                _ => format!("cannot read it ({cause}); make it a file that you can read"),
            })
        })?;
    as_text(path, bytes)
}

/// Reads the text from a pipe, such as the shell makes of `<(command)`.
pub fn read_pipe(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let problem = match File::open(path).and_then(|pipe| pipe.take(disk::SMALL_FILE + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= disk::SMALL_FILE => return as_text(path, bytes),
        Ok(_) => TOO_LARGE.into(),
        Err(cause) => format!("cannot read it ({cause})"),
    };
    Err(Error::Invalid { path: path.to_owned(), problem })
}

fn as_text(path: &Path, bytes: Vec<u8>) -> Result<String, Error> {
    let invalid = |problem: String| Error::Invalid { path: path.to_owned(), problem };
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| invalid("it is not UTF-8 text; save it as UTF-8".into()))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    // An empty file is an error, because it may have been truncated and have lost the user's denials.
    if text.trim().is_empty() {
        Err(invalid("it is empty; fill it in or remove it".into()))
    } else {
        Ok(text.to_owned())
    }
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self::new(path, read_text(path)?))
    }

    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.to_owned(), text }
    }

    pub fn digest(&self) -> String {
        hex::encode(Sha256::digest(&self.text))
    }

    pub fn layer(&self) -> Result<Layer, Error> {
        self.build(self.table()?)
    }

    /// Returns the layer without its widening keys.
    pub fn tightening_layer(&self) -> Result<Layer, Error> {
        let mut table = self.table()?;
        for (name, mut value) in std::mem::take(table.get_mut()) {
            let mut is_kept = tightens(name.get_ref(), value.get_ref());
            if let (false, DeValue::Table(inner)) = (is_kept, value.get_mut()) {
                let keys = std::mem::take(inner).into_iter();
                *inner = keys.filter(|(key, value)| tightens(&format!("{name}.{key}"), value.get_ref())).collect();
                // Drop a table that has only empty lists left: they have no effect, and the table may require a key
                // that was removed. `[git]` is the exception, because even with empty lists it restricts pushes.
                let is_empty =
                    |value: &Spanned<DeValue<'_>>| value.get_ref().as_array().is_some_and(|list| list.is_empty());
                is_kept = inner.values().any(|value| name.get_ref() == "git" || !is_empty(value));
            }
            table.get_mut().extend(is_kept.then_some((name, value)));
        }
        Ok(Layer { only_tightens: true, ..self.build(table)? })
    }

    /// Returns each widening key, with its value as it is written in the file.
    pub fn widenings(&self) -> Result<Vec<(String, &str)>, Error> {
        let mut found = Vec::new();
        for (name, value) in
            self.table()?.get_ref().iter().filter(|(name, value)| !tightens(name.get_ref(), value.get_ref()))
        {
            match value.get_ref().as_table() {
                Some(inner) => found.extend(inner.iter().map(|(key, value)| (format!("{name}.{key}"), value.clone()))),
                None => found.push((name.to_string(), value.clone())),
            }
        }
        found.retain(|(key, value)| !tightens(key, value.get_ref()));
        found.sort_by_key(|(_, value)| value.span().start);
        Ok(found.into_iter().map(|(key, value)| (key, self.text.get(extent(&value)).unwrap_or_default())).collect())
    }

    fn table(&self) -> Result<Spanned<DeTable<'_>>, Error> {
        DeTable::parse(&self.text).map_err(|cause| {
            self.error(cause.span().map(|span| span.start), format!("{}; correct the TOML", cause.message()))
        })
    }

    fn build(&self, table: Spanned<DeTable<'_>>) -> Result<Layer, Error> {
        Layer::deserialize(Deserializer::from(table)).map_err(|cause| {
            let mut keys = Vec::new();
            if let (Ok(table), Some(span)) = (self.table(), cause.span()) {
                find_keys(&DeValue::Table(table.into_inner()), &span, &mut keys);
            }
            // For an invalid host in a list, serde reports the position of the whole list. Find the item itself, so
            // that the error has the right line.
            let listed = cause.span().and_then(|span| Some((span.start, DeValue::parse(self.text.get(span)?).ok()?)));
            let is_meant = |item: &&Spanned<DeValue<'_>>| {
                item.get_ref().as_str().is_some_and(|text| {
                    text.parse::<HostPattern>().is_err_and(|why| why.to_string() == cause.message())
                })
            };
            let entry = listed
                .and_then(|(start, list)| Some(start + list.get_ref().as_array()?.iter().find(is_meant)?.span().start));
            self.error(entry.or(cause.span().map(|span| span.start)), explain(cause.message(), keys))
        })
    }

    fn error(&self, at: Option<usize>, problem: String) -> Error {
        let before = at.and_then(|at| self.text.get(..at)).unwrap_or_default();
        Error::InvalidAtLine { path: self.path.clone(), line: before.matches('\n').count() + 1, problem }
    }
}

fn tightens(key: &str, value: &DeValue<'_>) -> bool {
    // An empty list grants nothing. But serde also accepts `[]` for an empty table, and these two tables have an effect
    // even when they are empty.
    let is_table = key == "network.upstream" || key.starts_with("secrets.");
    TIGHTENING.contains(&key)
        || (key, value.as_str()) == ("isolation", Some("full"))
        || (key, value.as_str()) == ("project.guards", Some("all"))
        || (key, value.as_bool()) == ("project.copy", Some(true))
        || (value.as_array().is_some_and(|list| list.is_empty()) && !is_table)
}

/// Returns the range of text that `value` covers. A table's own span covers only its header.
fn extent(value: &Spanned<DeValue<'_>>) -> Range<usize> {
    let inner: Vec<_> = match value.get_ref() {
        DeValue::Table(table) => table.values().map(extent).collect(),
        DeValue::Array(list) => list.iter().map(extent).collect(),
        _ => Vec::new(),
    };
    inner.into_iter().fold(value.span(), |all, one| all.start.min(one.start)..all.end.max(one.end))
}

/// Returns whether `span` lies in `value`. If so, the keys that lead to it are appended to `keys`.
fn find_keys(value: &DeValue<'_>, span: &Range<usize>, keys: &mut Vec<String>) -> bool {
    let holds = |value: &Spanned<DeValue<'_>>, keys: &mut Vec<String>| {
        find_keys(value.get_ref(), span, keys) || value.span().contains(&span.start)
    };
    match value {
        DeValue::Array(list) => list.iter().any(|item| holds(item, keys)),
        DeValue::Table(table) => table.iter().any(|(key, value)| {
            keys.push(key.to_string());
            key.span() == *span || holds(value, keys) || keys.pop().is_none()
        }),
        _ => false,
    }
}

/// Rewrites serde's `message` in the terms of TOML. `keys` is the path to the key that it is about.
fn explain(message: &str, mut keys: Vec<String>) -> String {
    let key = shorten(&keys.pop().unwrap_or_default());
    let table = if keys.is_empty() { String::new() } else { format!(" in [{}]", shorten(&keys.join("."))) };
    let Some(known) = known_keys(message) else {
        let message = [
            ("a sequence", "a list, like [\"a\"]"),
            ("sequence", "a list"),
            ("a nonzero u32", "a whole number above 0"),
            ("a nonzero u16", "a port"),
            ("path string", "a path in quotes"),
        ]
        .iter()
        .fold(message.to_owned(), |message, (serde_words, toml_words)| message.replace(serde_words, toml_words));
        let message = message
            .split_once("expected struct")
            .map_or(message.clone(), |(found, _)| format!("{found}expected a table"));
        return format!("`{key}`{table}: {}", shorten(&message).replace("variant", "value").replace("field", "key"));
    };
    let hint = match valid_location(&key) {
        Some(home) => format!("it belongs {home}"),
        None => nearest(&key, known).map(|key| format!("did you mean `{key}`?")).unwrap_or("leave it out".into()),
    };
    format!("unknown key `{key}`{table}; {hint}")
}

/// Leaves out the middle of a long text. Serde's messages say at their end what was expected.
pub fn shorten(text: &str) -> String {
    let (start, end) =
        (text.floor_char_boundary(MAX_QUOTED), text.floor_char_boundary(text.len().saturating_sub(MAX_QUOTED)));
    if start < end { format!("{}…{}", &text[..start], &text[end..]) } else { text.to_owned() }
}

/// If `message` is about an unknown key, returns the keys that serde expected instead.
fn known_keys(message: &str) -> Option<impl Iterator<Item = &str>> {
    let (_, expected) = message.strip_prefix("unknown field")?.rsplit_once(", expected")?;
    Some(expected.split('`').skip(1).step_by(2))
}

/// Says in which table a key of this name is valid. It reads the valid keys from serde's error for a bogus key, so
/// there is no list to keep in step with the schema.
fn valid_location(key: &str) -> Option<String> {
    let refusal = |table: &str| toml::from_str::<Layer>(&format!("{table}\n'?' = 0")).err();
    let top = refusal("")?;
    if known_keys(top.message())?.any(|known| known == key) {
        return Some("at the top, before any table".into());
    }
    let has_key = |table: &String| {
        refusal(table)
            .is_some_and(|refusal| known_keys(refusal.message()).into_iter().flatten().any(|known| known == key))
    };
    known_keys(top.message())?.map(|table| format!("[{table}]")).find(has_key).map(|table| format!("in {table}"))
}

/// Returns the name in `known` that is most like `name`, however little that is.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.to_lowercase().chars().take(100).collect();
    let likeness = |known: &str| strsim::jaro_winkler(&name, &known.to_lowercase());
    known.into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(text: &str) -> Document {
        Document::new("f.toml".as_ref(), text.into())
    }

    #[test]
    fn an_error_names_the_line_the_key_and_the_fix() {
        for (text, expected) in [
            ("\n[network]\nalow = []", "f.toml:3: unknown key `alow` in [network]; did you mean `allow`?"),
            ("[netwrk]", "f.toml:1: unknown key `netwrk`; did you mean `network`?"),
            ("allow = []", "f.toml:1: unknown key `allow`; it belongs in [network]"),
            (
                "[env]\nprofiles = []",
                "f.toml:2: unknown key `profiles` in [env]; it belongs at the top, before any table",
            ),
            (
                "[network]\nallow = 'a.b'",
                "f.toml:2: `allow` in [network]: invalid type: string \"a.b\", expected a list, like [\"a\"]",
            ),
            (
                "[network]\nallow = [\n'a.b',\n'https://C.d/e']",
                "f.toml:4: `allow` in [network]: that is a URL; write its host alone: c.d",
            ),
            ("version = 2", "f.toml:1: `version`: the version must be 1"),
        ] {
            assert_eq!(document(text).layer().err().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn only_the_keys_that_take_access_away_are_used_without_trust() {
        let tight = "policy = 'strict'\nisolation = 'full'\n[filesystem]\ndeny = ['a']\nread_write = []\n";
        assert_eq!(document(tight).widenings().unwrap(), []);
        let wide = document("isolation = 'landlock'\nenv.set.A = '1'\n[filesystem]\ndeny = ['a']\nread_only = ['b']");
        let keys: Vec<String> = wide.widenings().unwrap().into_iter().map(|(key, _)| key).collect();
        assert_eq!(keys, ["isolation", "env.set", "filesystem.read_only"]);
        let kept = wide.tightening_layer().unwrap();
        assert_eq!((kept.filesystem.rules().count(), kept.env.set.len(), kept.isolation.is_none()), (1, 0, true));
    }

    #[test]
    fn keys_that_can_loosen_a_guard_or_reveal_a_secret_need_trust() {
        let tight = "[project]\nguards = 'all'\ncopy = true\nmanifests = ['BUILD']\n[ceiling]\nguards = 'all'";
        assert_eq!(document(tight).widenings().unwrap(), []);
        let lists = ["guarded_folders", "shared_folders", "private_settings", "copies"];
        let lists = lists.map(|key| format!("project.{key} = ['a*']"));
        for text in lists.iter().map(String::as_str).chain([
            "project.guards = 'git'",
            "project.copy = false",
            "repository.harmless = ['*']",
        ]) {
            assert_eq!(document(text).widenings().unwrap().len(), 1, "{text}");
        }
    }

    #[test]
    fn an_empty_list_in_a_tables_place_needs_trust() {
        for key in ["network.upstream", "secrets.TOKEN"] {
            assert_eq!(document(&format!("{key} = []")).widenings().unwrap(), [(key.into(), "[]")]);
        }
    }

    #[test]
    fn denials_are_kept_beside_a_widening_table_with_an_empty_list() {
        let text = "filesystem.deny = ['a']\ngit.push = []\nsetup = { run = 'make', allow = [] }";
        let kept = document(text).tightening_layer().unwrap();
        assert_eq!((kept.filesystem.deny.len(), kept.git.is_some(), kept.setup.is_some()), (1, true, false));
    }
}
