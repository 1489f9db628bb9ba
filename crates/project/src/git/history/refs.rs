//! A snapshot of a repository's refs. Every launch takes one, so it keeps the files' text and parses it only on demand.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use gix_hash::{Kind, ObjectId};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sys::disk::{self, FileType};

use crate::git::Repository;

const MAX_FILES: usize = 50_000;
const MAX_REF_SIZE: u64 = 4096;
/// The limit on each of these: `packed-refs`, `shallow`, the new parts of the reflogs, and all loose refs together.
const MAX_LIST_SIZE: u64 = 16 << 20;
/// Git's own limit on a chain of symbolic refs.
const MAX_SYMREF_DEPTH: usize = 5;

/// The snapshot. Its names are relative to the common directory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Refs {
    /// The name and content of each loose ref, and of every worktree's HEAD.
    loose: Vec<(String, String)>,
    packed: String,
    shallow: String,
    /// The sizes of the reflogs of each HEAD and of the stash, which can name a commit that no ref reaches.
    logs: BTreeMap<String, u64>,
}

/// The ids that the refs point at, in hex.
#[derive(Default, Serialize, Deserialize)]
pub struct Tips {
    /// HEADs, branches and tags.
    pub local: Vec<String>,
    /// Remote-tracking branches, the stash and every other ref.
    pub other: Vec<String>,
    /// The commits at which a shallow clone's history ends.
    pub shallow: Vec<String>,
}

impl Refs {
    /// Returns `None` if git might see a ref that this code can't read, such as one behind a link or in a reftable.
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
            (count <= MAX_FILES).then_some(())?;
        }
        files.sort_unstable();

        let mut refs = Self {
            packed: text(&common_dir.join("packed-refs"), MAX_LIST_SIZE)?,
            shallow: text(&common_dir.join("shallow"), MAX_LIST_SIZE)?,
            ..Self::default()
        };
        let mut size = 0;
        for file in files {
            let content = text(&common_dir.join(&file), MAX_REF_SIZE)?;
            size += (file.as_os_str().len() + content.len()) as u64;
            let is_hidden = |name: &str| !name.starts_with("refs/") || name == "refs/heads/.invalid";
            if size > MAX_LIST_SIZE || symbolic_target(&content).is_some_and(is_hidden) {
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
        // Different names that are not UTF-8 can convert to the same string, so a name may have several ids.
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

    /// The commit that `worktree` had checked out when the snapshot was taken.
    pub fn head(&self, worktree: &Repository) -> Option<String> {
        let loose = |name: &str| self.loose.iter().find(|(own, _)| own == name).map(|(_, content)| content.clone());
        resolve_head(worktree, loose, || Some(self.packed.clone()))
    }

    /// The commits added to the reflogs since `earlier`. Errors are ignored, as a box could delete the reflogs anyway.
    pub fn logged_since(&self, earlier: &Self, common_dir: &Path) -> Vec<String> {
        let mut added = Vec::new();
        for (name, length) in self.logs.iter().filter(|&(name, length)| earlier.logs.get(name) != Some(length)) {
            let start = earlier.logs.get(name).copied().filter(|old| old < length).unwrap_or(0);
            let _ = disk::open_file(&common_dir.join(name), OFlags::RDONLY).and_then(|mut file| {
                file.seek(SeekFrom::Start(start))?;
                file.take(MAX_LIST_SIZE.saturating_sub(added.len() as u64)).read_to_end(&mut added)
            });
            added.push(b'\n');
        }
        let lines = gix_ref::file::log::iter::forward(&added).flatten();
        lines.filter_map(|line| leading_id(std::str::from_utf8(line.new_oid).ok()?)).collect()
    }
}

/// The commit that `worktree` has checked out now.
pub fn current_head(worktree: &Repository) -> Option<String> {
    let loose = |name: &str| text(&worktree.common_dir.join(name), MAX_REF_SIZE).filter(|content| !content.is_empty());
    resolve_head(worktree, loose, || text(&worktree.common_dir.join("packed-refs"), MAX_LIST_SIZE))
}

fn resolve_head(
    worktree: &Repository,
    loose: impl Fn(&str) -> Option<String>,
    packed_refs: impl FnOnce() -> Option<String>,
) -> Option<String> {
    let mut name = worktree.git_dir.strip_prefix(&worktree.common_dir).ok()?.join("HEAD").to_str()?.to_owned();
    for _ in 0..=MAX_SYMREF_DEPTH {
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
    // The id's length shows the hash algorithm. The repository's config is not used, because a box can change it.
    let hash = if first.find(' ') == Some(Kind::Sha256.len_in_hex()) { Kind::Sha256 } else { Kind::Sha1 };
    let lines = gix_ref::packed::Iter::new(text.as_bytes(), hash).ok()?;
    lines
        .map(|line| line.ok().and_then(|it| Some((it.name.to_string(), leading_id(&it.target.to_string())?))))
        .collect()
}

fn symbolic_target(content: &str) -> Option<&str> {
    content.strip_prefix("ref:").map(str::trim)
}

/// Parses the id at the start of `text`. Like git, it accepts either case and ignores what follows, so that a box can't
/// write a ref that only git reads.
fn leading_id(text: &str) -> Option<String> {
    let hex = text.split(|letter: char| !letter.is_ascii_hexdigit()).next()?;
    ObjectId::from_hex(hex.as_bytes()).ok().filter(|id| !id.is_null()).map(|id| id.to_string())
}

/// Reads a file. A missing file counts as empty.
fn text(path: &Path, limit: u64) -> Option<String> {
    match disk::read(path, limit) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Some(String::new()),
        read => Some(String::from_utf8_lossy(&read.ok()?).into_owned()),
    }
}

/// Lists a folder. A missing folder counts as empty.
fn list(folder: &Path) -> Option<Vec<(std::ffi::OsString, FileType)>> {
    match disk::list(folder) {
        Err(Errno::NOENT) => Some(Vec::new()),
        listed => listed.ok(),
    }
}
