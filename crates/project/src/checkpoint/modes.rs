//! Records the files and folders whose permissions are narrower than the umask gives. Git itself stores only whether a
//! file is executable, so without this an undo would make a private file readable by others.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use rustix::fs::{Mode, RawMode, Stat};

use super::names::{GitName, join, name_of, path_of, split};
use super::nofollow;
use super::store_git::Git;

/// Maps paths to their modes. The empty path holds the default mode, which applies to every path that is not listed.
#[derive(Default, Clone)]
pub struct Modes(BTreeMap<GitName, RawMode>);

impl Modes {
    /// Loads the cached modes of the files in the store's index. A file's mode is read only when the index shows that
    /// the file has changed. So if the cache is missing or cut short, the index is removed too, and every file is read again.
    pub fn load(git: &Git, umask: Mode) -> Self {
        let cached = std::fs::read(cache_path(git)).ok().filter(|bytes| bytes.ends_with(&[0]));
        cached.map(|bytes| Self::parse(&bytes)).unwrap_or_else(|| {
            nofollow::try_remove(&git.args.store.join("index"));
            Self([(GitName::new(), 0o777 & !umask.as_raw_mode())].into())
        })
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let parse = |record: &[u8]| {
            let (mode, name) = record.split_at_checked(3)?;
            Some((name.get(1..)?.to_vec(), RawMode::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?))
        };
        Self(split(bytes, 0).filter_map(parse).collect())
    }

    pub fn bytes(&self) -> Vec<u8> {
        join(self.0.iter().map(|(name, mode)| [format!("{mode:03o} ").as_bytes(), name].concat()), 0)
    }

    /// The widest permissions that an undo may give this file or folder.
    pub fn of(&self, name: &[u8]) -> Mode {
        Mode::from_raw_mode(self.0.get(name).copied().unwrap_or_else(|| self.default_mode()))
    }

    /// Records the modes of `files` and of the folders above them, forgets those of `gone`, and updates the cache.
    pub fn update(&mut self, git: &Git, files: &[(GitName, Stat)], gone: &[GitName]) -> io::Result<()> {
        let before = self.bytes();
        gone.iter().filter(|name| !name.is_empty()).for_each(|name| _ = self.0.remove(name));
        files.iter().for_each(|(name, stat)| self.record(name, stat));
        let folders: BTreeSet<_> = files.iter().flat_map(|(name, _)| path_of(name).ancestors().skip(1)).collect();
        for name in folders.into_iter().map(name_of).filter(|name| !name.is_empty()) {
            nofollow::stat(&git.full_path(&name)).iter().for_each(|stat| self.record(&name, stat));
        }
        let after = self.bytes();
        if after == before && cache_path(git).exists() {
            Ok(())
        } else {
            nofollow::replace(&cache_path(git), &mut after.as_slice())
        }
    }

    fn record(&mut self, name: &[u8], stat: &Stat) {
        let mode = stat.st_mode & 0o777;
        let default_mode = self.default_mode() & if mode & 0o100 == 0 { 0o666 } else { 0o777 };
        if default_mode & !mode == 0 {
            self.0.remove(name);
        } else {
            self.0.insert(name.to_vec(), mode);
        }
    }

    fn default_mode(&self) -> RawMode {
        self.0.get(b"".as_slice()).copied().unwrap_or(0o777)
    }
}

fn cache_path(git: &Git) -> PathBuf {
    git.args.store.join("modes")
}
