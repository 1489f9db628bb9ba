//! Finds hard links through which a box could change a guarded file under another name.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use policy::{Files, Tier};
use rustix::io::Errno;
use sys::disk;

use super::Error;

/// Looks for a guarded file with a hard link in a place that the box can write, and returns the file and that link.
/// `private` lists the box's own folders.
///
/// The search is slow, so it starts only if some guarded file has more links than `guarded` accounts for.
pub fn writable_alias(
    guarded: &BTreeSet<PathBuf>,
    files: &Files,
    private: &[PathBuf],
) -> Result<Option<(PathBuf, PathBuf)>, Error> {
    let mut wanted = BTreeMap::new();
    for path in guarded.iter().filter(|path| !files.writable(path)) {
        if let Some(file) = path.symlink_metadata().ok().filter(|file| file.is_file() && file.nlink() > 1) {
            wanted
                .entry((file.dev(), file.ino()))
                .and_modify(|(_, others): &mut (_, u64)| *others = others.saturating_sub(1))
                .or_insert((path, file.nlink() - 1));
        }
    }
    wanted.retain(|_, (_, others)| *others > 0);
    if wanted.is_empty() {
        return Ok(None);
    }
    let granted = files.rules().filter(|(_, rule)| rule.tier == Tier::ReadWrite).map(|(path, _)| path.to_owned());
    let mut waiting: Vec<PathBuf> = granted.chain(private.iter().cloned()).collect();
    while let Some(path) = waiting.pop() {
        // Another user's unreadable folder can be skipped, since the box can't enter it either. One of the user's own
        // can't be skipped, because the box could make it readable.
        let is_other_users = |folder: &Path| disk::is_folder(folder) && !disk::is_own_folder(folder);
        let file = match path.symlink_metadata() {
            Ok(file) => file,
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied && path.parent().is_some_and(is_other_users) => {
                continue;
            }
            Err(cause) => return Err(Error::Search { path, cause }),
        };
        if let Some((original, _)) = wanted.get(&(file.dev(), file.ino())) {
            return Ok(Some((original.to_path_buf(), path)));
        }
        if file.is_dir() {
            let entries = match disk::list(&path) {
                Ok(entries) => entries,
                Err(cause) if disk::means_absent(cause) || (cause == Errno::ACCESS && is_other_users(&path)) => {
                    continue;
                }
                Err(cause) => return Err(Error::Search { path, cause: cause.into() }),
            };
            let below = entries.into_iter().map(|(name, _)| path.join(name));
            waiting.extend(below.filter(|below| files.rule_on(below).is_none()));
        }
    }
    Ok(None)
}
