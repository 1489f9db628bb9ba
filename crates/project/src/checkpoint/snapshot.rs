//! The contents of one checkpoint, and how they are stored as a commit. docs/checkpoints.md describes the format.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use super::modes::Modes;
use super::names::{GitName, join, name_of, split, text_of};
use super::nofollow;
use super::store_git::Git;

/// The blobs in a checkpoint's commit. Besides these, it has the trees `files` and `git`.
const PARTS: [&str; 8] = ["ignore", "left-out", "branch", "refs", "staged", "undone", "unsaved", "modes"];
/// In [`RepoState::unsaved`], this replaces the object id of a ref that points to no valid object.
pub const NO_OBJECT: &str = "-";
/// In [`RepoState::unsaved`], this name means that the refs could not be listed at all.
pub const ALL_REFS: &[u8] = b"refs/";
pub const STASH: &[u8] = b"refs/stash";
/// Only the newest stash has a ref. The older ones are saved among the refs under this prefix, followed by a number.
pub const OLDER_STASH: &str = "stash/";

/// The state of a project at one moment. Its objects are in the store, whether or not it has been committed.
pub struct Snapshot {
    /// The id of the tree that holds the project's files.
    pub files: String,
    /// All ignore rules, combined into one file that applies from the project's root.
    pub ignore: Vec<u8>,
    /// The hidden paths, unreadable files and linked worktrees, which were not saved. An undo leaves them alone.
    pub left_out: PathSet,
    pub modes: Modes,
    pub repo: RepoState,
}

/// The state of the project's repository. Every field is empty if the project had none.
#[derive(Default, Clone)]
pub struct RepoState {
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
#[derive(Default)]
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

    /// The commits at which a shallow clone's history ends.
    pub fn shallow(&self, git: &Git) -> io::Result<Vec<u8>> {
        let blob = self.git_files.get("shallow");
        blob.map_or(Ok(Vec::new()), |blob| git.store("cat-file blob").arg(blob).bytes())
    }
}

impl Snapshot {
    pub fn load(git: &Git, id: u32) -> io::Result<Self> {
        let (mut files, mut parts) = (None, [const { Vec::new() }; PARTS.len()]);
        let names = PARTS.iter().chain(&["files"]).map(|part| format!("{}:{part}", ref_of(id)));
        git.read_each(names, |position, found| {
            match (parts.get_mut(position), found) {
                (Some(part), Some((_, content))) => _ = content.read_to_end(part)?,
                (None, Some((tree, _))) => files = Some(tree.to_owned()),
                (Some(_), None) => return Err(io::Error::other(format!("checkpoint {id} is damaged"))),
                // A project with no files has no `files` entry, because git does not store empty folders.
                (None, None) => {}
            }
            Ok(())
        })?;
        let files = files.map_or_else(|| git.store("hash-object -t tree --stdin").line(), Ok)?;
        let entries = git.store("ls-tree -r -z").arg(ref_of(id)).arg("git").names()?;
        let git_files = entries.iter().filter_map(|line| {
            let (metadata, name) = str::from_utf8(line).ok()?.split_once("\tgit/")?;
            Some((name.to_owned(), metadata.rsplit(' ').next()?.to_owned()))
        });
        let [ignore, left_out, branch, refs, staged, undone_branch, unsaved, modes] = parts;
        let repo = RepoState {
            branch,
            refs: parse_refs(&refs),
            unsaved: parse_refs(&unsaved),
            staged: text_of(&staged),
            git_files: git_files.collect(),
            undone_branch,
        };
        Ok(Self {
            files,
            ignore,
            left_out: split(&left_out, 0).map(<[u8]>::to_vec).collect(),
            modes: Modes::parse(&modes),
            repo,
        })
    }

    /// Writes the commit for checkpoint `id`, and flushes its ref to disk.
    pub fn commit(&self, git: &Git, id: u32) -> io::Result<()> {
        let repo = &self.repo;
        let [refs, unsaved] = [&repo.refs, &repo.unsaved]
            .map(|refs| join(refs.iter().map(|(name, object)| [object.as_bytes(), b" ", name].concat()), b'\n'));
        let (left_out, modes) = (join(&self.left_out.0, 0), self.modes.bytes());
        let parts: [&[u8]; PARTS.len()] = [
            &self.ignore,
            &left_out,
            &repo.branch,
            &refs,
            repo.staged.as_bytes(),
            &repo.undone_branch,
            &unsaved,
            &modes,
        ];
        let name = ref_of(id);
        let mut script =
            format!("commit {name}\ncommitter ralph-box <> now\ndata 0\nM 040000 {} files\n", self.files).into_bytes();
        for (name, blob) in &repo.git_files {
            script.extend(format!("M 100644 {blob} git/{name}\n").bytes());
        }
        for (name, content) in PARTS.iter().zip(parts) {
            script.extend(
                [format!("M 100644 inline {name}\ndata {}\n", content.len()).as_bytes(), content, b"\n"].concat(),
            );
        }
        // A helper that was killed while it wrote a checkpoint with this id may have left the ref locked.
        nofollow::try_remove(&git.args.store.join(format!("{name}.lock")));
        git.store("fast-import --quiet --force --date-format=now").input(&script)?.bytes()?;
        std::fs::File::open(git.args.store.join(name))?.sync_all()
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

fn ref_of(id: u32) -> String {
    format!("refs/checkpoints/{id}")
}
