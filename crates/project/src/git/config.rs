//! One git configuration file.

#[cfg(test)]
mod against_git;
mod edit;
mod keys;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sys::disk;

/// Git's own limit on nested includes.
const DEEPEST_INCLUDE: usize = 10;

#[derive(Default)]
pub struct Config {
    /// Keys as `section.subsection.name`, in lower case but for the subsection.
    pub entries: Vec<(String, OsString)>,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let file =
            gix_config::File::from_bytes_no_includes(bytes, gix_config::file::Metadata::api(), Default::default());
        let mut entries = Vec::new();
        for section in file.ok()?.sections() {
            let mut prefix = section.header().name().to_string().to_lowercase();
            prefix.extend(section.header().subsection_name().map(|name| format!(".{name}")));
            let mut names: Vec<String> = section.value_names().map(|name| name.to_lowercase()).collect();
            names.sort();
            names.dedup();
            for name in names {
                let mut values = section.values(&name);
                if values.is_empty() {
                    values.push(Default::default());
                }
                entries.extend(
                    values.into_iter().map(|value| (format!("{prefix}.{name}"), OsString::from_vec(value.into()))),
                );
            }
        }
        Some(Self { entries })
    }

    /// Empty if the file is missing or malformed.
    pub fn read(path: &Path) -> Self {
        disk::read(path, disk::SMALL_FILE).ok().and_then(|bytes| Self::parse(&bytes)).unwrap_or_default()
    }

    /// Adds the file at `path` and all that it includes, whatever the condition. Returns the paths that it tried.
    pub fn add_with_includes(&mut self, path: &Path, home: &Path) -> Vec<PathBuf> {
        let mut tried: Vec<PathBuf> = Vec::new();
        let mut round = vec![path.to_owned()];
        for _ in 0..=DEEPEST_INCLUDE {
            for path in std::mem::take(&mut round) {
                if !tried.contains(&path) {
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

    pub fn last(&self, key: &str) -> Option<&OsString> {
        self.entries.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// Every value of `key`, as a path that starts from `base`.
    pub fn paths(&self, key: &str, base: &Path, home: &Path) -> Vec<PathBuf> {
        self.paths_where(|name| name == key, base, home)
    }

    /// Every value of `key` that is a relative path.
    pub fn relative_paths(&self, key: &str) -> impl Iterator<Item = PathBuf> + use<> {
        self.paths(key, "".as_ref(), "/".as_ref()).into_iter().filter(|path| path.is_relative())
    }

    /// Whether git may reach a remote by ssh, also after a rewrite by `insteadOf` here or in the `user`'s file.
    pub fn has_ssh_remote(&self, user: &Self) -> bool {
        let is_url = |key: &str| key.starts_with("remote.") && (key.ends_with(".url") || key.ends_with(".pushurl"));
        let rewrites = self.entries.iter().chain(&user.entries).filter_map(|(key, start)| {
            let (base, name) = key.strip_prefix("url.")?.rsplit_once('.')?;
            (name.ends_with("insteadof") && is_ssh(base)).then(|| start.to_string_lossy())
        });
        let mut urls = self.entries.iter().filter(|(key, _)| is_url(key)).map(|(_, url)| url.to_string_lossy());
        urls.any(|url| is_ssh(&url) || rewrites.clone().any(|start| url.starts_with(&*start)))
    }

    fn includes(&self, own_path: &Path, home: &Path) -> Vec<PathBuf> {
        let includes = |key: &str| key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path"));
        self.paths_where(includes, own_path.parent().unwrap_or(own_path), home)
    }

    fn paths_where(&self, wanted: impl Fn(&str) -> bool, base: &Path, home: &Path) -> Vec<PathBuf> {
        let values = self.entries.iter().filter(|(key, value)| wanted(key) && !value.is_empty());
        values
            .flat_map(|(_, value)| {
                // Git drops this prefix since 2.52, and before that takes it for a part of the path.
                let optional = value.as_bytes().strip_prefix(b":(optional)").filter(|rest| !rest.is_empty());
                [value.as_os_str()].into_iter().chain(optional.map(OsStr::from_bytes))
            })
            .map(|value| Path::new(value).strip_prefix("~").map_or_else(|_| base.join(value), |rest| home.join(rest)))
            .collect()
    }
}

/// `ssh://host/path`, or `host:path` as scp writes it.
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
    fn an_optional_path_is_read_as_both_old_and_new_git_read_it() {
        let config = Config::parse(b"[core]\nhooksPath = :(optional)~/hooks\n").unwrap();
        let paths = config.paths("core.hookspath", "/r".as_ref(), "/home".as_ref());
        assert_eq!(paths, [Path::new("/r/:(optional)~/hooks"), Path::new("/home/hooks")]);
    }
}
