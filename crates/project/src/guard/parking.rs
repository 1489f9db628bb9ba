//! Lets a box remove a guarded file or folder without the host losing its version, by parking that in the slot.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use sys::disk::{self, FileType, rename};

use super::mirror::{Mirror, remove};
use super::quarantine;
use super::tree::{self, Tree};

/// A file that appears within this time of the box removing it is taken to be the box's rewrite. A later one may be the
/// user's, so it is also kept in quarantine.
const REWRITE_TIME: Duration = Duration::from_secs(2);

/// What [`Mirror::unpark`] found and did.
#[derive(Default)]
pub struct Unparked {
    /// The file that had been created at the path. Its writer may not have finished.
    pub replacement: Option<File>,
    /// Where that file has been quarantined, if it may be the user's or could not be read into the copy.
    pub quarantined: Option<PathBuf>,
    /// Whether the host's version had to be copied back instead of renamed. It then had no mount over it for a moment,
    /// so a box may have opened it.
    pub was_copied: bool,
}

impl Mirror {
    /// Moves the host's version into the slot, so that the box sees nothing at the path. Every box's mount over it
    /// moves with it and comes back with it, so no box ever reaches it.
    pub fn park(&mut self) -> io::Result<()> {
        self.record.notes.own_inode = Some(disk::stat(&self.guarded.path)?.st_ino);
        self.save(true)?;
        match rename(&self.guarded.path, &self.slot.parked(), RenameFlags::empty()) {
            Err(Errno::XDEV) => {
                // The store is on another file system, so copy the files there and then remove them. That would lose a
                // shared folder, which is never copied, so refuse if there is one.
                if self.reader.shared.iter().any(|name| disk::kind(&self.guarded.path.join(name)).is_some()) {
                    return Err(Errno::XDEV.into());
                }
                let own = self.read(&self.guarded.path)?;
                let draft = self.slot.parked().with_extension("new");
                self.guarded.is_folder.then(|| disk::make_folder(&draft)).transpose()?;
                tree::write_all(&draft, &own).inspect_err(|_| disk::remove_tree(&draft))?;
                File::open(&draft)?.sync_all()?;
                self.record.notes.own_inode = Some(disk::stat(&draft)?.st_ino);
                self.save(true)?;
                rename(&draft, &self.slot.parked(), RenameFlags::empty())?;
                tree::changes(&own, &Tree::new()).iter().try_for_each(|it| tree::write(&self.path_of(it), None))?;
                tree::write(&self.guarded.path, None)
            }
            moved => Ok(moved?),
        }
    }

    /// Moves the host's version back to its path. Whatever has been created there is read into the copy or quarantined.
    pub fn unpark(&mut self) -> io::Result<Unparked> {
        let (path, parked) = (self.guarded.path.clone(), self.slot.parked());
        let (own, found) = (disk::stat(&parked)?, disk::stat(&path).ok());
        let is_own = |inode| Some(inode) == self.record.notes.own_inode;
        // If the host's version is already in place, a launcher was killed just after the exchange below. What is
        // parked is then the box's version, which the copy already has.
        if found.as_ref().is_some_and(|found| is_own(found.st_ino)) && !is_own(own.st_ino) {
            remove(&parked);
            return Ok(Unparked::default());
        }
        disk::make_folder(path.parent().unwrap_or(&path))?;
        let mut unparked = Unparked { replacement: disk::open_file(&path, OFlags::RDONLY).ok(), ..Unparked::default() };
        let is_same_type = found.as_ref().is_some_and(|found| disk::type_of(found) == disk::type_of(&own));
        if found.is_some() && (!is_same_type || self.read_into_copy(&path).is_err()) {
            unparked.quarantined = Some(quarantine::rename(&path, &path)?);
        }
        let is_in_copy = found.is_some() && unparked.quarantined.is_none();
        let parked_for =
            UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_secs(own.st_ctime.unsigned_abs()));
        // What is at the path is about to be deleted. Quarantine it instead if it may be the user's work, or if it
        // contains a shared folder, which the copy lacks.
        let must_keep = is_in_copy
            && match disk::type_of(&own) {
                FileType::Directory => self.reader.shared.iter().any(|name| disk::kind(&path.join(name)).is_some()),
                _ => parked_for > REWRITE_TIME && self.read(&path)? != self.read(&parked)?,
            };
        match rename(&parked, &path, if is_in_copy { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE }) {
            Ok(()) if must_keep => unparked.quarantined = Some(quarantine::rename(&parked, &path)?),
            // Read the folder again, since the box may have added to it just before the exchange.
            Ok(()) if is_in_copy && self.guarded.is_folder => self.read_into_copy(&parked).unwrap_or_default(),
            Ok(()) => {}
            // The store is on another file system, or this one lacks the rename flags, so copy the files back.
            Err(Errno::XDEV | Errno::INVAL) => {
                unparked.quarantined =
                    must_keep.then(|| quarantine::rename(&path, &path)).transpose()?.or(unparked.quarantined);
                self.guarded.is_folder.then(|| disk::make_folder(&path)).transpose()?;
                let changes = tree::changes(&self.read(&path)?, &self.read(&parked)?);
                changes.iter().try_for_each(|change| tree::write(&self.path_of(change), change.new.as_ref()))?;
                unparked.was_copied = true;
            }
            Err(cause) => return Err(cause.into()),
        }
        remove(&parked);
        Ok(unparked)
    }

    fn read_into_copy(&self, root: &Path) -> io::Result<()> {
        self.read(root)?.iter().try_for_each(|(relative, node)| self.write_copy(relative, Some(node)))
    }
}
