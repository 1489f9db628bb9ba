//! Compares two snapshots, for `ralph-box diff` and for the loop.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::io::{self, BufRead, Read, Write};

use text::tokens;

use super::names::{GitName, join, text_of};
use super::project_repo::ProjectRepo;
use super::siblings::Siblings;
use super::snapshot::{RepoState, Snapshot};
use super::store_git::{Git, GitCommand, TreeChange};
use super::tasks::{ChangeSummary, DiffResult};
use super::transfer::{LOOK_UP, missing_objects};
use super::unrestored;

const BRANCHES: &[u8] = b"refs/heads/";
/// A longer line is searched in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Compares only the files.
pub fn changed_files(git: &Git, from: &Snapshot, to: &Snapshot) -> io::Result<ChangeSummary> {
    let mut changes = ChangeSummary::default();
    for change in git.diff_trees(&from.files, &to.files)? {
        if !from.left_out.covers(&change.name) {
            // A file that is now hidden counts as changed, because a box can edit a file and then get it hidden.
            if change.entry.is_some() || to.left_out.covers(&change.name) {
                &mut changes.changed
            } else {
                &mut changes.deleted
            }
            .push(text_of(&change.name));
        }
    }
    Ok(changes)
}

pub fn changes(git: &Git, from: &Snapshot, to: &Snapshot) -> io::Result<ChangeSummary> {
    let mut changes = changed_files(git, from, to)?;
    // A checkpoint of the first release has no nested repositories, so only those that `from` has are compared.
    let are_nested_same =
        from.nested.iter().all(|(path, then)| to.nested.get(path).is_some_and(|now| now.work() == then.work()));
    let (from, to) = (&from.repo, &to.repo);
    let shallow = git.scratch_file("both-shallow", &[from.shallow(git)?, to.shallow(git)?].concat())?;
    // Counts the commits that are reachable from `tip` but not from `known`.
    let count = |tip: &String, known: Option<&String>| -> io::Result<u64> {
        let mut command: GitCommand = git.store("rev-list --count").env("GIT_SHALLOW_FILE", &shallow).arg(tip);
        command.inner.args(known.map(|known| format!("^{known}")));
        if Some(tip) == known { Ok(0) } else { command.line()?.parse().map_err(io::Error::other) }
    };
    for (name, then) in &from.refs {
        let Some(branch) = name.strip_prefix(BRANCHES) else { continue };
        match to.refs.get(name) {
            None if to.unsaved_object(name).is_some() => {}
            None => changes.deleted_branches.push(text_of(branch)),
            Some(now) if count(then, Some(now))? > 0 => changes.rewritten_branches.push(text_of(branch)),
            Some(_) => {}
        }
    }
    // Count from the same branch's earlier tip, so that switching to an existing branch adds no commits.
    let before = from.refs.get(&to.branch).or(from.head());
    let is_known = !from.failed_to_save(&to.branch) || before.is_some();
    changes.commits = to.head().filter(|_| is_known).map(|head| count(head, before)).transpose()?.unwrap_or(0);
    changes.is_empty =
        changes.changed.is_empty() && changes.deleted.is_empty() && from.work() == to.work() && are_nested_same;
    changes.has_own_git_work = !are_nested_same || has_own_work(git, from, to);
    Ok(changes)
}

/// Leaves out what others can do to the repository meanwhile: a fetch, and the commits of other worktrees.
fn has_own_work(git: &Git, from: &RepoState, to: &RepoState) -> bool {
    let siblings = LazyCell::new(|| Siblings::read(git));
    let is_own_move = |name: &GitName| {
        let (then, now) = (from.refs.get(name), to.refs.get(name));
        let is_fetched = name.starts_with(b"refs/remotes/") || name.starts_with(b"refs/prefetch/");
        then != now && !is_fetched && (name == b"HEAD" || !siblings.have_moved(then, now))
    };
    (&from.branch, &from.unsaved, &from.staged) != (&to.branch, &to.unsaved, &to.staged)
        || from.refs.keys().chain(to.refs.keys()).any(is_own_move)
}

pub fn difference(
    git: &Git,
    from: &Snapshot,
    now: &Snapshot,
    newly_ignored: &[GitName],
    inaccessible: &[GitName],
) -> io::Result<DiffResult> {
    let checked_out = |repo: &RepoState| match (repo.branch.strip_prefix(BRANCHES), repo.head()) {
        (Some(branch), _) => text_of(branch),
        (None, Some(commit)) => commit.chars().take(12).collect(),
        (None, None) => "no repository".into(),
    };
    let unsaved = now.repo.unsaved.iter().filter(|(name, _)| now.repo.unsaved_object(name).is_some());
    let current = now.repo.refs.iter().chain(unsaved.clone()).map(|(name, object)| (name.clone(), object.clone()));
    let mut unrestored = unrestored::find(git, &from.repo, &current.collect());
    if !unrestored.is_empty() {
        let objects = join(unrestored.iter().map(|reference| &reference.object), b'\n');
        let absent =
            ProjectRepo::open(git)?.and_then(|project| missing_objects(project.command(LOOK_UP), &objects).ok());
        for reference in &mut unrestored {
            reference.is_only_in_store =
                absent.as_ref().is_none_or(|absent| absent.contains(reference.object.as_bytes()));
        }
    }
    Ok(DiffResult {
        unrestored,
        inaccessible: inaccessible.iter().map(|name| text_of(name)).collect(),
        unsaved: unsaved.filter(|(name, _)| name.starts_with(b"refs/")).map(|(name, _)| text_of(name)).collect(),
        changes: changes(git, from, now)?,
        switch: Some((checked_out(&from.repo), checked_out(&now.repo))).filter(|(then, now)| then != now),
        is_index_changed: from.repo.staged != now.repo.staged,
        newly_ignored: newly_ignored.iter().map(|name| text_of(name)).collect(),
    })
}

pub fn print_patch(git: &Git, from: &Snapshot, now: &Snapshot, as_stat: bool) -> io::Result<()> {
    let form = if as_stat { "--stat --summary" } else { "--patch" };
    print_output(git.store(&format!("diff-tree -r -M {form} {} {}", from.files, now.files)))
}

/// Passes a command's output on to the launcher. It is no error if that stops reading.
pub fn print_output(command: GitCommand) -> io::Result<()> {
    match command.stream(|patch| io::copy(patch, &mut io::stdout()).and_then(|_| io::stdout().flush())) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Lists the files that gained a line with something that looks like an access token, between two trees.
pub fn files_with_tokens(git: &Git, from: &str, to: &str) -> io::Result<Vec<String>> {
    let changes = git.diff_trees(from, to)?;
    let written: Vec<(&TreeChange, &String)> =
        changes.iter().filter_map(|it| Some((it, &it.entry.as_ref()?.1))).collect();
    let mut found = Vec::new();
    git.read_each(written.iter().map(|(_, blob)| blob), |position, content| {
        let lines = content.map(|(_, content)| lines_with_tokens(content)).transpose()?.unwrap_or_default();
        found.extend(written.get(position).filter(|_| !lines.is_empty()).map(|(change, _)| (*change, lines)));
        Ok(())
    })?;
    let mut names = Vec::new();
    for (TreeChange { name, is_new, old_object, .. }, lines) in found {
        let earlier = git.store("cat-file blob").arg(old_object);
        if *is_new || !lines.is_subset(&earlier.stream(|content| lines_with_tokens(content))?) {
            names.push(text_of(name));
        }
    }
    Ok(names)
}

/// Returns a digest of each line that contains a token. Digests take little memory however long the lines are.
fn lines_with_tokens(content: &mut dyn Read) -> io::Result<BTreeSet<Vec<u8>>> {
    use sha2::Digest;
    let (mut content, mut line, mut found) = (io::BufReader::new(content), Vec::new(), BTreeSet::new());
    while content.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        if tokens::holds_known(&String::from_utf8_lossy(&line)) {
            found.insert(sha2::Sha256::digest(line.trim_ascii()).to_vec());
        }
        line.clear();
    }
    Ok(found)
}
