//! Reads and moves the branch on which a parallel loop collects its tasks. Nothing else in the project changes.
//!
//! A worker merges in its own copy and box, so its commits are untrusted here. They are checked in a temporary store,
//! which borrows the project's objects, before the project gets any of them.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::commits::ref_of;
use super::trees::History;
use super::{apply, branch, files_folder, folder, repository, review};
use crate::checkpoint::names::{GitName, join, name_of, path_of, text_of};
use crate::checkpoint::project_repo::ProjectRepo;
use crate::checkpoint::restore_repo::restore_objects;
use crate::checkpoint::snapshot::PathSet;
use crate::checkpoint::store_git::{Git, TreeChange};
use crate::checkpoint::transfer::{Check, HistoryBounds, WALK};
use crate::checkpoint::{ChangeSummary, compare, nofollow, print_result, siblings};
use crate::records::stored::StoredPath;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LoopBranch {
    pub name: String,
    /// The commit at which the loop began. It is `None` until the branch is first opened.
    pub start: Option<String>,
    /// The branch is made with the first merged task, and counts as being at `start` until then.
    pub is_made: bool,
}

#[derive(Serialize, Deserialize)]
pub enum BranchAction {
    /// Returns an [`OpenedBranch`]. `plan` is relative to the project's root.
    Open { plan: Option<StoredPath>, offered: Vec<String> },
    /// Returns the tip, followed by a pack of the objects that it has gained since a commit.
    Pack { since: String },
    /// Moves the branch to a commit of the copy, and returns an [`Advance`].
    Advance { from: String, to: String },
    /// Returns a [`BranchChanges`].
    Compare,
}

#[derive(Serialize, Deserialize)]
pub struct OpenedBranch {
    pub tip: String,
    /// Whether the branch has commits that the checkout lacks.
    pub has_own_commits: bool,
    /// The plan at the tip, if it is committed.
    pub plan: Option<Vec<u8>>,
    /// Those of the offered commits that the branch has.
    pub merged: Vec<String>,
    /// The tracked files that the user has changed and not committed, apart from the plan.
    pub uncommitted: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Advance {
    Done {
        commits: u64,
        files: Vec<String>,
    },
    /// Somebody else has moved the branch.
    Moved,
    Refused(Vec<String>),
}

/// What the branch has gained since the loop began.
#[derive(Serialize, Deserialize)]
pub struct BranchChanges {
    pub changes: ChangeSummary,
    /// The files that gained text that looks like an access token.
    pub tokens: Vec<String>,
    pub guarded: Vec<String>,
    /// The changed files that the user has changed too, and not committed. They would stop `git merge`.
    pub uncommitted: Vec<String>,
}

struct Opened<'a> {
    project: ProjectRepo<'a>,
    history: History<'a>,
    shallow: Vec<u8>,
    name: &'a str,
    exists: bool,
    tip: String,
}

pub(in crate::checkpoint) fn run(git: &Git, branch: &LoopBranch, action: &BranchAction) -> io::Result<()> {
    let opened = Opened::new(git, branch)?;
    match action {
        BranchAction::Open { plan, offered } => print_result(&opened.describe(plan.clone().map(Into::into), offered)?),
        BranchAction::Pack { since } => {
            print_result(&opened.tip)?;
            let pack = opened.history.command("pack-objects -q --stdout --revs --window=0 --delta-base-offset");
            compare::print_output(pack.input(format!("{}\n^{since}\n", opened.tip).as_bytes())?)
        }
        BranchAction::Advance { from, to } => print_result(&opened.advance(from, to)?),
        BranchAction::Compare => print_result(&opened.changes(branch.start.as_ref().unwrap_or(&opened.tip))?),
    }
}

impl<'a> Opened<'a> {
    fn new(git: &'a Git, branch: &'a LoopBranch) -> io::Result<Self> {
        let (name, failure) = (branch.name.as_str(), |text: String| io::Error::other(text));
        let project = ProjectRepo::open(git)?.ok_or_else(|| failure("the project is not a git repository".into()))?;
        let common_dir = &project.repository.common_dir;
        // A link keeps the path out of the `alternates` file, where some characters would need quoting.
        std::os::unix::fs::symlink(common_dir.join("objects"), git.args.store.join("borrowed"))?;
        nofollow::replace(&git.args.store.join("objects/info/alternates"), &mut "../borrowed\n".as_bytes())?;
        let shallow = nofollow::read(&common_dir.join("shallow"), MAX_FILE_BYTES);

        branch::check_name(git, name)?;
        let (full_name, refs) = (ref_of(name), project.refs()?);
        let is_in_the_way = |other: &&GitName| {
            let (own, other) = (path_of(&full_name), path_of(other));
            own != other && (own.starts_with(other) || other.starts_with(own))
        };
        if let Some(other) = refs.keys().find(is_in_the_way) {
            return Err(failure(format!(
                "git can't have both {} and {name}; name another with --branch",
                text_of(other)
            )));
        }
        let tip = match (refs.get(&full_name), branch.start.as_ref().or(refs.get(b"HEAD".as_slice()))) {
            (None, _) if branch.is_made => {
                return Err(failure(format!("{name} has been deleted, with its merged tasks")));
            }
            (Some(tip), _) | (None, Some(tip)) => tip.clone(),
            (None, None) => return Err(failure("the project has no commit yet".into())),
        };
        let (history, exists) = (History::ending_at(git, &shallow)?, refs.contains_key(&full_name));
        Ok(Self { project, history, shallow, name, exists, tip })
    }

    /// Moving a branch that is checked out would leave that worktree's files and index behind.
    fn refuse_if_checked_out(&self) -> io::Result<()> {
        let name = ref_of(self.name);
        let has_it = |git_dir: &PathBuf| {
            nofollow::read(&git_dir.join("HEAD"), 4096).trim_ascii_end().strip_prefix(b"ref: ") == Some(&name)
        };
        match self.project.branch() == name || siblings::git_dirs(&self.project.repository).iter().any(has_it) {
            true => Err(io::Error::other(format!("{} is checked out, and a loop changes no checkout", self.name))),
            false => Ok(()),
        }
    }

    fn describe(&self, plan: Option<PathBuf>, offered: &[String]) -> io::Result<OpenedBranch> {
        self.refuse_if_checked_out()?;
        let (git, plan) = (self.project.git, plan.map(|path| name_of(&path)));
        let read = |path: &GitName| {
            git.store("cat-file blob").arg(path_of(&[self.tip.as_bytes(), b":", path].concat())).bytes().ok()
        };
        let hidden = PathSet::of(&git.args.hidden);
        let changed = self.uncommitted();
        let changed = changed.iter().filter(|name| Some(*name) != plan.as_ref() && !hidden.covers(name));
        Ok(OpenedBranch {
            tip: self.tip.clone(),
            has_own_commits: !self.history.contains(self.project.refs()?.get(b"HEAD".as_slice()), &self.tip),
            plan: plan.as_ref().and_then(read),
            merged: offered.iter().filter(|commit| self.history.contains(Some(&self.tip), commit)).cloned().collect(),
            uncommitted: changed.map(|name| text_of(name)).collect(),
        })
    }

    fn advance(&self, from: &String, to: &String) -> io::Result<Advance> {
        let git = self.project.git;
        self.refuse_if_checked_out()?;
        if *from != self.tip {
            return Ok(Advance::Moved);
        }
        let objects = match self.receive(to) {
            Ok(objects) => objects,
            Err(cause) => return Ok(Advance::Refused(vec![format!("its commits are unusable ({cause})")])),
        };
        let changes = git.diff_trees(from, to)?;
        let refused = self.refused_paths(&changes, to)?;
        if !refused.is_empty() {
            return Ok(Advance::Refused(refused));
        }

        rustix::process::umask(git.user_umask);
        restore_objects(&self.project, &objects)?;
        apply::add_lfs_objects(&self.project)?;
        // Git moves the branch only if it is still at the old value. An empty one means that it must not exist.
        let update = self.project.command("update-ref --no-deref -m").arg("ralph-box loop");
        update.arg(path_of(&ref_of(self.name))).arg(to).arg(if self.exists { from } else { "" }).bytes()?;
        Ok(Advance::Done {
            commits: self.count(from, to)?,
            files: changes.iter().map(|it| text_of(&it.name)).collect(),
        })
    }

    /// Takes the copy's commits up to `head` into the temporary store, and lists their objects.
    fn receive(&self, head: &String) -> io::Result<Vec<u8>> {
        let git = self.project.git;
        let copy = repository(&files_folder(folder(git)?)).map_or(Ok(None), |it| ProjectRepo::open_at(git, it))?;
        let bounds = HistoryBounds { known: [&self.tip].into(), shallow: self.shallow.clone(), is_partial: false };
        copy.ok_or_else(|| io::Error::other("the copy has no repository"))?.copy_history(
            &[head],
            &bounds,
            Check::Fsck,
        )?;
        if !self.history.contains(Some(head), &self.tip) {
            return Err(io::Error::other("they leave out commits that the branch has"));
        }
        self.history.command(WALK).input(&join([head, &format!("^{}", self.tip)], b'\n'))?.bytes()
    }

    /// Names each path that the commits up to `head` may not change, with the reason.
    fn refused_paths(&self, changes: &[TreeChange], head: &str) -> io::Result<Vec<String>> {
        let git = self.project.git;
        let written = self.history.written_paths(head, [&self.tip].into_iter())?.into_iter();
        let written = written.map(|name| TreeChange { name, is_new: false, old_object: String::new(), entry: None });
        let all: Vec<TreeChange> = changes.iter().cloned().chain(written).collect();
        let mut refused = BTreeSet::from_iter(review::review(git, b"", &PathSet::of(&git.args.hidden), &all)?.refused);
        let submodules = changes.iter().filter(|change| change.is_gitlink());
        refused.extend(submodules.map(|it| format!("{}: a submodule's commits can't be merged", text_of(&it.name))));
        Ok(refused.into_iter().collect())
    }

    fn changes(&self, start: &str) -> io::Result<BranchChanges> {
        let git = self.project.git;
        let all = git.diff_trees(start, &self.tip)?;
        let names =
            |is_there| all.iter().filter(|it| it.entry.is_some() == is_there).map(|it| text_of(&it.name)).collect();
        let commits = self.count(start, &self.tip)?;
        let untracked = self.project.command("ls-files -z --others --exclude-standard").names().unwrap_or_default();
        let own: BTreeSet<_> = self.uncommitted().into_iter().chain(untracked).collect();
        Ok(BranchChanges {
            changes: ChangeSummary { commits, changed: names(true), deleted: names(false), ..ChangeSummary::default() },
            uncommitted: all.iter().filter(|it| own.contains(&it.name)).map(|it| text_of(&it.name)).collect(),
            tokens: compare::files_with_tokens(git, start, &self.tip)?,
            guarded: review::review(git, b"", &PathSet::default(), &all)?
                .guarded_files
                .iter()
                .map(|it| text_of(it))
                .collect(),
        })
    }

    /// The tracked files that the user has changed in the checkout.
    fn uncommitted(&self) -> Vec<GitName> {
        self.project.command("diff -z --name-only --ignore-submodules HEAD --").names().into_iter().flatten().collect()
    }

    fn count(&self, from: &str, to: &str) -> io::Result<u64> {
        self.history.command("rev-list --count").arg(format!("{from}..{to}")).line()?.parse().map_err(io::Error::other)
    }
}
