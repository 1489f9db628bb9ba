//! What passes from the launcher to the command of an errand's box.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::git::Repository;

/// What the errand's command is told, as `name=path` arguments after its own.
#[derive(Default)]
pub struct HelperArgs {
    pub git: PathBuf,
    pub store: PathBuf,
    pub root: PathBuf,
    pub repository: Option<Repository>,
    /// The user's own ignore rules.
    pub excludes: Option<PathBuf>,
    /// From the root, like the rest: secrets and denied paths.
    pub hidden: Vec<PathBuf>,
    /// Guarded and read-only paths.
    pub fixed: Vec<PathBuf>,
    /// The paths that are granted by name, which lifts a guard.
    pub lifted: Vec<PathBuf>,
    /// What would be quarantined if it appeared.
    pub guarded_names: Vec<PathBuf>,
    /// The names of the folders in which it would not.
    pub unwalked: Vec<PathBuf>,
}

impl HelperArgs {
    pub fn words(&self) -> Vec<OsString> {
        let mut pairs = vec![("git", &self.git), ("store", &self.store), ("root", &self.root)];
        pairs.extend(self.repository.iter().flat_map(|it| [("git-dir", &it.git_dir), ("common-dir", &it.common_dir)]));
        pairs.extend(self.excludes.iter().map(|path| ("excludes", path)));
        let lists = [
            ("hidden", &self.hidden),
            ("fixed", &self.fixed),
            ("lifted", &self.lifted),
            ("name", &self.guarded_names),
            ("unwalked", &self.unwalked),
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
            fixed: all("fixed"),
            lifted: all("lifted"),
            guarded_names: all("name"),
            unwalked: all("unwalked"),
        })
    }
}
