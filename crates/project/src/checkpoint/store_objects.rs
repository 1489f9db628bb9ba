//! Looks after the store's object files. It finds damaged ones before they are relied on, and removes what a failed or
//! killed task has left.
//!
//! Git never writes an object again if a file of its name exists, so one damaged file would spoil every later
//! checkpoint too. The store therefore keeps a list of the files as the last task left them, and each file that differs
//! from that list is read in full.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use text::report;

use super::nofollow;
use super::store_git::Git;

const LIST: &str = "objects-seen";
/// This file exists from when damage is found until the next checkpoint has saved everything again.
const DAMAGE_MARKER: &str = "damaged";

/// The store's object files by their path in `objects`, each with its size and modification time.
#[derive(PartialEq)]
pub struct ObjectFiles(BTreeMap<String, (u64, String)>);

impl ObjectFiles {
    pub fn list(store: &Path) -> Self {
        let mut files = BTreeMap::new();
        for folder in fs::read_dir(store.join("objects")).into_iter().flatten().flatten() {
            let prefix = folder.file_name().to_string_lossy().into_owned();
            let inside = fs::read_dir(folder.path()).into_iter().flatten().flatten();
            let inside = inside.map(|file| (format!("{prefix}/{}", file.file_name().display()), file.metadata()));
            for (name, file) in inside.chain([(prefix.clone(), folder.metadata())]) {
                let file = file.ok().filter(|file| file.is_file() && prefix != "info");
                files.extend(file.map(|file| (name, (file.len(), format!("{}.{}", file.mtime(), file.mtime_nsec())))));
            }
        }
        Self(files)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(|(size, _)| size).sum()
    }

    /// Records these files as sound. If that fails, the next task only has more to read.
    pub fn record(&self, git: &Git) {
        let lines: String = self.0.iter().map(|(name, (size, time))| format!("{name} {size} {time}\n")).collect();
        let _ = nofollow::replace(&git.args.store.join(LIST), &mut lines.as_bytes());
    }

    fn recorded(git: &Git) -> Self {
        let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [name, size, time] => Some((name.to_owned(), (size.parse().ok()?, time.to_owned()))),
            _ => None,
        };
        Self(fs::read_to_string(git.args.store.join(LIST)).unwrap_or_default().lines().filter_map(parse).collect())
    }

    /// Call this before removing files on purpose, so that a task that is killed meanwhile does not look like damage.
    pub fn forget(git: &Git) {
        nofollow::try_remove(&git.args.store.join(LIST));
    }
}

/// Runs a task that adds objects, with the store locked and checked. If the task fails, its objects are removed again,
/// since the cause may be a full disk.
pub fn write<T>(git: &Git, task: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let _lock = git.lock()?;
    let (before, recorded) = remove_damaged(git)?;
    let outcome = task();
    let mut after = ObjectFiles::list(&git.args.store);
    if outcome.is_err() && after != before {
        // The index may name the new objects.
        nofollow::try_remove(&git.args.store.join("index"));
        after.0.extract_if(.., |name, _| !before.0.contains_key(name)).for_each(|(name, _)| remove(git, &name));
    }
    if after != recorded {
        after.record(git);
    }
    outcome
}

/// Whether objects have been lost since the last checkpoint, so that its history can't be taken as saved.
pub fn is_damaged(git: &Git) -> bool {
    git.args.store.join(DAMAGE_MARKER).exists()
}

pub fn note_saved_again(git: &Git) {
    nofollow::try_remove(&git.args.store.join(DAMAGE_MARKER));
}

pub fn remove(git: &Git, name: &str) {
    let _ = fs::remove_file(object_path(git, name));
}

/// Removes the half-written objects of tasks that were killed. No task may be running.
pub fn remove_temporary_objects(store: &Path) {
    for name in ObjectFiles::list(store).names().filter(|name| is_temporary(name)) {
        let _ = sys::disk::remove(&store.join("objects").join(name));
    }
}

fn is_temporary(name: &str) -> bool {
    name.contains("tmp") || name.ends_with(".keep")
}

/// Removes temporary files, and sets damaged ones aside. Returns the files that are left, and those that the last task recorded.
fn remove_damaged(git: &Git) -> io::Result<(ObjectFiles, ObjectFiles)> {
    let (mut files, recorded) = (ObjectFiles::list(&git.args.store), ObjectFiles::recorded(git));
    files.0.extract_if(.., |name, _| is_temporary(name)).for_each(|(name, _)| remove(git, &name));
    let changed = files.0.iter().filter(|(name, stamp)| recorded.0.get(*name) != Some(stamp)).map(|(name, _)| name);
    let (packed, loose): (Vec<&String>, Vec<&String>) = changed.partition(|name| name.starts_with("pack/"));
    let missing: Vec<&String> = recorded.names().filter(|name| !files.0.contains_key(*name)).collect();
    let bad_packed: Vec<&String> = packed.into_iter().filter(|name| !has_valid_checksum(git, name)).collect();
    let bad_loose = unreadable(git, &loose);
    if !bad_loose.is_empty() {
        // If git can't even read nothing, the fault is not in the objects.
        git.read_each([""; 0], |_, _| Ok(()))?;
    }
    if missing.is_empty() && bad_packed.is_empty() && bad_loose.is_empty() {
        return Ok((files, recorded));
    }

    report::print(format_args!(
        "{} had damaged or missing objects; the present state is saved again, but an earlier checkpoint may lack files",
        git.args.store.display()
    ));
    File::create(git.args.store.join(DAMAGE_MARKER))?;
    nofollow::try_remove(&git.args.store.join("index"));
    bad_loose.into_iter().try_for_each(|name| set_aside(git, name))?;
    let packs = bad_packed.into_iter().chain(missing).filter(|name| name.starts_with("pack/"));
    let packs: BTreeSet<&str> = packs.filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
    packs.into_iter().try_for_each(|stem| repair_pack(git, stem))?;
    Ok((ObjectFiles::list(&git.args.store), recorded))
}

/// Makes a pack's indexes again or, if the pack itself is damaged, keeps each object in it that can still be read.
fn repair_pack(git: &Git, stem: &str) -> io::Result<()> {
    ["idx", "rev"].into_iter().for_each(|kind| remove(git, &format!("{stem}.{kind}")));
    let name = format!("{stem}.pack");
    let pack = match File::open(object_path(git, &name)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        pack => pack?,
    };
    if has_valid_checksum(git, &name) {
        return git.store("index-pack").arg(object_path(git, &name)).bytes().map(drop);
    }
    // This always reports the damage as a failure.
    let _ = git.store("unpack-objects -r -q").input_from(pack).bytes();
    set_aside(git, &name)
}

/// A damaged file is not deleted, since it may hold the only copy of something.
fn set_aside(git: &Git, name: &str) -> io::Result<()> {
    let folder = git.args.store.join("lost-found");
    fs::create_dir_all(&folder)?;
    fs::rename(object_path(git, name), folder.join(name.replace('/', "-")))
}

/// Finds the loose objects that git can't read to their end. Git stops at the first, so the list is halved until each
/// is found.
fn unreadable<'a>(git: &Git, names: &[&'a String]) -> Vec<&'a String> {
    if names.is_empty() {
        return Vec::new();
    }
    let mut missing = Vec::new();
    let read = git.read_each(names.iter().map(|name| name.replace('/', "")), |position, found| {
        missing.extend(names.get(position).copied().filter(|_| found.is_none()));
        Ok(())
    });
    match (read, names.split_at(names.len() / 2)) {
        (Ok(()), _) => missing,
        (Err(_), ([], one)) => one.to_vec(),
        (Err(_), (first, second)) => [unreadable(git, first), unreadable(git, second)].concat(),
    }
}

/// A pack and its indexes each end in the hash of all that comes before it.
fn has_valid_checksum(git: &Git, name: &str) -> bool {
    let check = || -> io::Result<bool> {
        let (mut file, mut stored) = (File::open(object_path(git, name))?, Vec::new());
        let length = file.metadata()?.len().saturating_sub(git.hash_kind().len_in_bytes() as u64);
        let computed = git.hash(b"", &mut (&mut file).take(length))?;
        file.read_to_end(&mut stored)?;
        Ok(hex::encode(stored) == computed)
    };
    check().unwrap_or(false)
}

fn object_path(git: &Git, name: &str) -> PathBuf {
    git.args.store.join("objects").join(name)
}
