//! The permissions of the files and folders that have fewer than usual. Git keeps only whether a file may be run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use rustix::fs::{Mode, RawMode, Stat};

use super::git::Git;
use super::{Name, join, name_of, path_of, place, place_of, split};

/// With the empty name for the usual ones.
#[derive(Default)]
pub struct Modes(BTreeMap<Name, RawMode>);

impl Modes {
    /// Those of the files in the store's index. A file is looked at only when it has changed, so without the list the
    /// index goes too.
    pub fn lasting(git: &Git, umask: Mode) -> Self {
        std::fs::read(cache(git)).map(|bytes| Self::parse(&bytes)).unwrap_or_else(|_| {
            place::discard(&git.args.store.join("index"));
            Self([(Name::new(), 0o777 & !umask.as_raw_mode())].into())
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

    /// The most that a file or folder is to be given.
    pub fn of(&self, name: &[u8]) -> Mode {
        Mode::from_raw_mode(self.0.get(name).copied().unwrap_or_else(|| self.usual()))
    }

    /// Notes the files, and the folders that they are in.
    pub fn update(&mut self, git: &Git, files: &[(Name, Stat)], gone: &[Name]) -> io::Result<()> {
        let before = self.bytes();
        gone.iter().filter(|name| !name.is_empty()).for_each(|name| _ = self.0.remove(name));
        files.iter().for_each(|(name, stat)| self.note(name, stat));
        let folders: BTreeSet<_> = files.iter().flat_map(|(name, _)| path_of(name).ancestors().skip(1)).collect();
        for name in folders.into_iter().map(name_of).filter(|name| !name.is_empty()) {
            place::stat(&place_of(git, &name)).iter().for_each(|stat| self.note(&name, stat));
        }
        let after = self.bytes();
        if after == before && cache(git).exists() { Ok(()) } else { place::put(&cache(git), &mut after.as_slice()) }
    }

    fn note(&mut self, name: &[u8], stat: &Stat) {
        let mode = stat.st_mode & 0o777;
        let usual = self.usual() & if mode & 0o100 == 0 { 0o666 } else { 0o777 };
        if usual & !mode == 0 {
            self.0.remove(name);
        } else {
            self.0.insert(name.to_vec(), mode);
        }
    }

    fn usual(&self) -> RawMode {
        self.0.get(b"".as_slice()).copied().unwrap_or(0o777)
    }
}

fn cache(git: &Git) -> PathBuf {
    git.args.store.join("modes")
}
