//! The arguments that the launcher passes to the checkpoint helper.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use policy::Wildcard;

use crate::git::Repository;

/// Describes the project to the helper. It is passed as `name=path` arguments after the task, not as JSON, because
/// paths need not be UTF-8. The paths in `hidden`, `read_only`, `writable` and `guarded` are relative to `root`.
#[derive(Clone, Default)]
pub struct HelperArgs {
    /// The git program to run.
    pub git: PathBuf,
    pub store: PathBuf,
    pub root: PathBuf,
    pub repository: Option<Repository>,
    /// The user's global ignore file (`core.excludesFile`).
    pub excludes: Option<PathBuf>,
    /// Secrets and denied paths, which are neither saved nor restored.
    pub hidden: Vec<PathBuf>,
    /// Guarded and read-only paths, which are saved but not restored.
    pub read_only: Vec<PathBuf>,
    /// Paths with a read-write rule of their own, as from `--rw`. An undo restores these even if they are guarded.
    pub writable: Vec<PathBuf>,
    /// The names of guarded files. An undo must not create such a file, since it would be quarantined at once.
    pub guarded_names: Vec<PathBuf>,
    /// The names of folders, such as `node_modules`, in which nothing is guarded.
    pub skipped_folders: Vec<PathBuf>,
    /// The guarded paths that exist, and those that git's config or a link makes guarded even if they don't.
    pub guarded: Vec<PathBuf>,
    /// For a task on a private copy, the copy's folder in the state folder.
    pub copy: Option<PathBuf>,
    /// For making a copy, the project's folder in the state folder, from which the copy's home starts.
    pub state: Option<PathBuf>,
}

impl HelperArgs {
    pub fn to_args(&self) -> Vec<OsString> {
        let mut pairs = vec![("git", &self.git), ("store", &self.store), ("root", &self.root)];
        pairs.extend(self.repository.iter().flat_map(|it| [("git-dir", &it.git_dir), ("common-dir", &it.common_dir)]));
        let optional = [("excludes", &self.excludes), ("copy", &self.copy), ("state", &self.state)];
        pairs.extend(optional.into_iter().filter_map(|(name, path)| Some((name, path.as_ref()?))));
        let lists = [
            ("hidden", &self.hidden),
            ("read-only", &self.read_only),
            ("writable", &self.writable),
            ("name", &self.guarded_names),
            ("skipped", &self.skipped_folders),
            ("guarded", &self.guarded),
        ];
        pairs.extend(lists.into_iter().flat_map(|(name, paths)| paths.iter().map(move |path| (name, path))));
        pairs
            .into_iter()
            .map(|(name, path)| [name.as_ref(), "=".as_ref(), path.as_os_str()].into_iter().collect())
            .collect()
    }

    pub fn parse(words: &[OsString]) -> Option<Self> {
        let all = |name: &str| -> Vec<PathBuf> {
            let values =
                words.iter().filter_map(|word| word.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            values.map(|value| OsStr::from_bytes(value).into()).collect()
        };
        let root = all("root").pop()?;
        let folders = all("git-dir").pop().zip(all("common-dir").pop());
        Some(Self {
            git: all("git").pop()?,
            store: all("store").pop()?,
            repository: folders.map(|(git_dir, common_dir)| Repository { root: root.clone(), git_dir, common_dir }),
            root,
            excludes: all("excludes").pop(),
            hidden: all("hidden"),
            read_only: all("read-only"),
            writable: all("writable"),
            guarded_names: all("name"),
            skipped_folders: all("skipped"),
            guarded: all("guarded"),
            copy: all("copy").pop(),
            state: all("state").pop(),
        })
    }

    /// Whether a folder of this name holds dependencies or build output.
    pub fn is_skipped(&self, name: &OsStr) -> bool {
        self.skipped_folders.iter().any(|pattern| Wildcard::from(pattern.to_string_lossy().into_owned()).matches(name))
    }
}
