//! Works out what a copy's commits do to one of the project's repositories: to its branch, its index, and a merge or
//! rebase that is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::trees::{self, History};
use super::{AppliedCommits, MergeOptions};
use crate::checkpoint::names::{GitName, join, split, text_of};
use crate::checkpoint::project_repo::{ProjectRepo, WORKTREE_FOLDERS, is_of_operation};
use crate::checkpoint::snapshot::RepoState;
use crate::checkpoint::store_git::Git;
use crate::checkpoint::store_index::StoreIndex;

const HEAD: &[u8] = b"HEAD";
/// The files that show a merge, a cherry-pick or a revert to be under way. A rebase has a folder.
const OPERATION_FILES: [&str; 3] = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"];

/// One repository in each of the three snapshots.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub start: &'a RepoState,
    pub copy: &'a RepoState,
    pub project: &'a RepoState,
}

/// Why a copy's commits can't be applied.
pub enum Conflict {
    Paths(Vec<GitName>),
    Other(&'static str),
}

/// What a repository is to become.
pub struct Outcome {
    pub repo: RepoState,
    /// How many commits its branch gains.
    pub commits: u64,
    pub applied: Option<AppliedCommits>,
}

pub fn merge(
    project: &ProjectRepo<'_>,
    sides: Sides<'_>,
    options: &MergeOptions,
) -> io::Result<Result<Outcome, Conflict>> {
    let (git, Sides { start, copy, project: ours }) = (project.git, sides);
    let history = History::of(git, ours)?;
    let mut repo = ours.clone();
    let is_done = |it: &&AppliedCommits| {
        history.contains(ours.head(), &it.project_head) && history.contains(copy.head(), &it.copy_head)
    };
    let base = options.applied.iter().rfind(is_done).map(|applied| &applied.copy_head).or(start.head());
    let has_ended_operation =
        !operation(ours).is_empty() && operation(ours) == operation(start) && operation(copy).is_empty();
    let has_moved = copy.head().is_some() && copy.head() != base;
    if !operation(copy).is_empty() && (has_moved || operation(copy) != operation(start)) {
        return Ok(Err(Conflict::Other("the copy is in the middle of a merge or rebase; finish that in the copy")));
    }
    let Some(theirs) = copy.head().filter(|_| has_moved || has_ended_operation) else {
        return Ok(Ok(Outcome { repo, commits: 0, applied: None }));
    };
    // The project takes over the end of its merge or rebase only if the user has not gone on with it.
    let is_finishing = has_ended_operation && ours.head() == base;
    if !operation(ours).is_empty() && !is_finishing {
        return Ok(Err(Conflict::Other("the project is in the middle of a merge or rebase; finish that first")));
    }

    let is_on_top = base.is_none_or(|base| history.contains(Some(theirs), base));
    let is_between =
        |head| history.contains(Some(theirs), head) && base.is_none_or(|it| history.contains(Some(head), it));
    let head = match ours.head() {
        // A detached HEAD, as a submodule has, may move anywhere, since no branch loses a commit by that.
        head if head == base && (is_on_top || ours.branch.is_empty()) => theirs.clone(),
        _ if !is_on_top => {
            return Ok(Err(Conflict::Other("the copy has rewritten or left commits that it started with")));
        }
        Some(head) if history.contains(Some(head), theirs) => head.clone(),
        Some(head) if !is_between(head) => match replay(git, &history, base, theirs, head)? {
            Ok(head) => head,
            Err(paths) => return Ok(Err(Conflict::Paths(paths))),
        },
        _ => theirs.clone(),
    };
    if is_finishing {
        let rebased =
            ["rebase-merge/head-name", "rebase-apply/head-name"].iter().find_map(|name| ours.git_files.get(*name));
        let rebased = rebased.map(|blob| git.store("cat-file blob").arg(blob).bytes()).transpose()?;
        if rebased.is_some_and(|name| name.trim_ascii_end() == copy.branch)
            && ours.refs.get(&copy.branch) == start.refs.get(&copy.branch)
        {
            repo.branch.clone_from(&copy.branch);
        }
        repo.git_files.retain(|name, _| !is_of_operation(name));
    }
    repo.refs.extend(
        [HEAD, &repo.branch]
            .into_iter()
            .filter(|name| !name.is_empty())
            .map(|name| (name.to_vec(), head.clone()))
            .collect::<Vec<_>>(),
    );
    if is_finishing || Some(&head) != ours.head() {
        repo.git_files.insert("index".into(), index_at(project, ours, &head, is_finishing)?);
    }
    let mut count = history.command("rev-list --count").arg(&head);
    count.inner.args(ours.head().map(|old| format!("^{old}")));
    let commits = count.line()?.parse().map_err(io::Error::other)?;
    Ok(Ok(Outcome { repo, commits, applied: Some(AppliedCommits { copy_head: theirs.clone(), project_head: head }) }))
}

/// The files that hold the state of a merge or rebase that is under way.
fn operation(repo: &RepoState) -> BTreeMap<&String, &String> {
    let is_state =
        |name: &str| OPERATION_FILES.contains(&name) || WORKTREE_FOLDERS.iter().any(|it| name.starts_with(it));
    repo.git_files.iter().filter(|(name, _)| is_state(name)).collect()
}

/// Puts the commits from `base` to `theirs` on top of `onto`, as a rebase would, and returns the last. A commit that the
/// project has made too is dropped.
fn replay(
    git: &Git,
    history: &History<'_>,
    base: Option<&String>,
    theirs: &str,
    onto: &String,
) -> io::Result<trees::Merged> {
    let mut list = history.command("rev-list --first-parent --reverse --format=%T").arg(theirs);
    list.inner.args(base.map(|base| format!("^{base}")));
    let list = list.line()?;
    let lines: Vec<&str> = list.lines().map(|line| line.trim_start_matches("commit ")).collect();
    let (base_tree, onto_tree) = (trees::tree_of(git, base)?, trees::tree_of(git, Some(onto))?);
    let (mut head, mut head_tree, mut previous_tree) = (onto.clone(), onto_tree.clone(), base_tree.as_str());
    for pair in lines.chunks_exact(2) {
        let tree = match trees::merge(git, &base_tree, &onto_tree, pair[1])? {
            Ok(tree) => tree,
            conflict => return Ok(conflict),
        };
        if tree != head_tree || pair[1] == previous_tree {
            head = history.rewrite(pair[0], &tree, &head)?;
        }
        (head_tree, previous_tree) = (tree, pair[1]);
    }
    Ok(Ok(head))
}

/// Returns the blob of the index that the project is to have once HEAD is at `head`. Only the entries that the new
/// commits change are replaced, so the rest of what the user has staged stays staged.
fn index_at(project: &ProjectRepo<'_>, ours: &RepoState, head: &String, is_afresh: bool) -> io::Result<String> {
    let (git, index) = (project.git, StoreIndex::empty(project.git));
    let in_project = |words: &str| project.command(words).env("GIT_INDEX_FILE", &index.path);
    match ours.git_files.get("index").filter(|_| !is_afresh) {
        None => drop(index.command("read-tree").arg(head).bytes()?),
        Some(blob) => {
            std::fs::write(&index.path, git.store("cat-file blob").arg(blob).bytes()?)?;
            let changes = git.diff_trees(&trees::tree_of(git, ours.head())?, head)?;
            let flags = in_project("ls-files -z -t").bytes()?;
            let outside_sparse: BTreeSet<&[u8]> =
                split(&flags, 0).filter_map(|entry| entry.strip_prefix(b"S ")).collect();
            let records = changes.iter().map(|change| {
                let (mode, object) =
                    change.entry.as_ref().map_or((0, &change.old_object), |(mode, object)| (*mode, object));
                [format!("{mode:o} {object}\t").as_bytes(), &change.name].concat()
            });
            in_project("update-index --no-split-index -z --index-info").input(&join(records, 0))?.bytes()?;
            let skipped = changes.iter().filter(|it| it.entry.is_some() && outside_sparse.contains(it.name.as_slice()));
            in_project("update-index -z --skip-worktree --stdin")
                .input(&join(skipped.map(|it| &it.name), 0))?
                .bytes()?;
        }
    }
    git.store("hash-object -w --no-filters").arg(&index.path).line()
}

/// Adds a branch to `repo` for each of the copy's other branches and stashes, and returns their names. They go beneath
/// `copy/NAME/`, so that a box can't choose a name that hides one of the user's refs.
pub fn add_branches(repo: &mut RepoState, copy_name: &str, others: &[(GitName, String)]) -> Vec<String> {
    // Git can't have both a branch and a folder of branches with one name.
    let is_blocked = ["copy".into(), format!("copy/{copy_name}")].iter().any(|it| repo.refs.contains_key(&ref_of(it)));
    let prefix = if is_blocked { format!("copy-{copy_name}-") } else { format!("copy/{copy_name}/") };
    let mut added = Vec::new();
    for (name, tip) in others {
        let name = format!("{prefix}{}", text_of(name).replace('/', "-"));
        let mut candidates = [name.clone()].into_iter().chain((2..).map(|number| format!("{name}-{number}")));
        if let Some(branch) = candidates.find(|it| repo.refs.get(&ref_of(it)).is_none_or(|taken| taken == tip)) {
            repo.refs.insert(ref_of(&branch), tip.clone());
            added.push(branch);
        }
    }
    added
}

pub fn ref_of(branch: &str) -> GitName {
    format!("refs/heads/{branch}").into()
}
