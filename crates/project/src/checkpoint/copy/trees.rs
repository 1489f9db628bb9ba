//! Merges trees, and reads and writes commits, in the project's store.

use std::io;
use std::path::PathBuf;

use crate::checkpoint::names::{GitName, join, split, text_of};
use crate::checkpoint::snapshot::RepoState;
use crate::checkpoint::store_git::{Git, GitCommand};

/// The merged tree, or the paths that conflict.
pub type Merged = Result<String, Vec<GitName>>;

/// Merges the changes from `base` to `theirs` into `ours`, as git would.
pub fn merge(git: &Git, base: &str, ours: &str, theirs: &str) -> io::Result<Merged> {
    if theirs == base || theirs == ours {
        return Ok(Ok(ours.into()));
    } else if ours == base {
        return Ok(Ok(theirs.into()));
    }
    // Before git 2.45, `merge-tree` takes only commits, and finds their base itself.
    let base = commit(git, base, None, "base")?;
    let (ours, theirs) = (commit(git, ours, Some(&base), "project")?, commit(git, theirs, Some(&base), "copy")?);
    let command = git.store("merge-tree --write-tree -z --name-only --no-messages").arg(ours).arg(theirs);
    let (output, outcome) = command.bytes_and_outcome();
    let mut fields = split(&output, 0);
    match (fields.next(), outcome) {
        (Some(tree), Ok(())) => Ok(Ok(text_of(tree))),
        (Some(_), Err(_)) => Ok(Err(fields.map(<[u8]>::to_vec).collect())),
        (None, outcome) => {
            let cause = outcome.err().map(|cause| cause.to_string()).unwrap_or_default();
            Err(io::Error::other(format!("{cause} (to merge, git must be 2.38 or later; --branch works with any)")))
        }
    }
}

/// Makes a commit in ralph-box's name.
pub fn commit(git: &Git, tree: &str, parent: Option<&String>, message: &str) -> io::Result<String> {
    let mut command = git.store("commit-tree -m").arg(message).arg(tree);
    command.inner.args(parent.into_iter().flat_map(|parent| ["-p", parent]));
    command.line()
}

/// The tree of a commit, or the empty tree for a branch that has no commit yet.
pub fn tree_of(git: &Git, commit: Option<&String>) -> io::Result<String> {
    commit.map_or_else(
        || git.empty_tree(),
        |commit| git.store("rev-parse --verify").arg(format!("{commit}^{{tree}}")).line(),
    )
}

/// The history of one of the project's repositories, as the store has it.
pub struct History<'a> {
    git: &'a Git,
    shallow: PathBuf,
}

impl<'a> History<'a> {
    pub fn of(git: &'a Git, repo: &RepoState) -> io::Result<Self> {
        Self::ending_at(git, &repo.shallow(git)?)
    }

    /// `shallow` is the content of git's file of that name.
    pub fn ending_at(git: &'a Git, shallow: &[u8]) -> io::Result<Self> {
        Ok(Self { git, shallow: git.scratch_file("shallow", shallow)? })
    }

    /// Lists the paths that are written by the commits up to `head` that no `known` commit has.
    pub fn written_paths<'b>(&self, head: &str, known: impl Iterator<Item = &'b String>) -> io::Result<Vec<GitName>> {
        let range = known.map(|tip| format!("^{tip}")).chain([head.into()]);
        let commits = self.command("rev-list --stdin").input(&join(range, b'\n'))?.bytes()?;
        let list = self.command("diff-tree --stdin -r -c --root -z --name-only --no-commit-id --diff-filter=d");
        list.input(&commits)?.names()
    }

    pub fn command(&self, words: &str) -> GitCommand {
        self.git.store(words).env("GIT_SHALLOW_FILE", &self.shallow)
    }

    /// Whether `tip` is `commit` or comes after it.
    pub fn contains(&self, tip: Option<&String>, commit: &String) -> bool {
        tip.is_some_and(|tip| {
            tip == commit || self.command("merge-base --is-ancestor").arg(commit).arg(tip).bytes().is_ok()
        })
    }

    /// Writes a commit like `original`, but with another tree and first parent. It keeps the author, the committer and
    /// the message, and drops a signature, which would not match.
    pub fn rewrite(&self, original: &str, tree: &str, parent: &str) -> io::Result<String> {
        let text = self.command("cat-file commit").arg(original).bytes()?;
        let end = text.windows(2).position(|pair| pair == b"\n\n").map_or(text.len(), |at| at + 1);
        let (headers, message) = text.split_at(end);
        let having = |name: &'static str| {
            headers.split_inclusive(|byte| *byte == b'\n').filter(move |line| line.starts_with(name.as_bytes()))
        };
        let mut new = format!("tree {tree}\nparent {parent}\n").into_bytes();
        new.extend(
            having("parent ")
                .skip(1)
                .chain(["author ", "committer ", "encoding "].into_iter().flat_map(having))
                .flatten(),
        );
        new.extend(message);
        self.command("hash-object -w -t commit --stdin").input(&new)?.line()
    }
}
