//! Judges the paths that applying a copy would change. Some may not change at all, and guarded ones need the user's trust.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use policy::fold;

use crate::checkpoint::names::{GitName, name_of, path_of, text_of};
use crate::checkpoint::snapshot::PathSet;
use crate::checkpoint::store_git::{Git, TreeChange};
use crate::checkpoint::store_index::{MODE_SYMLINK, ignored_files, is_safe_path};
use crate::checkpoint::{escaping, nofollow};

#[derive(Default)]
pub struct Review {
    /// Each path that may not change, followed by the reason.
    pub refused: Vec<String>,
    /// The guarded files and folders in which something would change.
    pub guarded: BTreeSet<GitName>,
    /// The changed paths in those.
    pub guarded_files: BTreeSet<GitName>,
}

/// `changes` have paths relative to the project's root. They are changes to its files or to what it has committed.
/// `ignore` and `left_out` are as in a snapshot of the project.
pub fn review(git: &Git, ignore: &[u8], left_out: &PathSet, changes: &[TreeChange]) -> io::Result<Review> {
    let args = &git.args;
    let [read_only, guarded, writable] = [&args.read_only, &args.guarded, &args.writable].map(|it| PathSet::of(it));
    let is_odd = |change: &TreeChange| {
        let is_link = change.entry.as_ref().is_some_and(|(mode, _)| *mode == MODE_SYMLINK);
        escaping::needs_escaping(&change.name, is_link) || !is_safe_path(git, &change.name)
    };
    let new: Vec<GitName> = changes.iter().filter(|it| it.is_new && !is_odd(it)).map(|it| it.name.clone()).collect();
    let ignored = ignored_files(git, &new, &git.scratch_file("ignore", ignore)?)?;
    let names: BTreeSet<&[u8]> = changes.iter().map(|change| change.name.as_slice()).collect();
    let guarded_names: Vec<PathBuf> = args.guarded_names.iter().map(fold).collect();

    let mut review = Review::default();
    for change in changes {
        let name = change.name.as_slice();
        // Of two rules, the deeper one applies.
        let is_lifted = |rule: &[u8]| {
            writable.0.iter().any(|it| path_of(it).starts_with(path_of(rule)) && path_of(name).starts_with(path_of(it)))
        };
        let reason = if is_odd(change) {
            "git allows no such name"
        } else if left_out.covers(name) || (change.entry.is_some() && left_out.has_beneath(name)) {
            "it is hidden, denied or in another worktree"
        } else if ignored.contains(name) {
            "the project ignores it"
        } else if read_only.covering(name).is_some_and(|rule| !guarded.0.contains(rule) && !is_lifted(rule)) {
            "it is read-only"
        } else {
            let listed = guarded.covering(name).or(guarded.has_beneath(name).then_some(name)).map(<[u8]>::to_vec);
            let guard =
                listed.or_else(|| named_guard(&guarded_names, name)).or_else(|| git_dir_guard(git, &names, name));
            if let Some(guard) = guard.filter(|guard| !writable.0.contains(guard)) {
                review.guarded.insert(guard);
                review.guarded_files.insert(change.name.clone());
            }
            continue;
        };
        review.refused.push(format!("{}: {reason}", text_of(name)));
    }
    Ok(review)
}

/// Returns the path with a guarded name that is `name` or contains it, at any depth. A file or link in place of a folder
/// such as `.vscode` counts too, since a link there would lead the host's tools to files that the box chose.
fn named_guard(guarded_names: &[PathBuf], name: &[u8]) -> Option<GitName> {
    let (path, folded) = (path_of(name), fold(path_of(name)));
    let (mut start, mut rest) = (0, folded.iter());
    loop {
        let below = rest.as_path();
        if let Some(guarded) = guarded_names.iter().find(|it| below.starts_with(it) || it.starts_with(below)) {
            return Some(name_of(&path.iter().take(start + guarded.iter().count()).collect::<PathBuf>()));
        }
        rest.next().filter(|_| rest.as_path() != "")?;
        start += 1;
    }
}

/// Git takes any folder with a `HEAD` and `refs` for a git directory, and obeys the config in it.
fn git_dir_guard(git: &Git, names: &BTreeSet<&[u8]>, name: &[u8]) -> Option<GitName> {
    let path = path_of(name);
    let is_there = |path: PathBuf| {
        let name = name_of(&path);
        let is_changed = names
            .range(name.as_slice()..)
            .take_while(|it| it.starts_with(&name))
            .any(|it| path_of(it).starts_with(&path));
        is_changed || nofollow::kind(&git.full_path(&name)).is_some()
    };
    let has = |folder: &Path, marker: &str| is_there(folder.join(marker));
    // A change counts if it is to one of the files that make the folder a git directory, or to what git runs from it.
    let is_of_git = |part: &Path| {
        ["head", "refs", "objects", "commondir", "config", "hooks"].iter().any(|it| fold(part).starts_with(it))
    };
    let mut folders = path.ancestors().skip(1).filter(|folder| path.strip_prefix(folder).is_ok_and(is_of_git));
    folders.find(|it| has(it, "HEAD") && (has(it, "refs") || has(it, "commondir"))).map(|_| name.to_vec())
}
