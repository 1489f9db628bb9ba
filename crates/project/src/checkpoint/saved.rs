//! One checkpoint, as a commit in the store.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use super::git::Git;
use super::modes::Modes;
use super::{Name, join, name_of, place, split, text_of};

/// The blobs beside the trees `files` and `git`.
const PARTS: [&str; 8] = ["ignore", "left-out", "branch", "refs", "staged", "undone", "unsaved", "modes"];
/// Among the unsaved refs: the object of one that has none, and the name for all that could not be listed.
pub const NO_OBJECT: &str = "-";
pub const ALL_REFS: &[u8] = b"refs/";
pub const STASH: &[u8] = b"refs/stash";
/// With a number, it stands among the refs for a stash beneath the newest.
pub const OLDER_STASH: &str = "stash/";

pub struct Saved {
    /// The tree of the project's files.
    pub files: String,
    /// Every ignore rule, as one file for the root.
    pub ignore: Vec<u8>,
    /// What was hidden, could not be read or was a linked worktree. An undo leaves it alone.
    pub left_out: Paths,
    pub modes: Modes,
    pub history: History,
}

/// All empty if the project was no repository.
#[derive(Default, Clone)]
pub struct History {
    /// The ref that was checked out. Empty if HEAD was detached.
    pub branch: Name,
    /// Each with its object, and `HEAD` too if it had a commit.
    pub refs: BTreeMap<Name, String>,
    /// The refs that were there, but whose history could not be copied.
    pub unsaved: BTreeMap<Name, String>,
    /// A digest of the index's entries, which does not change when git only refreshes them.
    pub staged: String,
    /// The files of the git directory, such as the index, each with its blob.
    pub state: BTreeMap<String, String>,
    /// The branch that was about to be moved, in a checkpoint that an undo took.
    pub undone: Name,
}

/// Paths that stand for all beneath them.
#[derive(Default)]
pub struct Paths(pub BTreeSet<Name>);

impl Paths {
    pub fn of(paths: &[PathBuf]) -> Self {
        paths.iter().map(|path| name_of(path)).collect()
    }

    pub fn covering<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        self.0.first()?;
        let ends = name.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(end, _)| end).chain([name.len()]);
        ends.map(|end| &name[..end]).find(|above| self.0.contains(*above))
    }

    pub fn cover(&self, name: &[u8]) -> bool {
        self.covering(name).is_some()
    }
}

impl FromIterator<Name> for Paths {
    fn from_iter<I: IntoIterator<Item = Name>>(names: I) -> Self {
        Self(names.into_iter().collect())
    }
}

impl History {
    pub fn is_repository(&self) -> bool {
        !self.branch.is_empty() || !self.refs.is_empty() || self.unsaved.contains_key(b"HEAD".as_slice())
    }

    /// The object of a ref that moving it would lose.
    pub fn at_risk(&self, name: &[u8]) -> Option<&String> {
        self.unsaved.get(name).filter(|object| *object != NO_OBJECT)
    }

    /// Whether the ref was there, or may have been, and is not saved.
    pub fn lacks(&self, name: &[u8]) -> bool {
        !self.refs.contains_key(name) && (self.unsaved.contains_key(name) || self.unsaved.contains_key(ALL_REFS))
    }

    pub fn head(&self) -> Option<&String> {
        self.refs.get(b"HEAD".as_slice())
    }

    /// The commits at which a shallow clone's history ends.
    pub fn shallow(&self, git: &Git) -> io::Result<Vec<u8>> {
        let blob = self.state.get("shallow");
        blob.map_or(Ok(Vec::new()), |blob| git.store("cat-file blob").arg(blob).bytes())
    }
}

impl Saved {
    pub fn load(git: &Git, id: u32) -> io::Result<Self> {
        let (mut files, mut parts) = (None, [const { Vec::new() }; PARTS.len()]);
        let names = PARTS.iter().chain(&["files"]).map(|part| format!("{}:{part}", ref_of(id)));
        git.read_each(names, |place, found| {
            match (parts.get_mut(place), found) {
                (Some(part), Some((_, content))) => _ = content.read_to_end(part)?,
                (None, Some((tree, _))) => files = Some(tree.to_owned()),
                (Some(_), None) => return Err(io::Error::other(format!("checkpoint {id} is damaged"))),
                // Git keeps no empty tree.
                (None, None) => {}
            }
            Ok(())
        })?;
        let files = files.map_or_else(|| git.store("hash-object -t tree --stdin").line(), Ok)?;
        let listing = git.store("ls-tree -r -z").arg(ref_of(id)).arg("git").names()?;
        let state = listing.iter().filter_map(|line| {
            let (about, name) = str::from_utf8(line).ok()?.split_once("\tgit/")?;
            Some((name.to_owned(), about.rsplit(' ').next()?.to_owned()))
        });
        let [ignore, left_out, branch, refs, staged, undone, unsaved, modes] = parts;
        let history = History {
            branch,
            refs: parse_refs(&refs),
            unsaved: parse_refs(&unsaved),
            staged: text_of(&staged),
            state: state.collect(),
            undone,
        };
        Ok(Self {
            files,
            ignore,
            left_out: split(&left_out, 0).map(<[u8]>::to_vec).collect(),
            modes: Modes::parse(&modes),
            history,
        })
    }

    pub fn store(&self, git: &Git, id: u32) -> io::Result<()> {
        let history = &self.history;
        let [refs, unsaved] = [&history.refs, &history.unsaved]
            .map(|refs| join(refs.iter().map(|(name, object)| [object.as_bytes(), b" ", name].concat()), b'\n'));
        let (left_out, modes) = (join(&self.left_out.0, 0), self.modes.bytes());
        let parts: [&[u8]; PARTS.len()] = [
            &self.ignore,
            &left_out,
            &history.branch,
            &refs,
            history.staged.as_bytes(),
            &history.undone,
            &unsaved,
            &modes,
        ];
        let name = ref_of(id);
        let mut script =
            format!("commit {name}\ncommitter ralph-box <> now\ndata 0\nM 040000 {} files\n", self.files).into_bytes();
        for (name, blob) in &history.state {
            script.extend(format!("M 100644 {blob} git/{name}\n").bytes());
        }
        for (name, content) in PARTS.iter().zip(parts) {
            script.extend(
                [format!("M 100644 inline {name}\ndata {}\n", content.len()).as_bytes(), content, b"\n"].concat(),
            );
        }
        // A killed box may have been at the same number.
        place::discard(&git.args.store.join(format!("{name}.lock")));
        git.store("fast-import --quiet --force --date-format=now").input(&script)?.bytes()?;
        std::fs::File::open(git.args.store.join(name))?.sync_all()
    }
}

/// From lines with an object and a name.
pub fn parse_refs(lines: &[u8]) -> BTreeMap<Name, String> {
    let parse = |line: &[u8]| match split(line, b' ').collect::<Vec<_>>()[..] {
        [object, name] => Some((name.to_vec(), text_of(object))),
        _ => None,
    };
    split(lines, b'\n').filter_map(parse).collect()
}

fn ref_of(id: u32) -> String {
    format!("refs/checkpoints/{id}")
}
