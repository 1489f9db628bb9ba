//! Answers questions about the files that git tracks, from each repository's index.

mod decode;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use gix_hash::ObjectId;
use policy::{Tracked, Wildcard};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sys::disk;

use self::decode::{IndexEntry, IndexFile, MAX_INDEX_SIZE};
use super::{Config, Repository};

/// A smaller index is read as fast as its cache would be.
const MIN_CACHED_SIZE: u64 = 64 << 10;
/// Handling more files than this one by one would slow the launch.
const MAX_FILES_IN_FOLDER: usize = 1000;

/// The answers that one launch got from an index. The next launch reuses them if the index has not changed. A box can
/// change an index through `mmap` without changing its timestamps, so the sweeps never use this cache.
#[derive(Default, Serialize, Deserialize)]
pub struct IndexCache {
    stamp: Option<String>,
    /// `None` if the index does not give a complete list.
    submodules: Option<Vec<PathBuf>>,
    files: BTreeMap<PathBuf, Option<Tracked>>,
    folders: BTreeMap<PathBuf, Vec<(PathBuf, Tracked)>>,
    /// `None` until it is asked for, and in a cache that an older release wrote.
    manifests: Option<Manifests>,
}

/// The folders that hold a tracked file with one of the names.
#[derive(Serialize, Deserialize)]
struct Manifests {
    names: Vec<String>,
    folders: Vec<PathBuf>,
}

/// One repository's index. All its paths are relative to the worktree's root.
struct Index {
    cache: IndexCache,
    /// Holds `None` if the file is missing or malformed. Then nothing counts as tracked.
    file: OnceCell<Option<IndexFile>>,
}

/// Each repository's index, read when it is first needed.
#[derive(Default)]
pub struct Indexes {
    by_root: BTreeMap<PathBuf, Index>,
    previous_cache: IndexCache,
}

impl Indexes {
    /// Starts with the cache that an earlier launch saved.
    pub fn with(previous_cache: IndexCache) -> Self {
        Self { previous_cache, ..Self::default() }
    }

    /// The cache to save for the repository at `root`. `None` if it has no new answers, or the index is too small or
    /// too recent to be cached.
    pub fn index_cache(mut self, root: &Path) -> Option<IndexCache> {
        let Index { cache, file } = self.by_root.remove(root)?;
        (cache.stamp.is_some() && file.into_inner().flatten().is_some()).then_some(cache)
    }

    fn index_of(&mut self, repository: &Repository) -> &mut Index {
        self.by_root.entry(repository.root.clone()).or_insert_with(|| {
            let stamp = stamp(repository);
            if stamp.is_some() && stamp == self.previous_cache.stamp {
                return Index { cache: std::mem::take(&mut self.previous_cache), file: OnceCell::new() };
            }
            let file = read(repository);
            let submodules = file.as_ref().and_then(|file| submodules_in(file, &repository.root));
            Index { cache: IndexCache { stamp, submodules, ..IndexCache::default() }, file: file.into() }
        })
    }

    /// The paths of the submodules, relative to the worktree's root. `None` if git may find others.
    pub fn submodules(&mut self, repository: &Repository) -> Option<&[PathBuf]> {
        self.index_of(repository).cache.submodules.as_deref()
    }

    /// What the index of the nearest repository records for the file at `path`. In a conflict, that is our side.
    pub fn tracked(&mut self, path: &Path) -> Option<Tracked> {
        let repository = Repository::around(path)?;
        let (Index { cache, file }, path) = (self.index_of(&repository), path.strip_prefix(&repository.root).ok()?);
        *cache.files.entry(path.to_owned()).or_insert_with(|| {
            let file = file.get_or_init(|| read(&repository)).as_ref()?;
            file.entries_at(path.as_os_str().as_bytes()).find(|it| matches!(it.stage, 0 | 2)).map(IndexEntry::tracked)
        })
    }

    /// The folders in which git tracks a file with one of these names, relative to the worktree's root.
    pub fn manifest_folders(&mut self, repository: &Repository, names: &[String]) -> &[PathBuf] {
        let Index { cache, file } = self.index_of(repository);
        cache.manifests.take_if(|known| known.names != names);
        let manifests = cache.manifests.get_or_insert_with(|| {
            let folders = file.get_or_init(|| read(repository)).as_ref().map(|file| folders_with(file, names));
            Manifests { names: names.to_vec(), folders: folders.unwrap_or_default() }
        });
        &manifests.folders
    }

    /// The id that the index of the nearest repository has for the file at `path`. A file in conflict has none.
    pub fn blob_id(&mut self, path: &Path) -> Option<ObjectId> {
        let repository = Repository::around(path)?;
        let path = path.strip_prefix(&repository.root).ok()?.as_os_str().as_bytes();
        let file = self.index_of(&repository).file.get_or_init(|| read(&repository)).as_ref()?;
        file.entries_at(path).find(|entry| entry.stage == 0).map(|entry| entry.id)
    }

    /// Whether the index has exactly `content` for the file at `path`.
    pub fn holds(&mut self, path: &Path, content: &[u8]) -> bool {
        self.blob_id(path).is_some_and(|id| super::hash_blob(id.kind(), content) == Some(id))
    }

    /// The tracked file at `path`. If `path` is a folder, the tracked files beneath it, or none if there are too many.
    pub fn tracked_from(&mut self, path: &Path) -> Vec<(PathBuf, Tracked)> {
        if !disk::is_folder(path) {
            return self.tracked(path).map(|tracked| (path.to_owned(), tracked)).into_iter().collect();
        }
        let Some(repository) = Repository::around(path) else { return Vec::new() };
        let Ok(folder) = path.strip_prefix(&repository.root) else { return Vec::new() };
        let Index { cache, file } = self.index_of(&repository);
        let files = cache.folders.entry(folder.to_owned()).or_insert_with(|| {
            file.get_or_init(|| read(&repository)).as_ref().map(|file| files_in(file, folder)).unwrap_or_default()
        });
        files.iter().map(|(path, tracked)| (repository.root.join(path), *tracked)).collect()
    }
}

/// A string that changes whenever the index is written. `None` if the index should not be cached: it is small, or so
/// recent that another write could still get the same timestamp.
fn stamp(repository: &Repository) -> Option<String> {
    let file = repository.git_dir.join("index").symlink_metadata().ok().filter(|file| file.len() >= MIN_CACHED_SIZE)?;
    let is_settled = u64::try_from(file.ctime()).ok()? + 2 < UNIX_EPOCH.elapsed().ok()?.as_secs();
    is_settled.then(|| format!("{} {} {} {}.{}", file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn read(repository: &Repository) -> Option<IndexFile> {
    let bytes = disk::read(&repository.git_dir.join("index"), MAX_INDEX_SIZE as u64).ok()?;
    let config = Config::read(&repository.common_dir.join("config"));
    let sha256 = config.last("extensions.objectformat").is_some_and(|format| format == "sha256");
    IndexFile::decode(&bytes, if sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 })
}

/// `git status` on the host enters each submodule and obeys its config. So this returns `None`, rather than a list
/// that may be incomplete.
fn submodules_in(file: &IndexFile, root: &Path) -> Option<Vec<PathBuf>> {
    // A sparse index has one entry for a whole folder. If that folder exists, git reads its entries from a tree object.
    let is_absent =
        |entry| safe_path(file, entry).is_some_and(|path| matches!(disk::stat(&root.join(path)), Err(Errno::NOENT)));
    if file.is_split || !file.entries.iter().filter(|entry| entry.is_sparse_folder()).all(is_absent) {
        return None;
    }
    file.entries.iter().filter(|entry| entry.is_gitlink()).map(|entry| safe_path(file, entry)).collect()
}

/// The regular files beneath `folder`, or none if there are too many.
fn files_in(file: &IndexFile, folder: &Path) -> Vec<(PathBuf, Tracked)> {
    let prefix = folder.join("");
    let entries = file.entries_with_prefix(prefix.as_os_str().as_bytes()).filter(|entry| entry.is_regular_file());
    let files = entries.filter_map(|entry| Some((safe_path(file, entry)?, entry.tracked())));
    let files: Vec<_> = files.take(MAX_FILES_IN_FOLDER + 1).collect();
    if files.len() <= MAX_FILES_IN_FOLDER { files } else { Vec::new() }
}

fn folders_with(file: &IndexFile, names: &[String]) -> Vec<PathBuf> {
    // This runs for every entry, so the names with no wildcard are compared directly, which is faster.
    let (patterns, plain): (Vec<&String>, Vec<&String>) = names.iter().partition(|name| name.contains('*'));
    let patterns: Vec<Wildcard> = patterns.into_iter().cloned().map(Wildcard::from).collect();
    let is_named = |entry: &&IndexEntry| {
        let name = file.path(entry).rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        plain.iter().any(|plain| plain.as_bytes() == name) || Wildcard::any(&patterns, OsStr::from_bytes(name))
    };
    let paths = file.entries.iter().filter(is_named).filter_map(|entry| safe_path(file, entry));
    let folders: BTreeSet<PathBuf> = paths.filter_map(|path| path.parent().map(Path::to_owned)).collect();
    folders.into_iter().collect()
}

/// The entry's path, if it leads straight down from the worktree's root. A box can write any bytes there, and git
/// would read a path only as far as a zero byte.
fn safe_path(file: &IndexFile, entry: &IndexEntry) -> Option<PathBuf> {
    let bytes = file.path(entry);
    let path = Path::new(OsStr::from_bytes(bytes));
    let leads_down = path.components().all(|part| matches!(part, Component::Normal(_)));
    (leads_down && !bytes.is_empty() && !bytes.contains(&0)).then(|| path.to_owned())
}
