//! Saves a copy's present state in its own store, and says how that differs from its start.

use std::collections::BTreeSet;
use std::io;

use sha2::{Digest, Sha256};

use super::CopyChanges;
use crate::checkpoint::names::{GitName, join, text_of};
use crate::checkpoint::project_repo::{Depth, ProjectRepo};
use crate::checkpoint::save_files::{adjust_for_diff, take_snapshot};
use crate::checkpoint::snapshot::{OLDER_STASH, PathSet, RepoState, STASH, Snapshot, SnapshotName};
use crate::checkpoint::store_git::Git;
use crate::checkpoint::{compare, nofollow, print_result, store_objects};

/// A box can make any number of branches, and each takes a git command to examine.
const MAX_OTHER_REFS: usize = 200;

/// Prints the changes and, if `as_stat` is set, their patch. The copy is `git`'s project.
pub fn save(git: &Git, as_stat: Option<bool>) -> io::Result<()> {
    let start = Snapshot::load(git, SnapshotName::CopyStart)?;
    let now = store_objects::write(git, || {
        let mut now = take_snapshot(git, Depth::Refs, None, Some(&start))?;
        adjust_for_diff(git, &mut now, &start)?;
        now.commit(git, SnapshotName::CopyNow).map(|()| now)
    })?;
    print_result(&describe(git, &start, &now)?)?;
    as_stat.map_or(Ok(()), |as_stat| compare::print_patch(git, &start, &now, as_stat))
}

/// Describes a copy that is still as `snapshot` has it.
pub fn none(snapshot: &Snapshot) -> CopyChanges {
    let mut digest = Sha256::new_with_prefix(&snapshot.files);
    snapshot.repos().flat_map(|(_, repo)| repo.refs.values()).for_each(|object| digest.update(object));
    let folders = snapshot.ignored.iter().filter_map(|name| name.strip_suffix(b"/"));
    CopyChanges {
        ignored_folders: folders.map(text_of).collect(),
        digest: hex::encode(digest.finalize()),
        ..CopyChanges::default()
    }
}

fn describe(git: &Git, start: &Snapshot, now: &Snapshot) -> io::Result<CopyChanges> {
    let files = compare::changed_files(git, start, now)?;
    let mut changes = CopyChanges { changed: files.changed, deleted: files.deleted, ..none(now) };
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

/// Lists the branches and stashes with commits that are neither checked out nor from the start. Each comes with its
/// tip, and has the name that a branch for it would have.
pub fn other_work<'a>(project: &ProjectRepo<'_>, start: &RepoState, now: &'a RepoState) -> Vec<(GitName, &'a String)> {
    let known: BTreeSet<&String> = start.refs.values().chain(now.head()).collect();
    let named = now.refs.iter().filter(|(_, tip)| !known.contains(tip)).filter_map(|(name, tip)| {
        let name = match name.strip_prefix(OLDER_STASH.as_bytes()) {
            Some(number) => [b"stash-", text_of(number).trim_start_matches('0').as_bytes()].concat(),
            None if name == STASH => b"stash-0".to_vec(),
            None => name.strip_prefix(b"refs/heads/")?.to_vec(),
        };
        Some((name, tip))
    });
    named.filter(|(_, tip)| count_commits(project, tip, known.iter().copied()) > 0).take(MAX_OTHER_REFS).collect()
}

/// Counts the commits that `tip` has and `known` lack. History that git can't read counts as one, since it is not
/// nothing.
fn count_commits<'a>(project: &ProjectRepo<'_>, tip: &str, known: impl Iterator<Item = &'a String>) -> u64 {
    let lines = join([tip.to_owned()].into_iter().chain(known.map(|known| format!("^{known}"))), b'\n');
    let command = project.command("rev-list --count --ignore-missing --stdin");
    let command = command.env("GIT_SHALLOW_FILE", project.git_file_path("shallow"));
    command.input(&lines).and_then(|it| it.line()).ok().and_then(|count| count.parse().ok()).unwrap_or(1)
}
