//! A snapshot is the state of a project at one moment. A checkpoint is one, and so is each side of a copy's merge.
//! `snapshot_format` stores it as a commit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fmt, io};

use super::modes::Modes;
use super::names::{GitName, name_of, split, text_of};
use super::store_git::Git;

/// In [`RepoState::unsaved`], this replaces the object id of a ref that points to no valid object.
pub const NO_OBJECT: &str = "-";
/// In [`RepoState::unsaved`], this name means that the refs could not be listed at all.
pub const ALL_REFS: &[u8] = b"refs/";
pub const STASH: &[u8] = b"refs/stash";
/// Only the newest stash has a ref. The older ones are saved among the refs under this prefix, followed by a number.
pub const OLDER_STASH: &str = "stash/";

/// The state of a project at one moment. Its objects are in the store, whether or not it has been committed.
#[derive(Clone)]
pub struct Snapshot {
    /// The id of the tree that holds the project's files.
    pub files: String,
    /// All ignore rules, combined into one file that applies from the project's root.
    pub ignore: Vec<u8>,
    /// The hidden paths, unreadable files and linked worktrees, which were not saved. An undo leaves them alone.
    pub left_out: PathSet,
    pub modes: Modes,
    pub repo: RepoState,
    /// The submodules and other repositories inside the project, by the path of their worktree.
    pub nested: BTreeMap<GitName, RepoState>,
    /// Things that existed but that no snapshot can hold, such as Git LFS's objects. An undo names those that are gone.
    pub unrestorable: BTreeSet<GitName>,
    /// The ignored files, and the ignored folders, each with a final slash.
    pub ignored: BTreeSet<GitName>,
}

/// The ref of a snapshot in the store.
#[derive(Clone, Copy)]
pub enum SnapshotName {
    Checkpoint(u32),
    /// In a copy's store, the copy as it was made.
    CopyStart,
    /// In a copy's store, the copy as it was last looked at.
    CopyNow,
    /// In the project's store, what the project will be once a copy has been applied.
    Merged,
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Checkpoint(id) => write!(out, "refs/checkpoints/{id}"),
            Self::CopyStart => out.write_str("refs/copy/start"),
            Self::CopyNow => out.write_str("refs/copy/now"),
            Self::Merged => out.write_str("refs/copy/merged"),
        }
    }
}

/// The state of one repository. Every field is empty if the project had none.
#[derive(Default, Clone, PartialEq)]
pub struct RepoState {
    /// For a nested repository, its git directory. The path is relative to the project's root if it is beneath it.
    pub git_dir: GitName,
    /// The ref that was checked out. It is empty if HEAD was detached.
    pub branch: GitName,
    /// Maps each ref to its object. It includes `HEAD`, if that pointed to a commit.
    pub refs: BTreeMap<GitName, String>,
    /// The refs that existed, but whose history could not be copied.
    pub unsaved: BTreeMap<GitName, String>,
    /// A digest of the index's entries, which does not change when git only refreshes them.
    pub staged: String,
    /// Maps the saved files of the git directory, such as the index, to their blobs.
    pub git_files: BTreeMap<String, String>,
    /// If an undo took this checkpoint, the branch that it was about to move. Undoing that undo moves it back.
    pub undone_branch: GitName,
}

/// A set of paths, each of which also covers everything beneath it.
#[derive(Default, Clone)]
pub struct PathSet(pub BTreeSet<GitName>);

impl PathSet {
    pub fn of(paths: &[PathBuf]) -> Self {
        paths.iter().map(|path| name_of(path)).collect()
    }

    /// Returns the path in the set that is `name` or a folder above it.
    pub fn covering<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        self.0.first()?;
        let ends = name.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(end, _)| end).chain([name.len()]);
        ends.map(|end| &name[..end]).find(|above| self.0.contains(*above))
    }

    /// Whether the set has a path beneath `folder`, which is empty for the project's root.
    pub fn has_beneath(&self, folder: &[u8]) -> bool {
        let prefix = if folder.is_empty() { Vec::new() } else { [folder, b"/"].concat() };
        self.0.range(prefix.clone()..).next().is_some_and(|name| name.starts_with(&prefix))
    }

    pub fn covers(&self, name: &[u8]) -> bool {
        self.covering(name).is_some()
    }
}

impl FromIterator<GitName> for PathSet {
    fn from_iter<I: IntoIterator<Item = GitName>>(names: I) -> Self {
        Self(names.into_iter().collect())
    }
}

impl RepoState {
    pub fn is_repository(&self) -> bool {
        !self.branch.is_empty() || !self.refs.is_empty() || self.unsaved.contains_key(b"HEAD".as_slice())
    }

    /// Returns the ref's object if its history is not saved, which means that moving the ref could lose commits.
    pub fn unsaved_object(&self, name: &[u8]) -> Option<&String> {
        self.unsaved.get(name).filter(|object| *object != NO_OBJECT)
    }

    /// Whether the ref existed, or may have existed, but was not saved.
    pub fn failed_to_save(&self, name: &[u8]) -> bool {
        !self.refs.contains_key(name) && (self.unsaved.contains_key(name) || self.unsaved.contains_key(ALL_REFS))
    }

    pub fn head(&self) -> Option<&String> {
        self.refs.get(b"HEAD".as_slice())
    }

    /// The parts that an agent's work changes, for comparing two states.
    pub fn work(&self) -> impl PartialEq {
        (&self.branch, &self.refs, &self.unsaved, &self.staged)
    }

    /// The commits at which a shallow clone's history ends.
    pub fn shallow(&self, git: &Git) -> io::Result<Vec<u8>> {
        let blob = self.git_files.get("shallow");
        blob.map_or(Ok(Vec::new()), |blob| git.store("cat-file blob").arg(blob).bytes())
    }
}

impl Snapshot {
    /// Lists every repository with the path of its worktree. The project's own comes first, with an empty path.
    pub fn repos(&self) -> impl Iterator<Item = (&[u8], &RepoState)> {
        let nested = self.nested.iter().map(|(path, repo)| (path.as_slice(), repo));
        [(b"".as_slice(), &self.repo)].into_iter().filter(|(_, repo)| repo.is_repository()).chain(nested)
    }

    pub fn repo_at(&self, path: &[u8]) -> Option<&RepoState> {
        if path.is_empty() { Some(&self.repo).filter(|repo| repo.is_repository()) } else { self.nested.get(path) }
    }

    pub fn set_repo(&mut self, path: &[u8], repo: RepoState) {
        if path.is_empty() { self.repo = repo } else { drop(self.nested.insert(path.to_vec(), repo)) }
    }
}

/// Parses lines of the form `OBJECT NAME`. It skips other lines, such as a symbolic ref's, which has a third field.
pub fn parse_refs(lines: &[u8]) -> BTreeMap<GitName, String> {
    let parse = |line: &[u8]| match split(line, b' ').collect::<Vec<_>>()[..] {
        [object, name] => Some((name.to_vec(), text_of(object))),
        _ => None,
    };
    split(lines, b'\n').filter_map(parse).collect()
}
