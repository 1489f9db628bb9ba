//! Lets a box remove a guarded file or folder that it shares with the host, without the host losing it.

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

/// A file that appears this soon after the box removed it is taken for the box's. A later one may be the user's.
const REWRITE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Unparked {
    /// The file that had taken the place, whose writer may not be done.
    pub replacement: Option<File>,
    /// Where that is now, if it may be the user's or could not be taken into the copy.
    pub quarantined: Option<PathBuf>,
    /// The host's own had to be written anew, so a box may have opened it before it was mounted over.
    pub was_copied: bool,
}

impl Mirror {
    /// Moves the host's own file or folder into the store, so that the box sees nothing in its place. The mounts over
    /// it, of every box, move with it and come back with it, so no box ever reaches it.
    pub fn park(&mut self) -> io::Result<()> {
        self.record.notes.own_inode = Some(disk::stat(&self.guarded.path)?.st_ino);
        self.save(true)?;
        match rename(&self.guarded.path, &self.slot.parked(), RenameFlags::empty()) {
            Err(Errno::XDEV) => {
                // A shared folder can't be copied, so it can't be parked this way.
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

    /// Puts the host's own back. What is in its place by now becomes the copy.
    pub fn unpark(&mut self) -> io::Result<Unparked> {
        let (path, parked) = (self.guarded.path.clone(), self.slot.parked());
        let (own, found) = (disk::stat(&parked)?, disk::stat(&path).ok());
        let is_own = |inode| Some(inode) == self.record.notes.own_inode;
        // A launcher was killed just after the exchange below, so what is parked is the box's.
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
        let must_keep = is_in_copy
            && match disk::type_of(&own) {
                FileType::Directory => self.reader.shared.iter().any(|name| disk::kind(&path.join(name)).is_some()),
                _ => parked_for > REWRITE_TIME && self.read(&path)? != self.read(&parked)?,
            };
        match rename(&parked, &path, if is_in_copy { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE }) {
            Ok(()) if must_keep => unparked.quarantined = Some(quarantine::rename(&parked, &path)?),
            // It may have grown since it was read.
            Ok(()) if is_in_copy && self.guarded.is_folder => self.read_into_copy(&parked).unwrap_or_default(),
            Ok(()) => {}
            // Another file system, or one that lacks the flags.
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
