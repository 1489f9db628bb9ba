//! Guards the host's own files where the box can write them. What may not stay there is quarantined, what the host
//! had is put back, and the change is held in the copy.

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

/// More than this is a box that fights back, or two launchers that know different things.
const MAX_PUT_BACKS: u32 = 100;
/// Each takes a descriptor.
const MAX_FOLLOWED: usize = 16;

impl Entry {
    /// From now on the host may have only the `accepted` files here, and what is judged to be as good.
    pub fn expose(&mut self, accepted: Tree, context: &mut Context) {
        context.judge.host_only.remove(self.path());
        self.accepted = Some(Tree::new());
        for (relative, node) in accepted {
            self.accept(&Change { relative, old: None, new: Some(node) }, context);
        }
    }

    /// The guarded files that the host has here. Each is watched, since a box can change it under another name.
    pub fn read_guarded(&self, context: &Context) -> io::Result<Tree> {
        self.reader.read_where(self.path(), |relative| {
            let is_guarded = is_guarded(&context.judge.guards, self.guarded(), relative);
            is_guarded.then(|| self.reader.watch(&tree::join(self.path(), relative))).is_some()
        })
    }

    /// Returns the changes that may not stay, each with what is to be there as its `old`, and whether any other has
    /// to be looked at again in a moment. It opens the `mirror` if there is anything to judge.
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
        // Under the lock, so that another launcher's work is never seen half done.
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
            // What a box has made too large or too deep can't be judged, so all of it goes.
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
                    let passed_removals =
                        self.passed_removals.get(&change.relative).filter(|_| context.judge.box_writes_host);
                    change.old = change.old.or(passed_removals.cloned());
                    refused.push(change);
                }
            }
        }
        Ok((refused, is_waiting))
    }

    /// Quarantines whatever a box has put where this place, or a folder above it, has to be.
    pub fn quarantine_obstacle(&self, context: &mut Context) -> io::Result<()> {
        quarantine::obstacle(self.path()).map_or(Ok(()), |obstacle| self.quarantine_whole(obstacle, context))
    }

    fn quarantine_whole(&self, path: &Path, context: &mut Context) -> io::Result<()> {
        quarantine::exclude(&context.judge.files, path);
        context.notify(path.to_owned(), Outcome::Quarantined(quarantine::rename(path, path)?));
        Ok(())
    }

    /// Takes the `refused` changes from the host. With a `mirror` they are held, and a box with mounts notices nothing.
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
            // One failure must not leave the others in place.
            result = self.revert_one(&change, judged, mirror.is_some(), context).and(result);
        }
        result
    }

    fn copy_in(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        self.pull(mirror, true, context)?;
        // The box may have written more to the host's folder before the mount took its place.
        if self.guarded().is_folder && self.mount(context)? {
            self.pull(mirror, true, context)?;
        }
        mirror.save(true)
    }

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
            // The user has saved it again. That is judged next.
            Some(None) => {
                self.is_due = true;
                return Ok(());
            }
            None => {
                // Under any name, a link or a folder in a guarded folder could still be run.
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
        // A config is merged by its keys, so its displaced text is not the copy's.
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

    /// Puts `replacement` at `path` in one step, with the copy mounted over it already. Returns the old file's name, or
    /// `None` if the file there is not the `judged` one any more.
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
            // The user has saved it in between. That goes back, unless they have saved yet another by now.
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

    pub fn follow(&mut self, followed: FollowedFile) {
        self.reader.watcher.iter().for_each(|watcher| watcher.add_guarded_file(self.path(), &followed.file));
        // An earlier file at this place has been replaced, so its writer would have written to nowhere anyway.
        self.followed.retain(|earlier| earlier.relative != followed.relative);
        self.followed.drain(..self.followed.len().saturating_sub(MAX_FOLLOWED));
        self.followed.push(followed);
    }

    /// Brings what has been written to a displaced file since then into the copy, where its writer expects it.
    pub fn follow_writers(&mut self, mirror: &Mirror) -> io::Result<()> {
        for followed in &mut self.followed {
            let now = tree::read_open(&followed.file).ok();
            if now.is_none() || now == followed.last_read {
                continue;
            }
            // Unless the box has written the copy since then.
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
