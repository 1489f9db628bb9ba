//! Takes a snapshot, and saves the project's files as a tree in the store.
//!
//! The files of a nested repository are saved like any others, so that git never reads a config that a box wrote there.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Access, Mode};
use sha2::{Digest, Sha256};
use sys::disk::{self, FileType};

use super::modes::Modes;
use super::names::{GitName, in_folder, join, split};
use super::project_repo::{Depth, ProjectRepo};
use super::snapshot::{PathSet, RepoState, Snapshot, SnapshotName};
use super::store_git::Git;
use super::store_index::{StoreIndex, ignored_files};
use super::{escaping, ignore, in_parallel, nested, nofollow, store_objects, unrestorable};

/// Lists the files that are not in the index and not ignored, and also every `.gitignore` that is ignored.
const LIST_NEW: &str = "ls-files -z --others --exclude-standard --exclude=!.gitignore";
/// Lists the ignored files. A folder in which everything is ignored is listed in place of its files.
pub const LIST_IGNORED: &str = "ls-files -z --others --ignored --directory --exclude-standard";
/// A snapshot notes at most this many ignored paths.
const MAX_IGNORED: usize = 10_000;

/// How the project's files differ from the store's index.
struct WorktreeStatus {
    /// Files in the index that may have been modified or deleted.
    dirty: Vec<GitName>,
    /// Files that are not in the index. This includes every ignore file that applies, even one that ignores itself.
    new: Vec<GitName>,
    /// All the files in the index.
    known: Vec<GitName>,
}

/// Makes git's `--exclude-standard` use the user's and the repository's ignore rules.
pub fn use_global_ignore_rules(git: &Git) -> io::Result<()> {
    // Git reads global ignore rules from this file in its home.
    fs::create_dir_all(git.scratch("home/.config/git"))?;
    git.scratch_file("home/.config/git/ignore", &ignore::global(git)?).map(drop)
}

fn status(git: &Git) -> io::Result<WorktreeStatus> {
    use_global_ignore_rules(git)?;
    let index = StoreIndex::persistent(git);
    let compare = || {
        let (known, new) =
            in_parallel(|| Ok((index.dirty()?, index.entries("ls-files -z")?)), || index.command(LIST_NEW).names());
        let (dirty, known) = known?;
        Ok(WorktreeStatus { dirty, new: new?, known })
    };
    // The index is only a cache, so one that git can't read is made again.
    compare().or_else(|_: io::Error| nofollow::remove_file(&git.args.store.join("index")).and_then(|()| compare()))
}

/// Copies the project's current state into the store, without committing it. `last` is the newest checkpoint. Paths that
/// `earlier` left out are left out here too, so that a diff or undo does not treat them as new.
pub fn take_snapshot(git: &Git, depth: Depth, last: Option<u32>, earlier: Option<&Snapshot>) -> io::Result<Snapshot> {
    let mut left_out = PathSet::of(&git.args.hidden);
    left_out.0.extend(earlier.iter().flat_map(|earlier| earlier.left_out.0.iter().cloned()));
    let (project, mut modes) = (ProjectRepo::open(git)?, Modes::load(git, git.user_umask));
    // The last checkpoint only tells us which objects need no copying, so it is no error if it is damaged.
    let last = last.filter(|_| !store_objects::is_damaged(git));
    let save_repo = || {
        let last = last.and_then(|id| Snapshot::load(git, SnapshotName::Checkpoint(id)).ok());
        let last_repo = last.as_ref().map(|last| last.repo.clone()).unwrap_or_default();
        Ok((project.as_ref().map(|project| project.save(&last_repo, depth)).transpose()?.unwrap_or_default(), last))
    };
    let (repo, status) = in_parallel(save_repo, || status(git));
    let ((repo, last), WorktreeStatus { mut dirty, new, known }) = (repo?, status?);

    let index = StoreIndex::persistent(git);
    let (mut new, ignore) = new_files_and_rules(git, &mut dirty, new, &known, &mut left_out)?;
    let rules = git.scratch_file("ignore", &ignore)?;
    let tracked = TrackedIgnored::find(git, project.as_ref(), &repo, &ignore, &left_out)?;
    // A tracked name may be a submodule, so it counts as a folder.
    let as_folders: Vec<GitName> = split(&tracked.names, 0).map(|name| in_folder(name, b".git")).collect();
    let names = known.iter().chain(&new).chain(&as_folders).map(Vec::as_slice);
    let context = nested::Context { depth, last: last.as_ref(), earlier, left_out: &left_out, rules: &rules };
    let nested = nested::save(git, names, &context)?;
    if !tracked.is_cached {
        let kept: BTreeSet<&[u8]> = split(&tracked.names, 0).collect();
        let mut unwanted = index.ignored_files(&rules)?;
        unwanted.retain(|name| !kept.contains(name.as_slice()));
        unwanted.extend(known.iter().filter(|name| left_out.covers(name)).cloned());
        dirty.retain(|name| !unwanted.contains(name));
        index.remove(&unwanted)?;
    }
    new.extend(split(&tracked.names, 0).map(<[u8]>::to_vec).chain(nested.tracked_ignored));
    index.update(dirty, new, &mut left_out, &mut modes)?;
    tracked.cache(git)?;

    let (ignored, files) = in_parallel(|| index.command(LIST_IGNORED).names(), || index.command("write-tree").line());
    let (ignored, unrestorable) =
        (ignored?.into_iter().take(MAX_IGNORED).collect(), nested.unsaved.into_iter().collect());
    let mut snapshot =
        Snapshot { files: files?, ignore, left_out, modes, repo, nested: nested.repos, unrestorable, ignored };
    snapshot.unrestorable.extend(unrestorable::list(git, &snapshot));
    Ok(snapshot)
}

/// Returns the new files, including those in nested repositories, and the combined ignore rules.
fn new_files_and_rules(
    git: &Git,
    dirty: &mut Vec<GitName>,
    mut new: Vec<GitName>,
    known: &[GitName],
    left_out: &mut PathSet,
) -> io::Result<(Vec<GitName>, Vec<u8>)> {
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
    let rules = ignore::combine(git, known.iter().chain(&new).filter(|name| ignore::is_ignore_file(name)).collect())?;
    let rules_file = git.scratch_file("ignore", &rules)?;
    let new_ignore_files: Vec<GitName> = new.extract_if(.., |name| ignore::is_ignore_file(name)).collect();
    let ignored = ignored_files(git, &new_ignore_files, &rules_file)?;
    new.extend(new_ignore_files.into_iter().filter(|name| !ignored.contains(name)));
    Ok((new, rules))
}

/// The files that the project's repository tracks although they are ignored. They are saved too.
///
/// Finding them means matching every name against the rules, which takes as long as the rest of the checkpoint. So the
/// list is cached under a hash of its inputs.
struct TrackedIgnored {
    /// Each ends in a zero byte.
    names: Vec<u8>,
    key: Vec<u8>,
    is_cached: bool,
}

impl TrackedIgnored {
    const CACHE: &str = "tracked-though-ignored";

    fn find(
        git: &Git,
        project: Option<&ProjectRepo<'_>>,
        repo: &RepoState,
        rules: &[u8],
        left_out: &PathSet,
    ) -> io::Result<Self> {
        let cache = git.args.store.join(Self::CACHE);
        let key = Sha256::digest([repo.staged.as_bytes(), &[0], &join(&left_out.0, 0), &[0], rules].concat()).to_vec();
        if let Some(names) = fs::read(&cache).ok().and_then(|bytes| Some(bytes.strip_prefix(key.as_slice())?.to_vec()))
        {
            return Ok(Self { names, key, is_cached: true });
        }
        nofollow::try_remove(&cache);
        let rules = git.scratch_file("ignore", rules)?;
        Ok(Self {
            names: project.map(|it| it.tracked_ignored_files(&rules)).unwrap_or_default(),
            key,
            is_cached: false,
        })
    }

    /// Call this only once the index has been brought in line with the same inputs.
    fn cache(self, git: &Git) -> io::Result<()> {
        match self.is_cached {
            true => Ok(()),
            false => {
                nofollow::replace(&git.args.store.join(Self::CACHE), &mut [self.key, self.names].concat().as_slice())
            }
        }
    }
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

/// The files that a diff does not compare.
pub struct Uncompared {
    /// New paths that only the current rules ignore.
    pub newly_ignored: Vec<GitName>,
    /// Files that only the earlier rules ignore.
    pub unignored: BTreeSet<GitName>,
    /// Files of the earlier snapshot that are now hidden or unreadable.
    pub inaccessible: Vec<GitName>,
}

/// Prepares `now` for a diff, so that it differs from `earlier` only where an undo would act.
pub fn adjust_for_diff(git: &Git, now: &mut Snapshot, earlier: &Snapshot) -> io::Result<Uncompared> {
    let index = StoreIndex::temporary_copy(git)?;
    index.update(Vec::new(), only_in(git, earlier, now)?, &mut now.left_out, &mut now.modes)?;
    let rules = git.scratch_file("earlier-ignore", &earlier.ignore)?;
    let mut newly_ignored =
        index.command("ls-files -z --others --directory --no-empty-directory --exclude-from").arg(&rules).names()?;
    newly_ignored.retain(|name| !now.left_out.covers(name) && !escaping::needs_escaping(name, true));
    let unignored = ignored_files(git, &only_in(git, now, earlier)?, &rules)?;
    index.remove(&unignored)?;
    let unknown =
        git.diff_trees(&now.files, &earlier.files)?.into_iter().filter(|change| now.left_out.covers(&change.name));
    let unknown: Vec<_> = unknown.filter_map(|change| Some((change.entry?, change.name))).collect();
    let inaccessible = unknown.iter().map(|(_, name)| name.clone()).collect();
    index.set(unknown.into_iter())?;
    now.files = index.command("write-tree").line()?;
    Ok(Uncompared { newly_ignored, unignored, inaccessible })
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
