//! Which files git tracks.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gix_index::Entry;
use gix_index::entry::Mode;

use super::{Config, Repository};
use crate::disk;
use crate::policy::Tracked;

const LARGEST_INDEX: u64 = 1 << 30;
/// Dealing with more files one by one would slow the launch.
const MOST_IN_FOLDER: usize = 1000;

pub struct Index(gix_index::State);

/// Each repository's index, read when it is first needed.
#[derive(Default)]
pub struct Indexes(BTreeMap<PathBuf, Option<Index>>);

impl Indexes {
    pub fn of(&mut self, repository: &Repository) -> Option<&Index> {
        self.0.entry(repository.root.clone()).or_insert_with(|| Index::read(repository)).as_ref()
    }

    pub fn tracked(&mut self, path: &Path) -> Option<Tracked> {
        let repository = Repository::around(path)?;
        self.of(&repository)?.tracked(path.strip_prefix(&repository.root).ok()?)
    }

    /// The tracked file at `path`, or those in the folder there unless they are too many.
    pub fn tracked_from(&mut self, path: &Path) -> Vec<(PathBuf, Tracked)> {
        if !disk::is_folder(path) {
            return self.tracked(path).map(|tracked| (path.to_owned(), tracked)).into_iter().collect();
        }
        let Some(repository) = Repository::around(path) else { return Vec::new() };
        let (root, index) = (&repository.root, self.of(&repository));
        let files =
            index.zip(path.strip_prefix(root).ok()).into_iter().flat_map(|(index, folder)| index.files_in(folder));
        let files: Vec<_> = files.take(MOST_IN_FOLDER + 1).map(|(file, tracked)| (root.join(file), tracked)).collect();
        if files.len() > MOST_IN_FOLDER { Vec::new() } else { files }
    }
}

impl Index {
    /// `None` if it is missing or malformed. Then nothing counts as tracked.
    fn read(repository: &Repository) -> Option<Self> {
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
    fn tracked(&self, path: &Path) -> Option<Tracked> {
        self.0.entry_by_path(path.as_os_str().as_bytes().into()).map(tracked)
    }

    /// The regular files in `folder`. All paths are relative to the worktree's root.
    fn files_in(&self, folder: &Path) -> impl Iterator<Item = (&Path, Tracked)> {
        let entries = self.0.prefixed_entries(folder.join("").as_os_str().as_bytes().into()).unwrap_or_default();
        let files = entries.iter().filter(|entry| [Mode::FILE, Mode::FILE_EXECUTABLE].contains(&entry.mode));
        files.filter_map(|entry| Some((self.path_of(entry)?, tracked(entry))))
    }

    /// Where the submodules are, relative to the worktree's root. `None` for a split index, which is only a part.
    pub fn submodules(&self) -> Option<Vec<&Path>> {
        let entries = self.0.entries().iter().filter(|entry| entry.mode == Mode::COMMIT);
        self.0.link().is_none().then(|| entries.filter_map(|entry| self.path_of(entry)).collect())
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
