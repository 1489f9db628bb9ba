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

use super::entry::{Context, Displaced, Entry};
use super::judge::{Side, Verdict, is_guarded};
use super::mirror::{Mirror, config_changes};
use super::notices::Deed;
use super::quarantine;
use super::tree::{self, Change, Node, Tree};
use crate::records::copies::Notes;

/// More than this is a box that fights back, or two launchers that know different things.
const MOST_PUT_BACKS: u32 = 100;
/// Each takes a descriptor.
const MOST_FOLLOWED: usize = 16;

impl Entry {
    /// From now on the host may have only the `accepted` files here, and what is judged to be as good.
    pub fn expose(&mut self, accepted: Tree, context: &mut Context) {
        context.judge.out_of_reach.remove(self.path());
        self.accepted = Some(Tree::new());
        for (inner, node) in accepted {
            self.accept(&Change { inner, old: None, new: Some(node) }, context);
        }
    }

    /// The guarded files that the host has here. Each is watched, since a box can change it under another name.
    pub fn read_guarded(&self, context: &Context) -> io::Result<Tree> {
        self.reader.read_where(self.path(), |inner| {
            let is_guarded = is_guarded(&context.judge.guards, self.place(), inner);
            is_guarded.then(|| self.reader.watch(&tree::join(self.path(), inner))).is_some()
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
            Err(_) => {
                self.quarantine_whole(self.path(), context)?;
                self.is_due = true;
                return tree::write_all(self.path(), accepted).map(|()| (Vec::new(), false));
            }
        };
        if notes.is_placeholder && !self.place().is_folder {
            now.retain(|_, node| !node.is_empty_file());
        }
        let changes = tree::changes(accepted, &now);
        self.is_mirrored |= self.slot.is_marked();
        if !context.judge.puts_back {
            self.keep_claim();
        }
        let (mut refused, mut is_waiting) = (Vec::new(), false);
        for mut change in changes {
            match context.judge.verdict(self.place(), &change, Side::Host, &notes) {
                Verdict::Pass => self.accept(&change, context),
                Verdict::Wait if may_wait => is_waiting = true,
                Verdict::WaitForGit if !context.judge.is_last => self.waits_for_git = true,
                Verdict::Part(part) => refused.push(Change { old: Some(part), ..change }),
                _ => {
                    let withdrawn = self.withdrawn.get(&change.inner).filter(|_| context.judge.puts_back);
                    change.old = change.old.or(withdrawn.cloned());
                    refused.push(change);
                }
            }
        }
        Ok((refused, is_waiting))
    }

    /// Quarantines whatever a box has put where this place, or a folder above it, has to be.
    pub fn clear_way(&self, context: &mut Context) -> io::Result<()> {
        quarantine::obstacle(self.path()).map_or(Ok(()), |obstacle| self.quarantine_whole(obstacle, context))
    }

    fn quarantine_whole(&self, path: &Path, context: &mut Context) -> io::Result<()> {
        quarantine::exclude(&context.judge.files, path);
        context.notices.add(path.to_owned(), Deed::Quarantined(quarantine::rename(path, path)?));
        Ok(())
    }

    /// Takes the `refused` changes from the host. With a `mirror` they are held, and a box with mounts notices nothing.
    pub fn displace(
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
        if copied.and_then(|copied| self.unless_failed(copied, context)).is_none() {
            *mirror = None;
        }
        self.is_mirrored |= mirror.is_some();
        if let Some(mirror) = mirror {
            refused.iter().for_each(|change| mirror.set_base(&change.inner, change.old.as_ref()));
            let is_mounted = !self.place().is_folder && self.mounts(context).is_some();
            mirror.record.notes.is_placeholder |= is_mounted && refused.iter().all(|change| change.old.is_none());
            let _ = mirror.save(true);
        }
        let mut outcome = Ok(());
        for change in refused {
            // One failure must not leave the others in place.
            outcome = self.displace_one(&change, judged, mirror.is_some(), context).and(outcome);
        }
        outcome
    }

    fn copy_in(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        self.pull(mirror, true, context)?;
        // The box may have written more to the host's folder before the mount took its place.
        if self.place().is_folder && self.mount(context)? {
            self.pull(mirror, true, context)?;
        }
        mirror.save(true)
    }

    fn displace_one(
        &mut self,
        change: &Change,
        judged: Option<&File>,
        is_held: bool,
        context: &mut Context,
    ) -> io::Result<()> {
        let path = tree::join(self.path(), &change.inner);
        quarantine::exclude(&context.judge.files, &path);
        let is_file = disk::kind(&path) == Some(FileType::RegularFile);
        let is_mounted = is_held && !self.place().is_folder && self.mounts(context).is_some();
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
        self.accept(&Change { inner: change.inner.clone(), old: None, new: change.old.clone() }, context);
        // A config is merged by its keys, so its displaced text is not the copy's.
        if let Some(file) = file.filter(|_| is_held && self.place().what != Guarded::GitConfig) {
            let (inner, last_read) = (change.inner.clone(), change.new.clone());
            self.follow(Displaced { inner, file, last_read, copy: copy.clone() });
        }
        let deed = match copy {
            Some(copy) if change.old.is_none() || !context.judge.puts_back => Deed::Quarantined(copy),
            None if change.old.is_none() || restored.is_err() => return restored,
            Some(copy) if restored.is_err() => Deed::Quarantined(copy),
            copy => Deed::PutBack(copy),
        };
        let is_fought_over = matches!(deed, Deed::PutBack(_)) && self.count_put_back(&change.inner) > MOST_PUT_BACKS;
        let keys = config_changes(change).filter(|_| self.place().what == Guarded::GitConfig).unwrap_or_default();
        context.notices.name_keys(&path, keys.into_keys().collect());
        context.notices.add(path, deed);
        if is_fought_over { Err(io::Error::other("it keeps changing")) } else { restored }
    }

    fn count_put_back(&mut self, inner: &Path) -> u32 {
        let count = self.put_backs.entry(inner.to_owned()).or_default();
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
        let spare = quarantine::create_beside(path, replacement)?;
        let exchange = || -> io::Result<bool> {
            mounts.map(|mounts| mounts.mount(self.overmount(&spare))).transpose()?;
            let inode = judged.map(File::metadata).transpose()?.map(|file| file.ino());
            let is_judged = |at: &Path| inode.is_none_or(|inode| disk::stat(at).is_ok_and(|it| it.st_ino == inode));
            if !is_judged(path) {
                return Ok(false);
            }
            let own = disk::open_file(&spare, OFlags::RDONLY)?;
            disk::rename(&spare, path, RenameFlags::EXCHANGE)?;
            // The user has saved it in between. That goes back, unless they have saved yet another by now.
            let is_still_ours = own.metadata().is_ok_and(|own| disk::stat(path).is_ok_and(|it| it.st_ino == own.ino()));
            Ok(is_judged(&spare) || !is_still_ours || disk::rename(&spare, path, RenameFlags::EXCHANGE).is_err())
        };
        let exchanged = exchange();
        if !matches!(exchanged, Ok(true)) {
            let _ = disk::remove(&spare);
        }
        Ok(exchanged?.then_some(spare))
    }

    pub fn follow(&mut self, displaced: Displaced) {
        self.reader.watcher.iter().for_each(|watcher| watcher.add_open_part_of(self.path(), &displaced.file));
        // An earlier file at this place has been replaced, so its writer would have written to nowhere anyway.
        self.displaced.retain(|earlier| earlier.inner != displaced.inner);
        self.displaced.drain(..self.displaced.len().saturating_sub(MOST_FOLLOWED));
        self.displaced.push(displaced);
    }

    /// Brings what has been written to a displaced file since then into the copy, where its writer expects it.
    pub fn follow_writers(&mut self, mirror: &Mirror) -> io::Result<()> {
        for displaced in &mut self.displaced {
            let now = tree::read_open(&displaced.file).ok();
            if now.is_none() || now == displaced.last_read {
                continue;
            }
            // Unless the box has written the copy since then.
            let copy = tree::read_node(&tree::join(&mirror.slot.copy(), &displaced.inner))?;
            let is_start_of_it =
                |now: &[u8]| copy.as_ref().and_then(Node::content).is_some_and(|it| now.starts_with(it));
            if copy == displaced.last_read || now.as_ref().and_then(Node::content).is_some_and(is_start_of_it) {
                mirror.write_copy(&displaced.inner, now.as_ref())?;
            }
            displaced.last_read = now;
        }
        Ok(())
    }
}
