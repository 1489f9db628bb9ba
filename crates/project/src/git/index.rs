//! Which files git tracks.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use gix_hash::ObjectId;
use gix_index::entry::{Mode, Stage};
use gix_index::{Entry, State};
use policy::{Tracked, Wildcard};
use serde::{Deserialize, Serialize};
use sys::disk;

use super::{Config, Repository};

const LARGEST_INDEX: u64 = 1 << 30;
/// A smaller one is read as fast as its excerpt.
const LARGE_INDEX: u64 = 64 << 10;
/// Dealing with more files one by one would slow the launch.
const MOST_IN_FOLDER: usize = 1000;

/// What a launch has asked of an index, for the next one to use if the index is the same. A box can change an index
/// through a mapping and leave its times, so the sweeps never use this.
#[derive(Default, Serialize, Deserialize)]
pub struct IndexCache {
    stamp: Option<String>,
    /// A split index is only a part, so it has no list.
    submodules: Option<Vec<PathBuf>>,
    files: BTreeMap<PathBuf, Option<Tracked>>,
    folders: BTreeMap<PathBuf, Vec<(PathBuf, Tracked)>>,
    /// `None` until it is asked for, as in an excerpt that an older release wrote.
    manifests: Option<Manifests>,
}

/// The folders that hold a tracked file with one of the names.
#[derive(Serialize, Deserialize)]
struct Manifests {
    names: Vec<String>,
    folders: Vec<PathBuf>,
}

/// All its paths are relative to the worktree's root.
struct Index {
    index_cache: IndexCache,
    /// `None` if it is missing or malformed. Then nothing counts as tracked.
    whole: OnceCell<Option<State>>,
}

/// Each repository's index, read when it is first needed.
#[derive(Default)]
pub struct Indexes {
    by_root: BTreeMap<PathBuf, Index>,
    earlier: IndexCache,
}

impl Indexes {
    pub fn with(earlier: IndexCache) -> Self {
        Self { earlier, ..Self::default() }
    }

    /// `None` unless it is new and worth keeping.
    pub fn index_cache(mut self, root: &Path) -> Option<IndexCache> {
        let Index { index_cache, whole } = self.by_root.remove(root)?;
        (index_cache.stamp.is_some() && whole.into_inner().flatten().is_some()).then_some(index_cache)
    }

    fn of(&mut self, repository: &Repository) -> &mut Index {
        self.by_root.entry(repository.root.clone()).or_insert_with(|| {
            let stamp = stamp(repository);
            if stamp.is_some() && stamp == self.earlier.stamp {
                return Index { index_cache: std::mem::take(&mut self.earlier), whole: OnceCell::new() };
            }
            let whole = read(repository);
            let submodules = whole.as_ref().filter(|whole| whole.link().is_none()).map(|whole| {
                let entries = whole.entries().iter().filter(|entry| entry.mode == Mode::COMMIT);
                entries.filter_map(|entry| path_of(whole, entry)).collect()
            });
            Index { index_cache: IndexCache { stamp, submodules, ..IndexCache::default() }, whole: whole.into() }
        })
    }

    /// Relative to the worktree's root. `None` if the index can't tell.
    pub fn submodules(&mut self, repository: &Repository) -> Option<&[PathBuf]> {
        self.of(repository).index_cache.submodules.as_deref()
    }

    pub fn tracked(&mut self, path: &Path) -> Option<Tracked> {
        let repository = Repository::around(path)?;
        let (Index { index_cache, whole }, path) = (self.of(&repository), path.strip_prefix(&repository.root).ok()?);
        *index_cache.files.entry(path.to_owned()).or_insert_with(|| {
            let whole = whole.get_or_init(|| read(&repository)).as_ref()?;
            whole.entry_by_path(path.as_os_str().as_bytes().into()).map(tracked)
        })
    }

    /// The folders in which git tracks a file with one of these names, relative to the worktree's root.
    pub fn manifest_folders(&mut self, repository: &Repository, names: &[String]) -> &[PathBuf] {
        let Index { index_cache, whole } = self.of(repository);
        index_cache.manifests.take_if(|known| known.names != names);
        let manifests = index_cache.manifests.get_or_insert_with(|| {
            let folders = whole.get_or_init(|| read(repository)).as_ref().map(|whole| folders_with(whole, names));
            Manifests { names: names.to_vec(), folders: folders.unwrap_or_default() }
        });
        &manifests.folders
    }

    /// The id that the index of the nearest repository has for the file at `path`. A file in conflict has none.
    pub fn blob_id(&mut self, path: &Path) -> Option<ObjectId> {
        let repository = Repository::around(path)?;
        let path = path.strip_prefix(&repository.root).ok()?.as_os_str().as_bytes();
        let whole = self.of(&repository).whole.get_or_init(|| read(&repository)).as_ref()?;
        whole.entry_by_path_and_stage(path.into(), Stage::Unconflicted).map(|entry| entry.id)
    }

    /// Whether the index has exactly `content` for the file at `path`.
    pub fn holds(&mut self, path: &Path, content: &[u8]) -> bool {
        self.blob_id(path).is_some_and(|id| super::hash_blob(id.kind(), content) == Some(id))
    }

    /// The tracked file at `path`, or those in the folder there unless they are too many.
    pub fn tracked_from(&mut self, path: &Path) -> Vec<(PathBuf, Tracked)> {
        if !disk::is_folder(path) {
            return self.tracked(path).map(|tracked| (path.to_owned(), tracked)).into_iter().collect();
        }
        let Some(repository) = Repository::around(path) else { return Vec::new() };
        let Ok(folder) = path.strip_prefix(&repository.root) else { return Vec::new() };
        let Index { index_cache, whole } = self.of(&repository);
        let files = index_cache.folders.entry(folder.to_owned()).or_insert_with(|| {
            whole.get_or_init(|| read(&repository)).as_ref().map(|whole| files_in(whole, folder)).unwrap_or_default()
        });
        files.iter().map(|(file, tracked)| (repository.root.join(file), *tracked)).collect()
    }
}

/// What any change to a large index alters. One that is new may change again within a tick of its disk's clock.
fn stamp(repository: &Repository) -> Option<String> {
    let file = repository.git_dir.join("index").symlink_metadata().ok().filter(|file| file.len() >= LARGE_INDEX)?;
    let is_settled = u64::try_from(file.ctime()).ok()? + 2 < UNIX_EPOCH.elapsed().ok()?.as_secs();
    is_settled.then(|| format!("{} {} {} {}.{}", file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn read(repository: &Repository) -> Option<State> {
    let bytes = disk::read(&repository.git_dir.join("index"), LARGEST_INDEX).ok()?;
    let config = Config::read(&repository.common_dir.join("config"));
    let sha256 = config.last("extensions.objectformat").is_some_and(|format| format == "sha256");
    let hash = if sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 };
    let options = gix_index::decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(LARGEST_INDEX as usize),
        ..Default::default()
    };
    State::from_bytes(&bytes, UNIX_EPOCH.into(), hash, options).ok().map(|(state, _checksum)| state)
}

/// The regular files in `folder`, or none if they are too many.
fn files_in(whole: &State, folder: &Path) -> Vec<(PathBuf, Tracked)> {
    let entries = whole.prefixed_entries(folder.join("").as_os_str().as_bytes().into()).unwrap_or_default();
    let files = entries.iter().filter(|entry| [Mode::FILE, Mode::FILE_EXECUTABLE].contains(&entry.mode));
    let files = files.filter_map(|entry| Some((path_of(whole, entry)?, tracked(entry))));
    Some(files.take(MOST_IN_FOLDER + 1).collect::<Vec<_>>())
        .filter(|files| files.len() <= MOST_IN_FOLDER)
        .unwrap_or_default()
}

fn folders_with(whole: &State, names: &[String]) -> Vec<PathBuf> {
    // Every entry is tried, and most names have no wildcard, so those are compared directly.
    let (patterns, plain): (Vec<&String>, Vec<&String>) = names.iter().partition(|name| name.contains('*'));
    let patterns: Vec<Wildcard> = patterns.into_iter().cloned().map(Wildcard::from).collect();
    let is_named = |entry: &&Entry| {
        let name = entry.path(whole).rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        plain.iter().any(|plain| plain.as_bytes() == name) || Wildcard::any(&patterns, OsStr::from_bytes(name))
    };
    let files = whole.entries().iter().filter(is_named).filter_map(|entry| path_of(whole, entry));
    let folders: BTreeSet<PathBuf> = files.filter_map(|file| file.parent().map(Path::to_owned)).collect();
    folders.into_iter().collect()
}

/// A box can write anything into the index, so a path that leaves the worktree is dropped.
fn path_of(whole: &State, entry: &Entry) -> Option<PathBuf> {
    let path = Path::new(OsStr::from_bytes(entry.path(whole)));
    path.components().all(|part| matches!(part, Component::Normal(_))).then(|| path.to_owned())
}

fn tracked(entry: &Entry) -> Tracked {
    Tracked {
        size: entry.stat.size.into(),
        modified: UNIX_EPOCH + Duration::new(entry.stat.mtime.secs.into(), entry.stat.mtime.nsecs),
        executable: entry.mode == Mode::FILE_EXECUTABLE,
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn repository(folder: &Path, format: &str) -> Repository {
        let script = format!(
            "git init -q --object-format={format}; mkdir -p a/b c d; echo text >a/b/go.mod; touch c/x.csproj d/x; git add ."
        );
        let mut shell = Command::new("sh");
        shell.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", folder);
        assert!(shell.args(["-ec", &script]).current_dir(folder).status().unwrap().success());
        Repository::at(&folder.canonicalize().unwrap()).unwrap()
    }

    #[test]
    fn content_is_compared_with_the_index_in_both_hash_formats() {
        for format in ["sha1", "sha256"] {
            let temp = tempfile::tempdir().unwrap();
            let (root, mut indexes) = (repository(temp.path(), format).root, Indexes::default());
            assert!(indexes.holds(&root.join("a/b/go.mod"), b"text\n"));
            assert!(!indexes.holds(&root.join("a/b/go.mod"), b"text"));
            assert_eq!(indexes.blob_id(&root.join("untracked")), None);
        }
    }

    #[test]
    fn an_index_cache_answers_only_for_the_manifests_that_it_was_asked_about() {
        let temp = tempfile::tempdir().unwrap();
        let (repository, mut indexes) = (repository(temp.path(), "sha1"), Indexes::default());
        let released = r#"{"stamp": "1", "submodules": [], "files": {}, "folders": {}}"#;
        let index = Index { index_cache: serde_json::from_str(released).unwrap(), whole: OnceCell::new() };
        indexes.by_root.insert(repository.root.clone(), index);
        assert_eq!(indexes.manifest_folders(&repository, &["go.mod".into()]), [Path::new("a/b")]);
        assert_eq!(indexes.manifest_folders(&repository, &["*.csproj".into()]), [Path::new("c")]);
    }
}
