//! A copy of a repository's refs at one moment. It is taken at every launch, so it is parsed only on demand.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use gix_hash::{Kind, ObjectId};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sys::disk::{self, FileType};

use crate::git::Repository;

const MOST_FILES: usize = 50_000;
const LARGEST_REF: u64 = 4096;
/// For `packed-refs`, `shallow`, the new part of a reflog, and all loose refs together.
const LARGEST_LIST: u64 = 16 << 20;
/// Git's own limit on a chain of symbolic refs.
const DEEPEST_SYMREF: usize = 5;

/// Names are relative to the common directory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Refs {
    /// Each loose ref's name and content, with every worktree's HEAD.
    loose: Vec<(String, String)>,
    packed: String,
    shallow: String,
    /// The length of each reflog that can hold a commit that no ref does.
    logs: BTreeMap<String, u64>,
}

/// What the refs point at, in hex.
#[derive(Default, Serialize, Deserialize)]
pub struct Tips {
    /// HEADs, branches and tags.
    pub local: Vec<String>,
    /// Remote-tracking branches, the stash and all else.
    pub other: Vec<String>,
    pub shallow: Vec<String>,
}

impl Refs {
    /// `None` if git might see a ref that this can't, as behind a link or in a reftable.
    pub fn read(common_dir: &Path) -> Option<Self> {
        let mut git_dirs = vec![PathBuf::new()];
        for (name, kind) in list(&common_dir.join("worktrees"))? {
            git_dirs.extend((kind != FileType::RegularFile).then(|| Path::new("worktrees").join(name)));
        }
        let mut files: Vec<_> = git_dirs.iter().map(|git_dir| git_dir.join("HEAD")).collect();
        let (mut folders, mut count) = (vec![PathBuf::from("refs")], files.len());
        while let Some(folder) = folders.pop() {
            for (name, kind) in list(&common_dir.join(&folder))? {
                count += 1;
                if kind == FileType::Directory { &mut folders } else { &mut files }.push(folder.join(name));
            }
            (count <= MOST_FILES).then_some(())?;
        }
        files.sort_unstable();

        let mut refs = Self {
            packed: text(&common_dir.join("packed-refs"), LARGEST_LIST)?,
            shallow: text(&common_dir.join("shallow"), LARGEST_LIST)?,
            ..Self::default()
        };
        let mut size = 0;
        for file in files {
            let content = text(&common_dir.join(&file), LARGEST_REF)?;
            size += (file.as_os_str().len() + content.len()) as u64;
            let is_hidden = |name: &str| !name.starts_with("refs/") || name == "refs/heads/.invalid";
            if size > LARGEST_LIST || symbolic_target(&content).is_some_and(is_hidden) {
                return None;
            }
            refs.loose.push((file.to_string_lossy().into_owned(), content));
        }
        for log in git_dirs.iter().map(|git_dir| git_dir.join("logs/HEAD")).chain(["logs/refs/stash".into()]) {
            if let Ok(stat) = disk::stat(&common_dir.join(&log)) {
                refs.logs.insert(log.to_string_lossy().into_owned(), stat.st_size.unsigned_abs());
            }
        }
        Some(refs)
    }

    pub fn tips(&self) -> Option<Tips> {
        let mut all: BTreeMap<_, _> = packed(&self.packed)?.into_iter().map(|(name, id)| (name, vec![id])).collect();
        for (name, _) in &self.loose {
            all.remove(name);
        }
        // Names that are not UTF-8 can come out the same, so a name may have several ids.
        for (name, content) in &self.loose {
            all.entry(name.clone()).or_default().extend(leading_id(content));
        }
        let mut tips = Tips { shallow: self.shallow.lines().filter_map(leading_id).collect(), ..Tips::default() };
        for (name, ids) in all {
            let is_local = ["HEAD", "worktrees/", "refs/heads/", "refs/tags/"].iter().any(|it| name.starts_with(it));
            if is_local { &mut tips.local } else { &mut tips.other }.extend(ids);
        }
        Some(tips)
    }

    /// The commit that `worktree` had checked out.
    pub fn head(&self, worktree: &Repository) -> Option<String> {
        let loose = |name: &str| self.loose.iter().find(|(own, _)| own == name).map(|(_, content)| content.clone());
        resolve_head(worktree, loose, || Some(self.packed.clone()))
    }

    /// The commits that the reflogs gained since `earlier`. A box need not leave any, so trouble here is ignored.
    pub fn logged_since(&self, earlier: &Self, common_dir: &Path) -> Vec<String> {
        let mut added = Vec::new();
        for (name, length) in self.logs.iter().filter(|&(name, length)| earlier.logs.get(name) != Some(length)) {
            let start = earlier.logs.get(name).copied().filter(|old| old < length).unwrap_or(0);
            let _ = disk::open_file(&common_dir.join(name), OFlags::RDONLY).and_then(|mut file| {
                file.seek(SeekFrom::Start(start))?;
                file.take(LARGEST_LIST.saturating_sub(added.len() as u64)).read_to_end(&mut added)
            });
            added.push(b'\n');
        }
        let lines = gix_ref::file::log::iter::forward(&added).flatten();
        lines.filter_map(|line| leading_id(std::str::from_utf8(line.new_oid).ok()?)).collect()
    }
}

/// The commit that `worktree` has checked out now.
pub fn present_head(worktree: &Repository) -> Option<String> {
    let loose = |name: &str| text(&worktree.common_dir.join(name), LARGEST_REF).filter(|content| !content.is_empty());
    resolve_head(worktree, loose, || text(&worktree.common_dir.join("packed-refs"), LARGEST_LIST))
}

fn resolve_head(
    worktree: &Repository,
    loose: impl Fn(&str) -> Option<String>,
    packed_refs: impl FnOnce() -> Option<String>,
) -> Option<String> {
    let mut name = worktree.git_dir.strip_prefix(&worktree.common_dir).ok()?.join("HEAD").to_str()?.to_owned();
    for _ in 0..=DEEPEST_SYMREF {
        let Some(content) = loose(&name) else {
            return packed(&packed_refs()?)?.into_iter().find(|(own, _)| *own == name).map(|(_, id)| id);
        };
        match symbolic_target(&content) {
            Some(target) if target.starts_with("refs/") && !target.contains("..") => name = target.to_owned(),
            _ => return leading_id(&content),
        }
    }
    None
}

fn packed(text: &str) -> Option<Vec<(String, String)>> {
    let Some(first) = text.lines().find(|line| !line.starts_with('#')) else { return Some(Vec::new()) };
    // Not from the repository's config, which a box can change.
    let hash = if first.find(' ') == Some(Kind::Sha256.len_in_hex()) { Kind::Sha256 } else { Kind::Sha1 };
    let lines = gix_ref::packed::Iter::new(text.as_bytes(), hash).ok()?;
    lines
        .map(|line| line.ok().and_then(|it| Some((it.name.to_string(), leading_id(&it.target.to_string())?))))
        .collect()
}

fn symbolic_target(content: &str) -> Option<&str> {
    content.strip_prefix("ref:").map(str::trim)
}

/// As lenient as git about case and what follows, so that a box can't write a ref that only git reads.
fn leading_id(text: &str) -> Option<String> {
    let hex = text.split(|letter: char| !letter.is_ascii_hexdigit()).next()?;
    ObjectId::from_hex(hex.as_bytes()).ok().filter(|id| !id.is_null()).map(|id| id.to_string())
}

/// Empty if the file is missing.
fn text(path: &Path, limit: u64) -> Option<String> {
    match disk::read(path, limit) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Some(String::new()),
        read => Some(String::from_utf8_lossy(&read.ok()?).into_owned()),
    }
}

/// Empty if the folder is missing.
fn list(folder: &Path) -> Option<Vec<(std::ffi::OsString, FileType)>> {
    match disk::list(folder) {
        Err(Errno::NOENT) => Some(Vec::new()),
        listed => listed.ok(),
    }
}
