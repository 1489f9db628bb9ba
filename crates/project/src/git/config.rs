//! Git's config files. There are two readers. [`Config::parse`] is lenient, and serves to look up settings such as the
//! hooks path. [`Config::keys`] is strict, and serves to judge a file that a box has changed.

#[cfg(test)]
mod against_git;
mod edit;
mod keys;

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sys::disk;

/// Git's own limit on nested includes.
const MAX_INCLUDE_DEPTH: usize = 10;
/// The limit on the total length of a file's keys. Each key repeats its section's name, so without a limit a small file
/// with one long name could fill the memory.
const MAX_KEYS_SIZE: usize = 16 << 20;

#[derive(Default)]
pub struct Config {
    /// Keys and values, in the file's order. A key is `section.subsection.name`. Only the subsection keeps its case.
    pub entries: Vec<(String, OsString)>,
}

impl Config {
    /// Returns `None` if the text is malformed. A key with no `=` gets an empty value.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let file =
            gix_config::File::from_bytes_no_includes(bytes, gix_config::file::Metadata::api(), Default::default());
        let (mut entries, mut keys_size) = (Vec::new(), 0);
        for section in file.ok()?.sections() {
            let header = section.header();
            let mut prefix = header.name().to_string().to_lowercase();
            prefix.extend(header.subsection_name().map(|name| format!(".{name}")));
            // In the deprecated form, `[a.B]`, git lower-cases the subsection too.
            if header.is_legacy() {
                prefix.make_ascii_lowercase();
            }
            for (name, value) in section.body() {
                let key = format!("{prefix}.{}", name.to_lowercase());
                keys_size += key.len();
                if keys_size > MAX_KEYS_SIZE {
                    return None;
                }
                entries.push((key, OsString::from_vec(value.into())));
            }
        }
        Some(Self { entries })
    }

    /// Returns an empty config if the file is missing or malformed.
    pub fn read(path: &Path) -> Self {
        disk::read(path, disk::SMALL_FILE).ok().and_then(|bytes| Self::parse(&bytes)).unwrap_or_default()
    }

    /// Adds the file at `path` and every file that it includes, whether or not an `includeIf` condition holds. Returns
    /// the paths of all those files, including the ones that do not exist.
    pub fn add_with_includes(&mut self, path: &Path, home: &Path) -> Vec<PathBuf> {
        let (mut tried, mut seen) = (Vec::new(), HashSet::new());
        let mut round = vec![path.to_owned()];
        for _ in 0..=MAX_INCLUDE_DEPTH {
            for path in std::mem::take(&mut round) {
                if seen.insert(path.clone()) {
                    let found = disk::resolve(&path);
                    let file = found.kind.map(|_| Self::read(&found.real)).unwrap_or_default();
                    round.extend(file.includes(&path, home));
                    self.entries.extend(file.entries);
                    tried.push(path);
                }
            }
        }
        tried
    }

    /// The last value of `key`, which is the one that git uses.
    pub fn last(&self, key: &str) -> Option<&OsString> {
        self.entries.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// Every value of `key` as a path. A relative path starts from `base`, and `~` stands for `home`.
    pub fn paths(&self, key: &str, base: &Path, home: &Path) -> Vec<PathBuf> {
        self.paths_where(|name| name == key, base, home)
    }

    /// Every value of `key` that is a relative path.
    pub fn relative_paths(&self, key: &str) -> impl Iterator<Item = PathBuf> + use<> {
        self.paths(key, "".as_ref(), "/".as_ref()).into_iter().filter(|path| path.is_relative())
    }

    /// Whether any remote has an ssh URL, or gets one from an `insteadOf` rule in this config or in the `user`'s.
    pub fn has_ssh_remote(&self, user: &Self) -> bool {
        let is_url = |key: &str| key.starts_with("remote.") && (key.ends_with(".url") || key.ends_with(".pushurl"));
        let mut rewrites = self.entries.iter().chain(&user.entries).filter_map(|(key, start)| {
            let (base, name) = key.strip_prefix("url.")?.rsplit_once('.')?;
            (name.ends_with("insteadof") && is_ssh(base)).then(|| start.to_string_lossy())
        });
        let urls = self.entries.iter().filter(|(key, _)| is_url(key)).map(|(_, url)| url.to_string_lossy());
        // Sorted, so that a file with many URLs and many rules does not take quadratic time.
        let urls: BTreeSet<_> = urls.collect();
        urls.iter().any(|url| is_ssh(url))
            || rewrites.any(|start| urls.range(start.clone()..).next().is_some_and(|url| url.starts_with(&*start)))
    }

    fn includes(&self, own_path: &Path, home: &Path) -> Vec<PathBuf> {
        let includes = |key: &str| key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path"));
        self.paths_where(includes, own_path.parent().unwrap_or(own_path), home)
    }

    fn paths_where(&self, wanted: impl Fn(&str) -> bool, base: &Path, home: &Path) -> Vec<PathBuf> {
        let values = self.entries.iter().filter(|(key, value)| wanted(key) && !value.is_empty());
        values
            .flat_map(|(_, value)| {
                // Git 2.52 and later strip this prefix. Older versions take it as part of the path, so both count.
                let optional = value.as_bytes().strip_prefix(b":(optional)").filter(|rest| !rest.is_empty());
                [value.as_os_str()].into_iter().chain(optional.map(OsStr::from_bytes))
            })
            .map(|value| Path::new(value).strip_prefix("~").map_or_else(|_| base.join(value), |rest| home.join(rest)))
            .collect()
    }
}

/// Whether `url` has the form `ssh://host/path`, or scp's form `host:path`.
fn is_ssh(url: &str) -> bool {
    url.split_once(':').is_some_and(|(start, rest)| match rest.starts_with("//") {
        true => ["ssh", "git+ssh", "ssh+git"].contains(&start),
        false => !start.contains('/') && !rest.starts_with(':'),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_normalised_and_none_is_lost() {
        let config =
            Config::parse(b"[Core] FsMonitor\n[includeIf \"gitdir:~/A/\"]\npath = ~/x\nPATH = \"y z\"\n").unwrap();
        assert!(config.last("core.fsmonitor").is_some());
        let includes = config.includes("/r/config".as_ref(), "/home".as_ref());
        assert_eq!(includes, [Path::new("/home/x"), Path::new("/r/y z")]);
    }

    #[test]
    fn a_subsection_in_the_deprecated_form_is_in_lower_case() {
        assert!(Config::parse(b"[c.D]\ny = 1\n").unwrap().last("c.d.y").is_some());
    }

    #[test]
    fn a_section_with_many_keys_is_read_in_one_pass() {
        let keys: String = (0..100_000).map(|number| format!("k{number:x}\n")).collect();
        let started = std::time::Instant::now();
        assert_eq!(Config::parse(format!("[a]\n{keys}").as_bytes()).unwrap().entries.len(), 100_000);
        assert!(started.elapsed().as_secs() < 20);
    }

    #[test]
    fn a_long_section_name_is_not_repeated_without_limit() {
        let is_read = |count| {
            let text = format!("[a \"{}\"]\n{}", "b".repeat(100_000), "k\n".repeat(count));
            (Config::parse(text.as_bytes()).is_some(), Config::keys(text.as_bytes()).is_some())
        };
        assert_eq!((is_read(10), is_read(100_000)), ((true, true), (false, false)));
    }

    #[test]
    fn a_section_that_the_editor_could_not_write_is_refused() {
        assert!(Config::keys(b"[a. \"d\"]\ny = 1\n").is_some() && Config::keys(b"[. \"d\"]\ny = 1\n").is_none());
    }

    #[test]
    fn a_rewrite_makes_a_remote_an_ssh_one() {
        let config = Config::parse(b"[remote \"o\"]\nurl = https://a.test/r\nurl = https://c.test/r\n").unwrap();
        let with_rule = |start: &str| {
            let rule = format!("[url \"ssh://x.test/\"]\ninsteadOf = {start}\n");
            config.has_ssh_remote(&Config::parse(rule.as_bytes()).unwrap())
        };
        assert!(with_rule("https://c.test/") && !with_rule("https://b.test/"));
    }

    #[test]
    fn an_optional_path_is_read_as_both_old_and_new_git_read_it() {
        let config = Config::parse(b"[core]\nhooksPath = :(optional)~/hooks\n").unwrap();
        let paths = config.paths("core.hookspath", "/r".as_ref(), "/home".as_ref());
        assert_eq!(paths, [Path::new("/r/:(optional)~/hooks"), Path::new("/home/hooks")]);
    }
}
