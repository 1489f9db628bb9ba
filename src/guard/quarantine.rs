//! Renaming the guarded files that appear during a run. Nothing is deleted.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::{Error, Scan};
use crate::disk;
use crate::git::{Repository, is_git_dir};

const EXCLUDES: &str = "\n# Set aside by ralph-box.\n*.quarantined\n*.quarantined.[0-9]*\n";

#[derive(Default)]
pub struct Sweep {
    /// Each quarantined path, and where it is now.
    pub moved: Vec<(PathBuf, PathBuf)>,
    /// Each path that was put back, and where its changed copy is, unless it had been removed.
    pub put_back: Vec<(PathBuf, Option<PathBuf>)>,
    pub failures: Vec<Error>,
}

/// Quarantines every danger that `scan` found, but for the paths that were there before.
pub fn sweep(scan: &mut Scan<'_>, existing: &BTreeSet<PathBuf>) -> Sweep {
    let mut sweep = Sweep::default();
    for (path, found) in scan.found.clone().iter().filter(|(path, _)| !existing.contains(*path)) {
        for path in scan.dangers(path, found) {
            // A new name would take a hidden file out from under its rule.
            if existing.range(path.clone()..).next().is_some_and(|kept| kept.starts_with(&path)) {
                continue;
            }
            let destination = destination(scan, &path);
            match scan.access.within(path.parent().unwrap_or(&path), || rename(&path, &destination)) {
                Ok(new) => {
                    // The rename is what protects the host. This only keeps `git add -A` tidy.
                    let _ = exclude(scan, &path);
                    sweep.moved.push((path, new));
                }
                // The box moved it, or another box's launcher came first.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(cause) => sweep.failures.push(Error::Quarantine { path, cause: cause.into() }),
            }
        }
    }
    sweep.failures.extend(scan.check().err());
    sweep
}

/// Where `path` goes, but for the suffix. Among git's `modules` and `worktrees` any name would be taken up.
fn destination(scan: &Scan<'_>, path: &Path) -> PathBuf {
    let git_dir = path.ancestors().skip(1).find(|above| scan.git_dirs.contains(*above));
    let in_place = |git_dir: &&Path| ["modules", "worktrees"].iter().any(|place| path.starts_with(git_dir.join(place)));
    git_dir.filter(in_place).zip(path.file_name()).map_or_else(|| path.to_owned(), |(git_dir, name)| git_dir.join(name))
}

/// Renames `path` to `destination` with the first free suffix.
pub(super) fn rename(path: &Path, destination: &Path) -> Result<PathBuf, Errno> {
    let ((from, old), (to, name)) = (disk::open_parent(path)?, disk::open_parent(destination)?);
    let mut new = disk::with_suffix(name, ".quarantined");
    for number in 1_u64.. {
        match rustix::fs::renameat_with(&from, old, &to, &new, RenameFlags::NOREPLACE) {
            Ok(()) => break,
            // Network file systems lack the flag.
            Err(Errno::INVAL) if disk::kind(&destination.with_file_name(&new)).is_none() => {
                rustix::fs::renameat(&from, old, &to, &new)?;
                break;
            }
            Err(Errno::EXIST | Errno::INVAL) => new = disk::with_suffix(name, &format!(".quarantined.{number}")),
            Err(cause) => return Err(cause),
        }
    }
    Ok(destination.with_file_name(new))
}

pub(super) fn exclude(scan: &Scan<'_>, path: &Path) -> io::Result<()> {
    // A `git init` that is still at work would fail on finding the file there.
    let Some(repository) = Repository::around(path).filter(|it| is_git_dir(&it.common_dir)) else { return Ok(()) };
    let list = repository.common_dir.join("info/exclude");
    let listed =
        disk::read(&list, disk::SMALL_FILE).is_ok_and(|text| String::from_utf8_lossy(&text).contains(EXCLUDES));
    if listed || path.starts_with(&repository.common_dir) || !scan.files.writable(&list) {
        return Ok(());
    }
    let _ = rustix::fs::mkdirat(disk::open(&repository.common_dir, disk::HANDLE)?, "info", Mode::from(0o777));
    disk::open_file(&list, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)?.write_all(EXCLUDES.as_bytes())
}
