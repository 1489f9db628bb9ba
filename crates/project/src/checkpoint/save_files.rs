//! Saves the project's files as a tree in the store.
//!
//! Nested repositories are treated as ordinary folders, so that git never reads a config that a box wrote in one.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Access, Mode};
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType};

use super::modes::Modes;
use super::names::{GitName, join, split};
use super::project_repo::ProjectRepo;
use super::snapshot::{PathSet, RepoState, Snapshot};
use super::store_git::Git;
use super::store_index::{StoreIndex, ignored_files};
use super::{escaping, ignore, in_parallel, nofollow};

/// Lists the files that are not in the index and not ignored, and also every `.gitignore` that is ignored.
const LIST_NEW: &str = "ls-files -z --others --exclude-standard --exclude=!.gitignore";

/// How the project's files differ from the store's index.
pub struct WorktreeStatus {
    /// Files in the index that may have been modified or deleted.
    dirty: Vec<GitName>,
    /// Files that are not in the index. This includes every ignore file that applies, even one that ignores itself.
    new: Vec<GitName>,
    /// The ignore files that are in the index.
    known_ignore_files: Vec<GitName>,
}

pub fn status(git: &Git) -> io::Result<WorktreeStatus> {
    // Git reads global ignore rules from this file in its home, so put the user's and the repository's rules there.
    fs::create_dir_all(git.scratch("home/.config/git"))?;
    git.scratch_file("home/.config/git/ignore", &ignore::global(git)?)?;
    let index = StoreIndex::persistent(git);
    let (known, new) = in_parallel(
        || Ok((index.dirty()?, index.entries("ls-files -z *.gitignore")?)),
        || index.command(LIST_NEW).names(),
    );
    let (dirty, known_ignore_files) = known?;
    Ok(WorktreeStatus { dirty, new: new?, known_ignore_files })
}

/// Updates the store's index, and returns the id of its tree and the combined ignore rules.
pub fn save(
    git: &Git,
    WorktreeStatus { mut dirty, mut new, known_ignore_files }: WorktreeStatus,
    project: Option<&ProjectRepo<'_>>,
    repo: &RepoState,
    left_out: &mut PathSet,
    modes: &mut Modes,
) -> io::Result<(String, Vec<u8>)> {
    let index = StoreIndex::persistent(git);
    // Drop two kinds of entry, and list the new files again. If a nested repository has replaced a file, the file's
    // entry hides it from git. An escaped entry never matches a file on disk, so it is added again every time.
    let is_replaced =
        |name: &mut GitName| escaping::needs_escaping(name, true) || nofollow::is_folder(&git.full_path(name));
    let replaced: Vec<GitName> = dirty.extract_if(.., is_replaced).collect();
    if !replaced.is_empty() {
        index.remove(&replaced)?;
        new = index.command(LIST_NEW).names()?;
    }
    let mut new = index.expand_nested_repositories(new, left_out, || index.command(LIST_NEW))?;
    let rules = ignore::combine(
        git,
        known_ignore_files.iter().chain(&new).filter(|name| ignore::is_ignore_file(name)).collect(),
    )?;
    let rules_file = git.scratch_file("ignore", &rules)?;
    let new_ignore_files: Vec<GitName> = new.extract_if(.., |name| ignore::is_ignore_file(name)).collect();
    let ignored = ignored_files(git, &new_ignore_files, &rules_file)?;
    new.extend(new_ignore_files.into_iter().filter(|name| !ignored.contains(name)));

    // Files that the project tracks are saved even if they are ignored. Finding them means matching every name against
    // the rules, which takes as long as the rest of the checkpoint. So the list is cached under a hash of its inputs.
    let cache = git.args.store.join("tracked-though-ignored");
    let key = Sha256::digest([repo.staged.as_bytes(), &[0], &join(&left_out.0, 0), &[0], &rules].concat());
    let cached = fs::read(&cache).ok().and_then(|bytes| Some(bytes.strip_prefix(key.as_slice())?.to_vec()));
    let tracked = match &cached {
        Some(tracked) => tracked.clone(),
        None => {
            nofollow::try_remove(&cache);
            let tracked = project.map(|project| project.tracked_ignored_files(&rules_file)).unwrap_or_default();
            let kept: BTreeSet<&[u8]> = split(&tracked, 0).collect();
            let mut unwanted = index.ignored_files(&rules_file)?;
            unwanted.retain(|name| !kept.contains(name.as_slice()));
            if !left_out.0.is_empty() {
                unwanted.extend(index.entries("ls-files -z")?.into_iter().filter(|name| left_out.covers(name)));
            }
            dirty.retain(|name| !unwanted.contains(name));
            index.remove(&unwanted)?;
            tracked
        }
    };
    new.extend(split(&tracked, 0).map(<[u8]>::to_vec));
    index.update(dirty, new, left_out, modes)?;
    if cached.is_none() {
        nofollow::replace(&cache, &mut [key.as_slice(), &tracked].concat().as_slice())?;
    }
    Ok((index.command("write-tree").line()?, rules))
}

/// Prepares `now` for an undo. It adds the files that are ignored now but were not at `target`, because the undo may
/// overwrite or remove them.
pub fn extend_for_undo(git: &Git, now: &mut Snapshot, target: &Snapshot) -> io::Result<()> {
    let index = StoreIndex::temporary_copy(git)?;
    let missing = only_in(git, target, now)?;
    let hidden = PathSet::of(&git.args.hidden);
    for name in missing.iter().filter(|name| !hidden.covers(name)) {
        if grant_owner_access(git, name) && !target.left_out.covers(name) {
            now.left_out.0.remove(name);
        }
    }
    let rules = git.scratch_file("earlier-ignore", &target.ignore)?;
    let list = || index.command("ls-files -z --others --exclude-from").arg(&rules);
    let mut new = index.expand_nested_repositories(list().names()?, &mut now.left_out, list)?;
    new.extend(missing);
    index.update(Vec::new(), new, &mut now.left_out, &mut now.modes)?;
    index.command("write-tree").line().map(|tree| now.files = tree)
}

/// Prepares `now` for a diff, so that it differs from `earlier` only where an undo would act. Returns two lists: new
/// paths that only the current rules ignore, and files of `earlier` that are now hidden or unreadable.
pub fn adjust_for_diff(git: &Git, now: &mut Snapshot, earlier: &Snapshot) -> io::Result<(Vec<GitName>, Vec<GitName>)> {
    let index = StoreIndex::temporary_copy(git)?;
    index.update(Vec::new(), only_in(git, earlier, now)?, &mut now.left_out, &mut now.modes)?;
    let rules = git.scratch_file("earlier-ignore", &earlier.ignore)?;
    let mut newly_ignored =
        index.command("ls-files -z --others --directory --no-empty-directory --exclude-from").arg(&rules).names()?;
    newly_ignored.retain(|name| !now.left_out.covers(name) && !escaping::needs_escaping(name, true));
    index.remove(&ignored_files(git, &only_in(git, now, earlier)?, &rules)?)?;
    let unknown =
        git.diff_trees(&now.files, &earlier.files)?.into_iter().filter(|change| now.left_out.covers(&change.name));
    let unknown: Vec<_> = unknown.filter_map(|change| Some((change.entry?, change.name))).collect();
    let inaccessible = unknown.iter().map(|(_, name)| name.clone()).collect();
    index.set(unknown.into_iter())?;
    now.files = index.command("write-tree").line()?;
    Ok((newly_ignored, inaccessible))
}

/// Gives the owner access to a file and the folders above it, which a box may have removed with `chmod`. Returns
/// whether the file is now readable.
pub fn grant_owner_access(git: &Git, name: &[u8]) -> bool {
    let file = git.full_path(name);
    let ancestors: Vec<&Path> = file.ancestors().take_while(|above| above.starts_with(&git.args.root)).collect();
    for path in ancestors.into_iter().rev() {
        let Ok(stat) = nofollow::stat(path) else { break };
        let needed = if disk::type_of(&stat) == FileType::Directory { Mode::RWXU } else { Mode::RUSR };
        let mode = Mode::from_raw_mode(stat.st_mode);
        if !mode.contains(needed) && disk::type_of(&stat) != FileType::Symlink {
            let _ = rustix::fs::chmod(path, mode | needed);
        }
    }
    rustix::fs::access(&file, Access::READ_OK).is_ok()
}

/// Lists the files that `one` has and `other` lacks.
fn only_in(git: &Git, one: &Snapshot, other: &Snapshot) -> io::Result<Vec<GitName>> {
    Ok(git.diff_trees(&other.files, &one.files)?.into_iter().filter(|it| it.is_new).map(|it| it.name).collect())
}
