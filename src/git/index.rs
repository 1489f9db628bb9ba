//! Which files git tracks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::time::{Duration, UNIX_EPOCH};

use gix_index::Entry;
use gix_index::entry::Mode;

use super::{Config, Repository};
use crate::disk;
use crate::policy::Tracked;

const LARGEST_INDEX: u64 = 1 << 30;

pub struct Index(gix_index::State);

impl Index {
    /// `None` if it is missing or malformed. Then nothing counts as tracked.
    pub fn read(repository: &Repository) -> Option<Self> {
        let bytes = disk::read(&repository.git_dir.join("index"), LARGEST_INDEX).ok()?;
        let config = Config::read(&repository.common_dir.join("config"));
        let sha256 = config.last("extensions.objectformat").is_some_and(|format| format == "sha256");
        let hash = if sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 };
        let options = gix_index::decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(LARGEST_INDEX as usize),
            ..Default::default()
        };
        let (state, _checksum) = gix_index::State::from_bytes(&bytes, UNIX_EPOCH.into(), hash, options).ok()?;
        Some(Self(state))
    }

    /// `path` is relative to the worktree's root.
    pub fn tracked(&self, path: &Path) -> Option<Tracked> {
        self.0.entry_by_path(path.as_os_str().as_bytes().into()).map(tracked)
    }

    /// The regular files in `folder`. All paths are relative to the worktree's root.
    pub fn files_in(&self, folder: &Path) -> impl Iterator<Item = (&Path, Tracked)> {
        let entries = self.0.prefixed_entries(folder.join("").as_os_str().as_bytes().into()).unwrap_or_default();
        let files = entries.iter().filter(|entry| [Mode::FILE, Mode::FILE_EXECUTABLE].contains(&entry.mode));
        files.filter_map(|entry| Some((self.path_of(entry)?, tracked(entry))))
    }

    /// Where the submodules are, relative to the worktree's root.
    pub fn submodules(&self) -> impl Iterator<Item = &Path> {
        self.0.entries().iter().filter(|entry| entry.mode == Mode::COMMIT).filter_map(|entry| self.path_of(entry))
    }

    /// A box can write anything into the index, so a path that leaves the worktree is dropped.
    fn path_of(&self, entry: &Entry) -> Option<&Path> {
        let path = Path::new(OsStr::from_bytes(entry.path(&self.0)));
        path.components().all(|part| matches!(part, Component::Normal(_))).then_some(path)
    }
}

fn tracked(entry: &Entry) -> Tracked {
    Tracked {
        size: entry.stat.size.into(),
        modified: UNIX_EPOCH + Duration::new(entry.stat.mtime.secs.into(), entry.stat.mtime.nsecs),
        executable: entry.mode == Mode::FILE_EXECUTABLE,
    }
}
