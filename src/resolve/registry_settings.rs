//! Copies the user's package registry settings into the box, without their tokens.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use policy::{Target, Wildcard};
use quick_xml::events::Event;
use sys::disk;
use toml::Value;

use super::HostEnv;
use super::builder::PolicyBuilder;
use crate::config::stack::{Format, SettingsFile, Stack, quoted};

/// Adds the registry variables. `launch::registries` writes the files, since `resolve` changes no file.
pub fn add(builder: &mut PolicyBuilder<'_>) {
    let config = builder.config;
    for stack in config.layers.iter().filter_map(|(_, layer)| layer.stack.as_ref()) {
        let mut variables = builder.host_env.registry_variables(stack);
        variables.retain(|name, _| !config.list(|layer| &layer.env.deny).any(|denied| denied.matches(name)));
        builder.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value)));
    }
}

impl HostEnv {
    pub fn registry_variables(&self, stack: &Stack) -> BTreeMap<String, OsString> {
        let named = self.variables.iter().filter(|(name, _)| Wildcard::any(&stack.variables, name));
        named
            .filter_map(|(name, value)| Some((name.to_str()?.into(), without_credentials(value.to_str()?).into())))
            .collect()
    }

    /// Returns the content for the box's copy of a settings file, if there is any. Nothing in the `excluded` folders is
    /// read or followed.
    pub fn registry_file(&self, settings: &SettingsFile, excluded: &[PathBuf]) -> Option<String> {
        let mut sources = settings.from.iter().filter_map(|path| self.resolve_avoiding(&self.expand(path)?, excluded));
        let bytes = sources.find_map(|source| disk::read(&source, disk::SMALL_FILE).ok())?;
        let text = filter(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}'), settings);
        (!text.is_empty()).then_some(text)
    }

    /// Returns the real path of `path`, unless it is missing, or it or a link on the way is in one of the `excluded`
    /// folders.
    pub fn resolve_avoiding(&self, path: &Path, excluded: &[PathBuf]) -> Option<PathBuf> {
        let found = disk::resolve(&self.folder.join(path));
        let is_clear = |step: &Path| !excluded.iter().any(|folder| step.starts_with(folder));
        found.kind?;
        (is_clear(&found.real) && found.links.iter().all(|(link, _)| is_clear(link))).then_some(found.real)
    }
}

/// Rebuilds the file from the listed keys alone, so that not even a token in a comment is copied.
fn filter(text: &str, settings: &SettingsFile) -> String {
    // npm and pip end a line at a lone CR too. Otherwise the next line's token would be copied as a part of the value.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    match settings.format {
        Format::Ini => filter_ini(text, &settings.keys),
        Format::Toml => {
            let table: toml::Table = toml::from_str(text).unwrap_or_default();
            pairs(&table, "", &settings.keys).iter().map(|pair| format!("{pair}\n")).collect()
        }
        Format::Yaml => {
            let entries = text.lines().filter_map(|line| line.split_once(": ").or(line.split_once(' ')));
            let kept =
                entries.filter(|(key, _)| Wildcard::any(&settings.keys, key) && without_credentials(key) == *key);
            kept.map(|(key, value)| format!("{key}: {}\n", quoted(&without_credentials(bare_value(value))))).collect()
        }
        Format::Xml => filter_xml(text, &settings.keys).unwrap_or_default(),
    }
}

/// Returns `None` if the text is malformed, or has none of the keys.
fn filter_xml(text: &str, keys: &[Wildcard]) -> Option<String> {
    let keys: Vec<String> = keys.iter().map(|key| format!(".{key}.")).collect();
    let (mut reader, mut kept, mut open) = (quick_xml::Reader::from_str(text), String::new(), Vec::new());
    let mut has_value = false;
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) => {
                let name = tag.name().as_ref().to_owned();
                let path = format!("{}.{name}.", open.iter().map(|name| format!(".{name}")).collect::<String>());
                if keys.contains(&path) {
                    let value = reader.read_text(tag.name()).ok()?;
                    // What follows a `<` may be a comment.
                    let value = without_credentials(value.split('<').next()?);
                    kept += &format!("<{name}>{value}</{name}>\n");
                    has_value = true;
                } else if keys.iter().any(|key| key.starts_with(&path)) {
                    kept += &format!("<{name}>\n");
                    open.push(name);
                } else {
                    reader.read_to_end(tag.name()).ok()?;
                }
            }
            Event::End(_) => kept += &format!("</{}>\n", open.pop()?),
            Event::Eof => return (open.is_empty() && has_value).then_some(kept),
            _ => {}
        }
    }
}

fn filter_ini(text: &str, keys: &[Wildcard]) -> String {
    let (mut kept, mut section, mut written_section, mut is_open) = (String::new(), "", "", false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let is_continued = line.starts_with([' ', '\t']) && line.trim_start().starts_with("http");
        if let Some(name) = line.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            (section, is_open) = (name, false);
        } else if is_continued {
            kept.extend(is_open.then(|| format!("    {}\n", without_credentials(bare_value(line)))));
        } else if let Some((key, value)) = line.split_once('=').or(line.split_once(':')) {
            let key = key.trim();
            is_open = Wildcard::any(keys, if section.is_empty() { key.into() } else { format!("{section}.{key}") });
            if is_open && std::mem::replace(&mut written_section, section) != section {
                kept += &format!("[{section}]\n");
            }
            kept.extend(is_open.then(|| format!("{key}={}\n", without_credentials(bare_value(value)))));
        }
    }
    kept
}

/// Returns a value without its quotes and without a trailing comment.
fn bare_value(value: &str) -> &str {
    let end = [" #", "\t#", " ;", "\t;"].iter().filter_map(|mark| value.find(mark)).min().unwrap_or(value.len());
    value[..end].trim().trim_matches(['"', '\''])
}

fn pairs(table: &toml::Table, prefix: &str, keys: &[Wildcard]) -> Vec<String> {
    let pair = |(key, value): (&String, _)| {
        let text = inline(value, &format!("{prefix}{key}"), keys).filter(|_| without_credentials(key) == *key)?;
        Some(format!("{} = {text}", quoted(key)))
    };
    table.iter().filter_map(pair).collect()
}

fn inline(value: &Value, name: &str, keys: &[Wildcard]) -> Option<String> {
    let joined = |parts: Vec<String>| (!parts.is_empty()).then(|| parts.join(", "));
    match value {
        Value::Table(table) => Some(format!("{{ {} }}", joined(pairs(table, &format!("{name}."), keys))?)),
        Value::Array(list) => {
            Some(format!("[{}]", joined(list.iter().filter_map(|item| inline(item, name, keys)).collect())?))
        }
        _ if !Wildcard::any(keys, name) => None,
        Value::String(text) => Some(quoted(&without_credentials(text))),
        Value::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

/// Removes the user name, the password and the query from each URL in `value`.
fn without_credentials(value: &str) -> String {
    let without_user = |part: &'_ str| {
        let starts_with_host = Target::parse(part.split('/').next().unwrap_or_default(), Some(443)).is_ok();
        // A URL's path may contain `/@scope`. Any other `@` is taken to end a password, even one that was not escaped.
        let mut ends = part.rmatch_indices('@').filter(|(at, _)| !(starts_with_host && part[..*at].ends_with('/')));
        part[ends.next().map_or(0, |(at, _)| at + 1)..].to_owned()
    };
    let words = value.split_whitespace().map(|word| {
        let mut word = word.split("://").map(without_user).collect::<Vec<_>>().join("://");
        word.truncate(word.find(['?', '#']).unwrap_or(word.len()));
        word
    });
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_credentials_and_nothing_else() {
        for (value, expected) in [
            ("https://u:p@a.test:8/x/", "https://a.test:8/x/"),
            ("sparse+https://token@a.test/?key=k", "sparse+https://a.test/"),
            ("https://u:p@a.test,https://v:q,r@b.test|direct", "https://a.test,https://b.test|direct"),
            ("https://u:p/@a.test https://u@m:p/?#q@b.test", "https://a.test https://b.test"),
            ("u:p@a.test", "a.test"),
            ("https://a.test/@scope/", "https://a.test/@scope/"),
        ] {
            assert_eq!(without_credentials(value), expected);
        }
    }

    #[test]
    fn only_the_listed_keys_are_kept() {
        for (format, text, expected) in [
            (Format::Ini, "; url=x\r\nurl = \"https://u:p@a.test\" ; k\r\n//a.test/:_auth=k", "url=https://a.test\n"),
            (
                Format::Ini,
                "[a]\nurl =\n  https://k@a.test\nkey =\n  https://k\n[b]\nurl = k",
                "[a]\nurl=\n    https://a.test\n",
            ),
            (
                Format::Toml,
                "key = 'k'\n[[a]]\nurl = 'https://k@a.test'\nkey = 'k'",
                "\"a\" = [{ \"url\" = \"https://a.test\" }]\n",
            ),
            (Format::Ini, "url = https://u:k;k@a.test", "url=https://a.test\n"),
            (Format::Ini, "url=https://a.test\rkey=k", "url=https://a.test\n"),
            (Format::Toml, "url = 'k", ""),
            (Format::Yaml, "url \"https://k@a.test\"\nkey k", "url: \"https://a.test\"\n"),
            (
                Format::Xml,
                "<?xml version='1.0'?><a k='k'><key><url>k</url></key><url> https://k@a.test <!-- k --></url></a>",
                "<a>\n<url>https://a.test</url>\n</a>\n",
            ),
            (Format::Xml, "<a><url>k</url>", ""),
            (Format::Yaml, "---\nurl: 'https://k@a.test'\nkey: k\nb:\n  url: k", "url: \"https://a.test\"\n"),
        ] {
            let keys = ["url", "a.url"].map(|key| key.to_owned().into()).into();
            assert_eq!(filter(text, &SettingsFile { from: Vec::new(), to: PathBuf::new(), format, keys }), expected);
        }
    }
}
