//! Guards the host's own files where the box can write them.
//!
//! A change that may not stay is reverted: the new file is quarantined, the host's earlier version is put back, and the
//! change is held in the private copy.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use policy::{Guarded, Mounter};
use rustix::fs::{OFlags, RenameFlags};
use rustix::io::Errno;
use sys::disk::{self, FileType};
use tracing::debug;

use super::entry::{Context, Entry, FollowedFile};
use super::judge::{Side, Verdict, is_guarded};
use super::mirror::{Mirror, config_changes};
use super::notices::Outcome;
use super::quarantine;
use super::tree::{self, Change, Node, Tree};
use crate::records::copies::Notes;

/// The box is ended if one file has to be put back more often than this. Either the box keeps undoing our work, or two
/// launchers disagree about which version is known.
const MAX_PUT_BACKS: u32 = 100;
/// The limit on the files that one entry follows, since each needs an open descriptor.
const MAX_FOLLOWED: usize = 16;

impl Entry {
    /// Makes this entry exposed. From now on, the host may have only the `accepted` files here, and changes that pass.
    pub fn expose(&mut self, accepted: Tree, context: &mut Context) {
        context.judge.host_only.remove(self.path());
        self.accepted = Some(Tree::new());
        for (relative, node) in accepted {
            self.accept(&Change { relative, old: None, new: Some(node) }, context);
        }
    }

    /// Reads the guarded files that the host has here. Each file is also watched by itself, because a box could change
    /// it through a hard link in a folder that is not watched.
    pub fn read_guarded(&self, context: &Context) -> io::Result<Tree> {
        self.reader.read_where(self.path(), |relative| {
            let is_guarded = is_guarded(&context.judge.guards, self.guarded(), relative);
            is_guarded.then(|| self.reader.watch(&tree::join(self.path(), relative))).is_some()
        })
    }

    /// Judges the changes to the host's files, if the entry is exposed. It opens `mirror` if there is anything to
    /// judge.
    ///
    /// Returns the refused changes, each with the version to restore as its `old`, and whether another change looks
    /// like an unfinished save.
    pub fn judge_host(
        &mut self,
        mirror: &mut Option<io::Result<Mirror>>,
        may_wait: bool,
        context: &mut Context,
    ) -> io::Result<(Vec<Change>, bool)> {
        let Some(accepted) = &self.accepted else { return Ok((Vec::new(), false)) };
        if mirror.is_none() && self.read_guarded(context).is_ok_and(|now| now == *accepted) {
            return Ok((Vec::new(), false));
        }
        // Read the files again with the slot locked, so that another launcher's work is never seen half done.
        let opened = mirror.get_or_insert_with(|| self.open());
        let notes: Notes = opened.as_ref().map(|mirror| mirror.record.notes.clone()).unwrap_or_default();
        let mut now = match self.read_guarded(context) {
            Ok(now) => now,
            Err(cause)
                if matches!(
                    Errno::from_io_error(&cause),
                    Some(Errno::IO | Errno::MFILE | Errno::NFILE | Errno::NOMEM)
                ) =>
            {
                return Err(cause);
            }
            // Files that a box has made too large or too deep to read can't be judged. Quarantine the whole path, and
            // write the accepted files again.
            Err(cause) => {
                debug!(path = ?self.path(), %cause, "cannot read the host's files, so all of them are quarantined");
                self.quarantine_whole(self.path(), context)?;
                self.is_due = true;
                return tree::write_all(self.path(), accepted).map(|()| (Vec::new(), false));
            }
        };
        if notes.is_placeholder && !self.guarded().is_folder {
            now.retain(|_, node| !node.is_empty_file());
        }
        let changes = tree::changes(accepted, &now);
        self.is_mirrored |= self.slot.is_marked();
        if !context.judge.box_writes_host {
            self.keep_in_use();
        }
        let (mut refused, mut is_waiting) = (Vec::new(), false);
        for mut change in changes {
            match context.judge.verdict(self.guarded(), &change, Side::Host, &notes) {
                Verdict::Pass => self.accept(&change, context),
                Verdict::Wait if may_wait => is_waiting = true,
                Verdict::WaitForGit if !context.judge.is_last_sweep => self.waits_for_git = true,
                Verdict::PassOnly(part) => refused.push(Change { old: Some(part), ..change }),
                _ => {
                    let removed_file =
                        self.passed_removals.get(&change.relative).filter(|_| context.judge.box_writes_host);
                    change.old = change.old.or(removed_file.cloned());
                    refused.push(change);
                }
            }
        }
        Ok((refused, is_waiting))
    }

    /// Quarantines whatever a box has put at this path, or in place of a folder above it.
    pub fn quarantine_obstacle(&self, context: &mut Context) -> io::Result<()> {
        quarantine::obstacle(self.path()).map_or(Ok(()), |obstacle| self.quarantine_whole(obstacle, context))
    }

    fn quarantine_whole(&self, path: &Path, context: &mut Context) -> io::Result<()> {
        quarantine::exclude(&context.judge.files, path);
        context.notify(path.to_owned(), Outcome::Quarantined(quarantine::rename(path, path)?));
        Ok(())
    }

    /// Reverts the `refused` changes on the host. With a `mirror`, they are first saved in the copy as held changes, so
    /// a box with mounts notices nothing. `judged` is the git config that was judged, if it has a mount over it.
    pub fn revert(
        &mut self,
        refused: Vec<Change>,
        judged: Option<&File>,
        mirror: &mut Option<Mirror>,
        context: &mut Context,
    ) -> io::Result<()> {
        if refused.is_empty() {
            return Ok(());
        }
        self.has_refused = true;
        let copied = mirror.as_mut().map(|mirror| self.copy_in(mirror, context));
        if copied.and_then(|copied| self.ok_or_retry_later(copied, context)).is_none() {
            *mirror = None;
        }
        self.is_mirrored |= mirror.is_some();
        if let Some(mirror) = mirror {
            refused.iter().for_each(|change| mirror.set_base(&change.relative, change.old.as_ref()));
            let is_mounted = !self.guarded().is_folder && self.mounts(context).is_some();
            mirror.record.notes.is_placeholder |= is_mounted && refused.iter().all(|change| change.old.is_none());
            let _ = mirror.save(true);
        }
        let mut result = Ok(());
        for change in refused {
            // Go on after a failure, so that the other refused files do not stay on the host.
            result = self.revert_one(&change, judged, mirror.is_some(), context).and(result);
        }
        result
    }

    /// Pulls the refused changes into the copy, and mounts the copy if it is a folder.
    fn copy_in(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        self.pull(mirror, true, context)?;
        // If the mount is new, pull again, since the box may have written more to the host's folder until then.
        if self.guarded().is_folder && self.mount(context)? {
            self.pull(mirror, true, context)?;
        }
        mirror.save(true)
    }

    /// Quarantines one refused file, and puts the host's earlier version or a placeholder in its place.
    fn revert_one(
        &mut self,
        change: &Change,
        judged: Option<&File>,
        is_held: bool,
        context: &mut Context,
    ) -> io::Result<()> {
        let path = tree::join(self.path(), &change.relative);
        quarantine::exclude(&context.judge.files, &path);
        let is_file = disk::kind(&path) == Some(FileType::RegularFile);
        let is_mounted = is_held && !self.guarded().is_folder && self.mounts(context).is_some();
        let placeholder = is_mounted.then(Node::empty_file);
        let replacement = change.old.as_ref().or(placeholder.as_ref()).filter(|it| it.content().is_some());
        let mounts = self.mounts(context).filter(|_| is_mounted);
        let exchanged = replacement.filter(|_| is_file).and_then(|it| self.exchange(&path, it, mounts, judged).ok());
        let (copy, restored) = match exchanged {
            Some(Some(copy)) => (Some(copy), Ok(())),
            // The user has saved the file again since it was judged. Leave it for the next check.
            Some(None) => {
                self.is_due = true;
                return Ok(());
            }
            None => {
                // A link or a folder could still be run under any name inside a guarded folder, so it is moved out and
                // put beside that folder.
                let destination = if is_file { &path } else { self.path() };
                let copy = match quarantine::rename(&path, destination) {
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
                    renamed => Some(renamed?),
                };
                (copy, change.old.as_ref().map_or(Ok(()), |old| tree::write(&path, Some(old))))
            }
        };
        let file = copy.as_ref().and_then(|copy| disk::open_file(copy, OFlags::RDONLY).ok());
        let copy = copy.map(|copy| if is_file { quarantine::without_duplicate(&path, copy) } else { copy });
        self.accept(&Change { relative: change.relative.clone(), old: None, new: change.old.clone() }, context);
        // Follow the file in case its writer has not finished. A git config is not followed: its copy is merged by key,
        // so the file's text must not replace it.
        if let Some(file) = file.filter(|_| is_held && self.guarded().what != Guarded::GitConfig) {
            let (relative, last_read) = (change.relative.clone(), change.new.clone());
            self.follow(FollowedFile { relative, file, last_read, copy: copy.clone() });
        }
        debug!(?path, quarantined = ?copy, is_held, "reverted a change to the host's file");
        let outcome = match copy {
            Some(copy) if change.old.is_none() || !context.judge.box_writes_host => Outcome::Quarantined(copy),
            None if change.old.is_none() || restored.is_err() => return restored,
            Some(copy) if restored.is_err() => Outcome::Quarantined(copy),
            copy => Outcome::PutBack(copy),
        };
        let keeps_changing =
            matches!(outcome, Outcome::PutBack(_)) && self.count_put_back(&change.relative) > MAX_PUT_BACKS;
        let keys = config_changes(change).filter(|_| self.guarded().what == Guarded::GitConfig).unwrap_or_default();
        context.notices.set_keys(&path, keys.into_keys().collect());
        context.notify(path, outcome);
        if keeps_changing { Err(io::Error::other("it keeps changing")) } else { restored }
    }

    fn count_put_back(&mut self, relative: &Path) -> u32 {
        let count = self.put_backs.entry(relative.to_owned()).or_default();
        *count += 1;
        *count
    }

    /// Swaps `replacement` with the file at `path` in one rename. The copy is mounted over the replacement beforehand,
    /// so the box never reaches it.
    ///
    /// Returns the quarantined path of the old file, or `None` if the file at `path` is no longer the `judged` one.
    fn exchange(
        &self,
        path: &Path,
        replacement: &Node,
        mounts: Option<&dyn Mounter>,
        judged: Option<&File>,
    ) -> io::Result<Option<PathBuf>> {
        let staged = quarantine::create_beside(path, replacement)?;
        let exchange = || -> io::Result<bool> {
            mounts.map(|mounts| mounts.mount(self.overmount(&staged))).transpose()?;
            let inode = judged.map(File::metadata).transpose()?.map(|file| file.ino());
            let is_judged = |at: &Path| inode.is_none_or(|inode| disk::stat(at).is_ok_and(|it| it.st_ino == inode));
            if !is_judged(path) {
                return Ok(false);
            }
            let replacement_file = disk::open_file(&staged, OFlags::RDONLY)?;
            disk::rename(&staged, path, RenameFlags::EXCHANGE)?;
            // If the file that we swapped out is not the judged one, the user saved it just before the swap. Swap it
            // back, unless they have saved an even newer one by now.
            let is_still_ours = replacement_file
                .metadata()
                .is_ok_and(|replacement_file| disk::stat(path).is_ok_and(|it| it.st_ino == replacement_file.ino()));
            Ok(is_judged(&staged) || !is_still_ours || disk::rename(&staged, path, RenameFlags::EXCHANGE).is_err())
        };
        let exchanged = exchange();
        if !matches!(exchanged, Ok(true)) {
            let _ = disk::remove(&staged);
        }
        Ok(exchanged?.then_some(staged))
    }

    /// Starts to watch a file that has been moved away, for [`Self::follow_writers`].
    pub fn follow(&mut self, followed: FollowedFile) {
        self.reader.watcher.iter().for_each(|watcher| watcher.add_guarded_file(self.path(), &followed.file));
        // Stop following an earlier file from the same path. It has been replaced, so without a box its writer's output
        // would be lost too.
        self.followed.retain(|earlier| earlier.relative != followed.relative);
        self.followed.drain(..self.followed.len().saturating_sub(MAX_FOLLOWED));
        self.followed.push(followed);
    }

    /// Brings later writes to the followed files into the copy, which is where their writers expect to find them.
    pub fn follow_writers(&mut self, mirror: &Mirror) -> io::Result<()> {
        for followed in &mut self.followed {
            let now = tree::read_open(&followed.file).ok();
            if now.is_none() || now == followed.last_read {
                continue;
            }
            // If the box has changed the copy in the meantime, keep that, unless the followed file only extends it.
            let copy = tree::read_node(&tree::join(&mirror.slot.copy(), &followed.relative))?;
            let is_start_of_it =
                |now: &[u8]| copy.as_ref().and_then(Node::content).is_some_and(|it| now.starts_with(it));
            if copy == followed.last_read || now.as_ref().and_then(Node::content).is_some_and(is_start_of_it) {
                mirror.write_copy(&followed.relative, now.as_ref())?;
            }
            followed.last_read = now;
        }
        Ok(())
    }
}
