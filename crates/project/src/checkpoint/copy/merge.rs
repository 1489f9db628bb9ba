//! Works out what the project becomes when a copy is applied, and saves that as a snapshot. It changes only the store.

use std::collections::BTreeSet;
use std::io;

use super::commits::{self, Conflict, Sides};
use super::{ApplyPlan, MergeOptions, branch, changes, open_copy, review, trees};
use crate::checkpoint::names::{GitName, in_folder, join, path_of, text_of};
use crate::checkpoint::project_repo::{Depth, ProjectRepo};
use crate::checkpoint::save_files::take_snapshot;
use crate::checkpoint::snapshot::{RepoState, Snapshot, SnapshotName};
use crate::checkpoint::store_git::{Git, TreeChange};
use crate::checkpoint::store_index::StoreIndex;
use crate::checkpoint::transfer::{Check, HistoryBounds, LOOK_UP, PACK, WALK, missing_objects, transfer};
use crate::checkpoint::write_files::DRAFT_PREFIX;
use crate::checkpoint::{commit_checkpoint, compare, print_result, store_objects};

/// The changes between two trees of one repository, or of the project's files.
struct Difference {
    /// The path of the repository. It is empty for the project's own, and for the files.
    path: GitName,
    from: String,
    to: String,
}

struct Merger<'a> {
    git: &'a Git,
    /// The copy and its store.
    copy_store: &'a Git,
    options: &'a MergeOptions,
    start: &'a Snapshot,
    copy: &'a Snapshot,
    project: &'a Snapshot,
    result: Snapshot,
    plan: ApplyPlan,
    differences: Vec<Difference>,
    /// The paths that any of the new commits writes.
    committed: BTreeSet<GitName>,
}

/// Saves the project as checkpoint `id` and merges the copy into it. It prints the plan, and then the patch of the
/// guarded files.
pub fn merge(git: &Git, id: u32, last: Option<u32>, options: &MergeOptions) -> io::Result<()> {
    let copy_store = &open_copy(git)?;
    let (start, copy) =
        (&Snapshot::load(copy_store, SnapshotName::CopyStart)?, &Snapshot::load(copy_store, SnapshotName::CopyNow)?);
    let (plan, differences, guarded_files) = store_objects::write(git, || {
        let mut project = take_snapshot(git, Depth::History, last, None)?;
        let (result, plan) = (project.clone(), ApplyPlan::default());
        let mut merger = Merger {
            git,
            copy_store,
            options,
            start,
            copy,
            project: &project,
            result,
            plan,
            differences: Vec::new(),
            committed: BTreeSet::new(),
        };
        let guarded_files = merger.run()?;
        let Merger { result, plan, differences, .. } = merger;
        result.commit(git, SnapshotName::Merged)?;
        // An apply that finishes a rebase moves a branch that is not checked out yet. An undo must move that back.
        project.repo.undone_branch = result.repo.branch;
        commit_checkpoint(git, &project, id).map(|()| (plan, differences, guarded_files))
    })?;
    print_result(&plan)?;
    if plan.conflicts.is_empty() && options.branch.is_none() {
        print_guarded(git, &differences, &guarded_files)?;
    }
    Ok(())
}

impl Merger<'_> {
    /// Returns the guarded files that change.
    fn run(&mut self) -> io::Result<BTreeSet<GitName>> {
        let git = self.git;
        let trees = self.copy_store.store(WALK).input(&join([&self.start.files, &self.copy.files], b'\n'))?.bytes()?;
        let wanted = missing_objects(git.store(LOOK_UP), &trees)?;
        transfer(&git.args.store, &wanted, self.copy_store.store(PACK), |words| git.store(words))?;
        match &self.options.branch {
            Some(branch) => self.check_branch(branch)?,
            None => self.merge_files()?,
        }
        for (path, start) in self.start.repos() {
            self.merge_repository(path, start)?;
        }

        let mut changes = Vec::new();
        for Difference { path, from, to } in &self.differences {
            changes.extend(
                git.diff_trees(from, to)?.into_iter().map(|it| TreeChange { name: in_folder(path, &it.name), ..it }),
            );
        }
        // A file that the user has and now commits is not new, even if the project ignores it.
        let present: BTreeSet<GitName> =
            git.store("ls-tree -r -z --name-only").arg(&self.project.files).names()?.into_iter().collect();
        changes.iter_mut().for_each(|change| change.is_new &= !present.contains(&change.name));
        // Moving a submodule to another commit changes no file.
        changes.retain(|change| self.project.repo_at(&change.name).is_none() || !change.is_gitlink());
        let Snapshot { ignore, left_out, .. } = self.project;
        let review = review::review(git, ignore, left_out, &changes)?;
        let in_history = self.committed.iter().filter(|name| self.project.repo_at(name).is_none()).map(|name| {
            TreeChange { name: name.clone(), is_new: !present.contains(name), old_object: String::new(), entry: None }
        });
        self.plan.conflicts.extend(review::review(git, ignore, left_out, &in_history.collect::<Vec<_>>())?.refused);
        self.plan.guarded = review.guarded.iter().map(|name| path_of(name).to_owned()).collect();
        let (from, to) =
            if self.options.branch.is_some() { (self.start, self.copy) } else { (self.project, &self.result) };
        self.plan.tokens = compare::files_with_tokens(git, &from.files, &to.files)?;
        let files = compare::changed_files(git, from, to)?;
        (self.plan.changes.changed, self.plan.changes.deleted) = (files.changed, files.deleted);
        self.plan.conflicts.extend(review.refused.into_iter().filter(|_| self.options.branch.is_none()));
        self.plan.conflicts.sort();
        self.plan.conflicts.dedup();
        Ok(review.guarded_files)
    }

    fn check_branch(&self, branch: &str) -> io::Result<()> {
        let name = commits::ref_of(branch);
        if self.project.repo_at(b"").and(self.start.repo_at(b"")).is_none() {
            Err(io::Error::other("--branch needs a project that is a git repository"))
        } else if self.project.repos().any(|(_, repo)| repo.refs.contains_key(&name) || repo.branch == name) {
            Err(io::Error::other(format!("the project has a branch `{branch}` already")))
        } else {
            branch::check_name(self.git, branch)
        }
    }

    fn merge_files(&mut self) -> io::Result<()> {
        let (git, ours) = (self.git, &self.project.files);
        // A file that is hidden now is missing from the project's snapshot, but the user has not deleted it. So it is
        // merged as unchanged, and the review refuses any change to it.
        let index = StoreIndex::empty(git);
        index.command("read-tree").arg(ours).bytes()?;
        let unseen =
            git.diff_trees(ours, &self.start.files)?.into_iter().filter(|it| self.project.left_out.covers(&it.name));
        index.set(unseen.filter_map(|change| Some((change.entry?, change.name))))?;
        let seen = index.command("write-tree").line()?;
        match trees::merge(git, &self.start.files, &seen, &self.copy.files)? {
            Err(paths) => self.add_conflict(b"", Conflict::Paths(paths)),
            Ok(merged) => {
                index.command("read-tree").arg(&merged).bytes()?;
                let is_draft = |name: &[u8]| {
                    path_of(name)
                        .file_name()
                        .is_some_and(|it| it.as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()))
                };
                index.remove(
                    index.entries("ls-files -z")?.iter().filter(|it| is_draft(it) || self.project.left_out.covers(it)),
                )?;
                self.result.files = index.command("write-tree").line()?;
                self.result.modes = self.copy.modes.clone();
                self.differences.push(Difference { path: Vec::new(), from: seen, to: merged });
            }
        }
        Ok(())
    }

    fn merge_repository(&mut self, path: &[u8], start: &RepoState) -> io::Result<()> {
        let git = self.git;
        // If the box has removed a repository, only its files are left to apply.
        let in_copy =
            self.copy.repo_at(path).map(|repo| ProjectRepo::open_saved(self.copy_store, path, repo)).transpose()?;
        let copy = self.copy.repo_at(path).unwrap_or(start);
        let others = in_copy.as_ref().map(|it| changes::other_work(it, start, copy)).unwrap_or_default();
        let has_commits = !others.is_empty() || copy.head().is_some_and(|head| Some(head) != start.head());
        let Some(ours) = self.project.repo_at(path) else {
            if has_commits {
                self.add_conflict(path, Conflict::Other("the copy has commits, and the project's repository is gone"));
            }
            return Ok(());
        };
        let project = ProjectRepo::open_saved(git, path, ours)?;
        if let Some(source) =
            in_copy.as_ref().map_or(Ok(None), |it| ProjectRepo::open_at(git, it.repository.clone()))?
        {
            let tips: Vec<&String> = copy.head().into_iter().chain(others.iter().map(|(_, tip)| tip)).collect();
            let bounds = HistoryBounds {
                known: ours.refs.values().collect(),
                shallow: ours.shallow(git)?,
                is_partial: project.is_partial(),
            };
            source.copy_history(&tips, &bounds, Check::Fsck).map_err(|cause| {
                io::Error::other(format!(
                    "the copy's commits are damaged ({cause}); to take only its files, remove its .git"
                ))
            })?;
        }

        let mut repo = ours.clone();
        if let Some(branch) = &self.options.branch {
            let head = copy.head().or(start.head());
            let touched = self.touched_files(path, start.head(), head)?;
            let tip = branch::tip(git, in_copy.as_ref(), head, touched, &self.options.name)?;
            if let Some(tip) = tip.filter(|tip| path.is_empty() || Some(tip) != start.head()) {
                self.add_difference(path, start.head(), &tip)?;
                repo.refs.insert(commits::ref_of(branch), tip);
            }
        } else if in_copy.is_some() {
            match commits::merge(&project, Sides { start, copy, project: ours }, self.options)? {
                Err(conflict) => self.add_conflict(path, conflict),
                Ok(outcome) => {
                    if let Some(applied) = &outcome.applied {
                        self.add_difference(path, ours.head(), &applied.project_head)?;
                        self.add_committed(path, ours, &applied.project_head)?;
                    }
                    self.plan.changes.commits += outcome.commits;
                    self.plan.applied.extend(outcome.applied);
                    repo = outcome.repo;
                }
            }
        }
        let added = commits::add_branches(&mut repo, &self.options.name, &others);
        self.plan.new_branches.extend(added.into_iter().map(|branch| placed(path, branch)));
        self.result.set_repo(path, repo);
        Ok(())
    }

    /// Lists the files of the repository at `path` that the copy has changed, or has committed a change to between `from`
    /// and `to`. Each has its path in that repository, and its mode and blob unless the copy lacks it now.
    fn touched_files(&self, path: &[u8], from: Option<&String>, to: Option<&String>) -> io::Result<branch::Files> {
        let git = self.git;
        let committed = git.diff_trees(&trees::tree_of(git, from)?, &trees::tree_of(git, to)?)?;
        let committed = committed.iter().filter(|change| !change.is_gitlink()).map(|it| in_folder(path, &it.name));
        let changed = git.diff_trees(&self.start.files, &self.copy.files)?.into_iter().map(|change| change.name);
        let all = git.diff_trees(&git.empty_tree()?, &self.copy.files)?;
        let present: branch::Files = all.into_iter().map(|change| (change.name, change.entry)).collect();
        let owner = |name: &[u8]| {
            self.start.repos().map(|(path, _)| path).filter(|it| path_of(name).starts_with(path_of(it))).last()
        };
        let skipped = if path.is_empty() { 0 } else { path.len() + 1 };
        let names = changed.chain(committed).filter(|name| owner(name) == Some(path));
        Ok(names
            .filter_map(|name| Some((name.get(skipped..)?.to_vec(), present.get(&name).cloned().flatten())))
            .collect())
    }

    /// Notes the paths that each new commit writes. A file that a later commit removes would still be in the history.
    fn add_committed(&mut self, path: &[u8], ours: &RepoState, head: &str) -> io::Result<()> {
        let written = trees::History::of(self.git, ours)?.written_paths(head, ours.refs.values())?;
        self.committed.extend(written.iter().map(|name| in_folder(path, name)));
        Ok(())
    }

    fn add_difference(&mut self, path: &[u8], from: Option<&String>, to: &str) -> io::Result<()> {
        self.differences.push(Difference { path: path.to_vec(), from: trees::tree_of(self.git, from)?, to: to.into() });
        Ok(())
    }

    fn add_conflict(&mut self, path: &[u8], conflict: Conflict) {
        match conflict {
            Conflict::Paths(names) if !names.is_empty() => {
                let line =
                    |name: GitName| format!("{}: the project has changed it too", text_of(&in_folder(path, &name)));
                self.plan.conflicts.extend(names.into_iter().map(line));
            }
            Conflict::Paths(_) => self.plan.conflicts.push(placed(path, "git can't merge the two".into())),
            Conflict::Other(reason) => self.plan.conflicts.push(placed(path, reason.into())),
        }
    }
}

fn placed(path: &[u8], text: String) -> String {
    if path.is_empty() { text } else { format!("{}: {text}", text_of(path)) }
}

/// Prints the changes to the guarded files. One that is committed just as it is in the files is printed once.
fn print_guarded(git: &Git, differences: &[Difference], guarded: &BTreeSet<GitName>) -> io::Result<()> {
    let mut printed = BTreeSet::new();
    for Difference { path, from, to } in differences.iter().filter(|_| !guarded.is_empty()) {
        let is_new = |it: &TreeChange| {
            guarded.contains(&in_folder(path, &it.name))
                && printed.insert((in_folder(path, &it.name), it.entry.clone()))
        };
        let changes: Vec<TreeChange> = git.diff_trees(from, to)?.into_iter().filter(is_new).collect();
        for changes in changes.chunks(100) {
            let [old, new] =
                ["--src-prefix=a/", "--dst-prefix=b/"].map(|flag| [flag.as_bytes(), &in_folder(path, b"")].concat());
            // With `--text`, a zero byte can't keep a script from being shown.
            let mut command = git.store("diff-tree -r --patch --text").env("GIT_LITERAL_PATHSPECS", "1");
            command
                .inner
                .args([path_of(&old), path_of(&new)])
                .args([from, to, "--"])
                .args(changes.iter().map(|it| path_of(&it.name)));
            compare::print_output(command)?;
        }
    }
    Ok(())
}
