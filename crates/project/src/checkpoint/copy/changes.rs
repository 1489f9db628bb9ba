//! Saves a copy's present state in its own store, and says how that differs from its start.

use std::collections::BTreeSet;
use std::io;

use sha2::{Digest, Sha256};
use text::report;

use super::CopyChanges;
use crate::checkpoint::names::{GitName, in_folder, join, text_of};
use crate::checkpoint::project_repo::{Depth, ProjectRepo};
use crate::checkpoint::save_files::{adjust_for_diff, take_snapshot};
use crate::checkpoint::snapshot::{OLDER_STASH, PathSet, RepoState, STASH, Snapshot, SnapshotName};
use crate::checkpoint::store_git::Git;
use crate::checkpoint::store_index::StoreIndex;
use crate::checkpoint::{compare, ignore, nofollow, print_result, store_objects};

/// A box can make any number of branches, and each takes a git command to examine.
const MAX_OTHER_REFS: usize = 200;
const TAGS: &[u8] = b"refs/tags/";

/// Prints the changes and, if `as_stat` is set, their patch. The copy is `git`'s project.
pub fn save(git: &Git, as_stat: Option<bool>) -> io::Result<()> {
    let start = Snapshot::load(git, SnapshotName::CopyStart)?;
    let earlier = Snapshot::load(git, SnapshotName::CopyNow).ok();
    let (unignored, now) = store_objects::write(git, || {
        StoreIndex::persistent(git).forget_just_changed()?;
        let mut now = take_snapshot(git, Depth::Refs, None, Some(&start))?;
        let unignored = adjust_for_diff(git, &mut now, &start)?.unignored;
        now.commit(git, SnapshotName::CopyNow).map(|()| (unignored, now))
    })?;
    let mut changes = describe(git, &start, &now)?;
    if let Some(earlier) = earlier.filter(|earlier| earlier.files != now.files) {
        let recent = git.diff_trees(&earlier.files, &now.files).unwrap_or_default();
        changes.recent = recent.iter().map(|change| text_of(&change.name)).collect();
    }
    if !unignored.is_empty() {
        let names = report::some_of(&Vec::from_iter(unignored.iter().map(|name| text_of(name))), 3);
        changes.leftovers.push(format!("{names}, which only the project ignores"));
    }
    print_result(&changes)?;
    as_stat.map_or(Ok(()), |as_stat| compare::print_patch(git, &start, &now, as_stat))
}

/// Moves the start up to what has been applied, so that the next apply merges only what comes after.
pub fn advance(git: &Git) -> io::Result<()> {
    let (start, now) = (Snapshot::load(git, SnapshotName::CopyStart)?, Snapshot::load(git, SnapshotName::CopyNow)?);
    let mut next = Snapshot { files: now.files.clone(), ..start.clone() };
    for (path, repo) in now.repos().filter(|(path, _)| start.repo_at(path).is_some()) {
        next.set_repo(path, repo.clone());
    }
    store_objects::write(git, || next.commit(git, SnapshotName::CopyStart))
}

/// Describes a copy that is still as `snapshot` has it.
pub fn none(git: &Git, snapshot: &Snapshot) -> io::Result<CopyChanges> {
    let mut digest = Sha256::new_with_prefix(&snapshot.files);
    snapshot.repos().flat_map(|(_, repo)| repo.refs.values()).for_each(|object| digest.update(object));
    let folders = ignore::excluded_folders(&git.args.root, snapshot.ignored.iter(), |words| git.worktree(words))?;
    Ok(CopyChanges {
        ignored_folders: folders.iter().map(|name| text_of(name)).collect(),
        digest: hex::encode(digest.finalize()),
        ..CopyChanges::default()
    })
}

fn describe(git: &Git, start: &Snapshot, now: &Snapshot) -> io::Result<CopyChanges> {
    let files = compare::changed_files(git, start, now)?;
    let mut changes = CopyChanges { changed: files.changed, deleted: files.deleted, ..none(git, now)? };
    for (path, _) in start.repos() {
        let dot_git = in_folder(path, b".git");
        let is_damaged = match now.repo_at(path).zip(start.repo_at(path)) {
            Some((now, then)) => now.unsaved.keys().any(|name| !then.unsaved.contains_key(name)),
            None => !nofollow::list_folder(&git.full_path(&dot_git).join("objects")).is_empty(),
        };
        changes.leftovers.extend(is_damaged.then(|| format!("{}, which git can't read in full", text_of(&dot_git))));
    }
    for (path, repo) in now.repos() {
        let place = if path.is_empty() { String::new() } else { format!(" in {}", text_of(path)) };
        let Some(then) = start.repo_at(path) else {
            changes.leftovers.extend(repo.head().map(|_| format!("the history of a new repository{place}")));
            continue;
        };
        if repo.refs == then.refs {
            continue;
        }
        let project = ProjectRepo::open_saved(git, path, repo)?;
        if let Some(head) = repo.head().filter(|head| Some(*head) != then.head()) {
            changes.has_moved = true;
            changes.commits += count_commits(&project, head, then.head().into_iter());
        }
        let others = other_work(&project, then, repo);
        changes.leftovers.extend((others.len() == MAX_OTHER_REFS).then(|| format!("too many branches{place}")));
        changes.branches.extend(others.iter().map(|(name, _)| format!("{}{place}", text_of(name))));
    }
    let hidden = PathSet::of(&git.args.hidden);
    for name in now.left_out.0.difference(&start.left_out.0).filter(|name| !hidden.covers(name)) {
        let what =
            if nofollow::is_linked_worktree(&git.full_path(name)) { "the worktree" } else { "the unreadable file" };
        changes.leftovers.push(format!("{what} {}", text_of(name)));
    }
    Ok(changes)
}

/// Lists the branches, stashes and tags with commits that are neither checked out nor from the start. Each comes with its
/// tip, and has the name that a branch for it would have.
pub fn other_work(project: &ProjectRepo<'_>, start: &RepoState, now: &RepoState) -> Vec<(GitName, String)> {
    let known: BTreeSet<&String> = start.refs.values().chain(now.head()).collect();
    // A fetch brings many tags, so one counts only if no other kind of ref has its commits.
    let untagged = now.refs.iter().filter(|(name, _)| !name.starts_with(TAGS)).map(|(_, tip)| tip);
    let known_for_tags: BTreeSet<&String> = untagged.chain(known.iter().copied()).collect();
    let work = now.refs.iter().filter(|(_, tip)| !known.contains(tip)).filter_map(|(name, tip)| {
        let (name, known) = match (name.strip_prefix(OLDER_STASH.as_bytes()), name.strip_prefix(TAGS)) {
            (Some(number), _) => ([b"stash-", text_of(number).trim_start_matches('0').as_bytes()].concat(), &known),
            (_, Some(tag)) => ([b"tag-", tag].concat(), &known_for_tags),
            _ if name == STASH => (b"stash-0".to_vec(), &known),
            _ => (name.strip_prefix(b"refs/heads/")?.to_vec(), &known),
        };
        (count_commits(project, tip, known.iter().copied()) > 0).then_some(())?;
        Some((
            name,
            project.command("rev-parse --verify").arg(format!("{tip}^{{commit}}")).line().unwrap_or(tip.clone()),
        ))
    });
    work.take(MAX_OTHER_REFS).collect()
}

/// Counts the commits that `tip` has and `known` lack. History that git can't read counts as one, since it is not
/// nothing.
fn count_commits<'a>(project: &ProjectRepo<'_>, tip: &str, known: impl Iterator<Item = &'a String>) -> u64 {
    let lines = join([tip.to_owned()].into_iter().chain(known.map(|known| format!("^{known}"))), b'\n');
    let command = project.command("rev-list --count --ignore-missing --stdin");
    let command = command.env("GIT_SHALLOW_FILE", project.git_file_path("shallow"));
    command.input(&lines).and_then(|it| it.line()).ok().and_then(|count| count.parse().ok()).unwrap_or(1)
}
