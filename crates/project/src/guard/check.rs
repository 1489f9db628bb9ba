//! Checks one entry after something may have changed there, on the host or in the private copy.
//!
//! [`Entry::check`] lists the steps in order. The rest of this file is those steps.

use std::fs::File;
use std::io;
use std::time::Instant;

use policy::Guarded;
use rustix::fs::OFlags;
use sys::disk::{self, FileType};

use super::entry::{Context, Entry, SAVE_TIME};
use super::mirror::Mirror;
use super::tree::Tree;

/// What the host has at an entry's path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnHost {
    /// Nothing is there. The path may have been removed, or an editor may be about to write it again.
    Missing,
    /// An empty file is there, which an editor may be about to fill.
    EmptyFile,
    /// The expected file or folder is there.
    Present,
    /// Something else is there, such as a link in place of a file.
    WrongType,
}

/// How a check goes on after the first look at the host's path.
enum Next {
    /// Go on to compare and judge the contents.
    Continue,
    /// Stop, and check again shortly, because a save may be under way.
    Wait,
    /// Stop, and keep the entry.
    Keep,
    /// Stop, and drop the entry, because nothing is left for it to guard.
    Drop,
}

impl Entry {
    /// Deals with whatever has changed on either side, and returns whether the entry is still needed.
    ///
    /// An error means that the host may be left with an unreviewed file that it would run, so the box has to end.
    pub fn check(&mut self, context: &mut Context) -> io::Result<bool> {
        if self.is_read_only {
            self.mount_again(context)?;
            return Ok(disk::kind(self.path()).is_some());
        }
        let waiting_since = self.waiting_since.take();
        let may_wait = !context.judge.is_last_sweep && waiting_since.is_none_or(|since| since.elapsed() < SAVE_TIME);
        (self.is_due, self.waits_for_git) = (false, false);

        // 1. Lock the slot. Failing to do so does not end the check, since the host's files must still be judged.
        let mut opened = self.is_mirrored.then(|| self.open());

        // 2. Deal with a path that has been removed or replaced.
        let on_host = self.look_at_host()?;
        let next = match &mut opened {
            Some(Ok(mirror)) if mirror.slot.is_parked() => self.check_parked(mirror, on_host, may_wait, context)?,
            // The host's version can't be brought back without the mirror, so return the error from opening it.
            Some(Err(_)) if self.slot.is_parked() => return opened.transpose().map(|_| true),
            _ => self.check_unparked(&mut opened, on_host, may_wait, context)?,
        };
        match next {
            Next::Continue => {}
            Next::Wait => {
                self.check_again_soon(waiting_since);
                return Ok(true);
            }
            Next::Keep => return Ok(true),
            Next::Drop => return Ok(false),
        }

        // 3. Make sure that the private copy exists and is mounted.
        if let Some(Ok(mirror)) = &mut opened {
            self.recreate_missing_copy(mirror, context)?;
        }
        if self.is_mirrored && disk::kind(&self.slot.copy()).is_some() {
            self.mount_again(context)?;
        }

        // 4. If the box can write the host's files, judge them and revert the changes that may not stay.
        let judged_config = self.open_mounted_config(context);
        let (refused, is_host_waiting) = self.judge_host(&mut opened, may_wait, context)?;
        let postpones_sync = self.must_postpone_sync(context);
        let mut mirror = if refused.is_empty() && (!self.is_mirrored || postpones_sync) {
            None
        } else {
            self.ok_or_retry_later(opened.unwrap_or_else(|| self.open()), context)
        };
        self.revert(refused, judged_config.as_ref(), &mut mirror, context)?;

        // 5. Sync the host and the copy.
        let synced = mirror.as_mut().map(|mirror| self.sync(mirror, may_wait, context));
        let is_copy_waiting = synced.and_then(|synced| self.ok_or_retry_later(synced, context)).unwrap_or(false);
        if is_host_waiting || is_copy_waiting {
            self.check_again_soon(waiting_since);
        }
        Ok(true)
    }

    /// Finds out what is at the entry's path, and updates `is_absent`.
    fn look_at_host(&mut self) -> io::Result<OnHost> {
        let found = match disk::stat(self.path()) {
            Err(cause) if disk::means_absent(cause) => None,
            stat => Some(stat?),
        };
        self.is_absent = found.is_none();
        let expected = if self.guarded().is_folder { FileType::Directory } else { FileType::RegularFile };
        Ok(match found {
            None => OnHost::Missing,
            Some(stat) if disk::type_of(&stat) != expected => OnHost::WrongType,
            Some(stat) if !self.guarded().is_folder && stat.st_size == 0 => OnHost::EmptyFile,
            Some(_) => OnHost::Present,
        })
    }

    /// Handles a path that a box has removed, so that the host's version is parked.
    fn check_parked(
        &mut self,
        mirror: &mut Mirror,
        on_host: OnHost,
        may_wait: bool,
        context: &mut Context,
    ) -> io::Result<Next> {
        match on_host {
            // The path is still free, so only the removal itself has to be judged.
            OnHost::Missing => {
                let synced = self.sync(mirror, may_wait, context);
                Ok(if self.ok_or_retry_later(synced, context) == Some(true) { Next::Wait } else { Next::Keep })
            }
            OnHost::EmptyFile if may_wait => Ok(Next::Wait),
            // A known link has replaced the path, as after a checkout. The parked version is no longer needed.
            OnHost::WrongType if context.judge.is_known_link(self.guarded()) => mirror.forget().map(|()| Next::Drop),
            // Something new is there. It goes into the copy or into quarantine, and the host's version comes back.
            _ => self.unpark(mirror, context).map(|()| Next::Continue),
        }
    }

    /// Handles a path whose host version is not parked, and so should be in its place.
    fn check_unparked(
        &mut self,
        opened: &mut Option<io::Result<Mirror>>,
        on_host: OnHost,
        may_wait: bool,
        context: &mut Context,
    ) -> io::Result<Next> {
        // Without mounts, the box may be the one that removed the path, so the host's files have to be put back.
        let has_files_to_restore = !(self.accepted.iter().all(Tree::is_empty) && self.passed_removals.is_empty());
        let must_restore = context.judge.box_writes_host && has_files_to_restore;
        match on_host {
            OnHost::Present | OnHost::EmptyFile => Ok(Next::Continue),
            OnHost::Missing if may_wait && (self.is_mirrored || must_restore) => Ok(Next::Wait),
            // Make room for the host's files. They are put back when the removal is judged.
            _ if must_restore && !self.has_gone_with_its_repository() => {
                self.quarantine_obstacle(context).map(|()| Next::Continue)
            }
            _ => {
                let _ = opened.take().map(|mirror| self.handle_host_removal(&mut mirror?, context));
                Ok(Next::Drop)
            }
        }
    }

    /// Applies the host's removal of the path to the copy, and drops the copy unless it still has a held change.
    fn handle_host_removal(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        mirror.record.notes.is_placeholder = false;
        let pulled = mirror.pull()?;
        self.note_pull(&pulled, context);
        if mirror.held_versions(&pulled.changes).is_empty() { mirror.forget() } else { mirror.save(true) }
    }

    /// Makes the copy again if it is missing. If the host's file was gone for a moment, a sync has removed the copy too.
    fn recreate_missing_copy(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        if !mirror.has_copy() {
            let pulled = mirror.pull().unwrap_or_default();
            self.note_pull(&pulled, context);
        }
        // With no copy to mount, the box could write the host's file. Only an exposed entry would judge that.
        if !mirror.has_copy() && self.accepted.is_none() && disk::kind(self.path()).is_some() {
            return Err(io::Error::other("the store has no room for its copy"));
        }
        Ok(())
    }

    /// Renews the mount, which is lost when the host replaces the file or folder. If it was lost, the box could reach
    /// the host's version meanwhile, so this notes that there has been a window.
    fn mount_again(&mut self, context: &Context) -> io::Result<()> {
        let inode = disk::stat(self.path()).ok().map(|stat| stat.st_ino);
        if self.mount(context)? || inode != self.inode {
            self.before_window.get_or_insert_default();
        }
        self.inode = inode;
        Ok(())
    }

    /// Opens the host's file, if it is a git config with a mount over it.
    ///
    /// Git saves a config by renaming a new file onto it, and the box can't do that while the mount is there. So if the
    /// inode changes while we judge the file, the user has saved it again, and `revert` must not undo that save. The
    /// file is kept open so that the file system can't give its inode number to a newer file.
    fn open_mounted_config(&self, context: &Context) -> Option<File> {
        let is_mounted_config =
            self.guarded().what == Guarded::GitConfig && self.is_mirrored && self.mounts(context).is_some();
        is_mounted_config.then(|| disk::open_file(self.path(), OFlags::RDONLY).ok()).flatten()
    }

    /// Returns whether the sync should be left to a later check, and arranges for that check. There are two reasons:
    ///
    /// - Git has locked the config. It has read the copy and will replace it, which would undo what we wrote there.
    /// - The last sync failed, and it is too early to try again.
    fn must_postpone_sync(&mut self, context: &Context) -> bool {
        let is_locked = self.guarded().what == Guarded::GitConfig
            && disk::kind(disk::with_suffix(self.path().as_os_str(), ".lock").as_ref()).is_some();
        self.waits_for_git |= is_locked;
        self.retry_at = self.retry_at.filter(|at| *at > Instant::now());
        let is_backing_off = self.retry_at.is_some();
        self.is_due |= is_backing_off;
        (is_locked || is_backing_off) && !context.judge.is_last_sweep
    }

    /// Asks for another check. `since` is when the wait began, if an earlier check was already waiting.
    fn check_again_soon(&mut self, since: Option<Instant>) {
        (self.waiting_since, self.is_due) = (Some(since.unwrap_or_else(Instant::now)), true);
    }
}
