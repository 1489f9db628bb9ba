//! Rewrites the store as one pack. That frees the objects of expired checkpoints, and stores the versions of a file as
//! differences.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, io};

use super::names::{join, split};
use super::nofollow;
use super::snapshot::{RepoState, Snapshot, SnapshotName};
use super::store_git::Git;
use super::store_index::StoreIndex;
use super::store_objects::{self, ObjectFiles};
use super::transfer::LOOK_UP;

/// This file holds the store's size in bytes after the last packing, or after its first checkpoint.
const PACKED_SIZE: &str = "packed-size";
/// A store that has grown by less than this is not packed on account of its size.
const MIN_GROWTH: u64 = 64 << 20;

/// Whether the store has more than doubled since it was last packed.
pub fn is_due(git: &Git) -> bool {
    let size = ObjectFiles::list(&git.args.store).bytes();
    let packed = fs::read_to_string(git.args.store.join(PACKED_SIZE)).ok().and_then(|text| text.parse::<u64>().ok());
    packed.map_or_else(|| record_size(git, size).is_err(), |packed| size > packed.saturating_mul(2) + MIN_GROWTH)
}

/// Removes every checkpoint but those in `keep`, and packs what they need. Nothing is removed until the new pack is on
/// the disk, so it is safe to kill this at any point.
pub fn pack(git: &Git, keep: &[u32]) -> io::Result<()> {
    let refs = git.args.store.join("refs/checkpoints");
    let is_kept =
        |name: &std::ffi::OsString| name.to_str().and_then(|id| id.parse().ok()).is_some_and(|id| keep.contains(&id));
    nofollow::list_folder(&refs)
        .iter()
        .filter(|name| !is_kept(name))
        .try_for_each(|name| fs::remove_file(refs.join(name)))?;
    nofollow::try_remove(&git.args.store.join(SnapshotName::Merged.to_string()));

    // This comes first, so that a packing that runs out of memory is not tried again at every checkpoint.
    record_size(git, ObjectFiles::list(&git.args.store).bytes())?;
    let objects = needed_objects(git, keep)?;
    let pack = git.store("pack-objects -q --threads=1 --window-memory=256m --delta-base-offset objects/pack/pack");
    let packs = pack.input(&objects)?.line()?;
    let before = ObjectFiles::list(&git.args.store);
    ObjectFiles::forget(git);
    // An index goes before its pack, so that git never finds one without the other.
    let old = before.names().filter(|name| !packs.lines().any(|pack| name.contains(pack)));
    old.for_each(|name| store_objects::remove(git, name));
    record_size(git, ObjectFiles::list(&git.args.store).bytes())
}

/// Lists the objects that the kept snapshots and the store's index need. Each line has an id and, where one is known, a
/// path, by which git finds the versions of a file.
fn needed_objects(git: &Git, keep: &[u32]) -> io::Result<Vec<u8>> {
    // The history of a shallow clone ends early, so the tips are grouped by where it ends.
    let mut tips: BTreeMap<Vec<u8>, BTreeSet<Vec<u8>>> = BTreeMap::new();
    let mut roots: BTreeSet<Vec<u8>> = BTreeSet::new();
    let snapshots =
        keep.iter().map(|id| SnapshotName::Checkpoint(*id)).chain([SnapshotName::CopyStart, SnapshotName::CopyNow]);
    roots.extend(snapshots.map(|name| name.to_string().into_bytes()));
    roots.extend(StoreIndex::persistent(git).command("write-tree").line().map(String::into_bytes));
    let mut seen_indexes = BTreeSet::new();
    for id in with_distinct_repositories(git, keep)? {
        let snapshot = Snapshot::load(git, SnapshotName::Checkpoint(id))?;
        for (_, repo) in snapshot.repos() {
            tips.entry(repo.shallow(git)?).or_default().extend(repo.refs.values().map(|tip| tip.clone().into_bytes()));
            if !repo.staged.is_empty() && seen_indexes.insert(repo.staged.clone()) {
                roots.extend(staged_blobs(git, repo)?);
            }
        }
    }
    tips.entry(Vec::new()).or_default().extend(roots);
    let mut objects = Vec::new();
    for (shallow, tips) in tips {
        let walk = git.store("rev-list --objects --missing=allow-any --ignore-missing --stdin");
        let walk = walk.env("GIT_SHALLOW_FILE", git.scratch_file("shallow", &shallow)?);
        objects.extend(walk.input(&join(tips, b'\n'))?.bytes()?);
    }
    Ok(objects)
}

/// Leaves out each checkpoint whose repositories are as in an earlier one. Loading one takes two git commands.
fn with_distinct_repositories(git: &Git, ids: &[u32]) -> io::Result<Vec<u32>> {
    const PARTS: [&str; 4] = ["refs", "staged", "git/shallow", "nested"];
    let names = ids.iter().flat_map(|id| PARTS.map(|part| format!("{}:{part}", SnapshotName::Checkpoint(*id))));
    let found = git.store(LOOK_UP).input(&join(names, b'\n'))?.bytes()?;
    let found: Vec<_> = split(&found, b'\n').map(|line| Some(line).filter(|it| !it.ends_with(b" missing"))).collect();
    let (mut parts, mut seen) = (found.chunks(PARTS.len()), BTreeSet::new());
    Ok(ids.iter().copied().filter(|_| parts.next().is_none_or(|parts| seen.insert(parts))).collect())
}

/// Lists the objects in a saved index.
fn staged_blobs(git: &Git, repo: &RepoState) -> io::Result<Vec<Vec<u8>>> {
    // Git looks for the rest of a split index beside it.
    for (name, blob) in repo.git_files.iter().filter(|(name, _)| *name == "index" || name.starts_with("sharedindex.")) {
        git.scratch_file(name, &git.store("cat-file blob").arg(blob).bytes()?)?;
    }
    let entries = git.store("ls-files -z --stage").env("GIT_INDEX_FILE", git.scratch("index")).bytes()?;
    let blobs = split(&entries, 0).filter(|entry| !entry.starts_with(b"160000"));
    Ok(blobs.filter_map(|entry| Some(entry.split(|byte| *byte == b' ').nth(1)?.to_vec())).collect())
}

fn record_size(git: &Git, size: u64) -> io::Result<()> {
    nofollow::replace(&git.args.store.join(PACKED_SIZE), &mut size.to_string().as_bytes())
}
