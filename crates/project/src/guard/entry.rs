//! One guarded file or folder over the course of a run.
//!
//! With mounts, the box has a private copy of it, and the host's own is out of its reach. Where the box can write the
//! host's own, because it is new or there are no mounts, the entry is exposed: each change there is judged too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use policy::{Guarded, Guards, Mounter, Overmount};
use rustix::fs::OFlags;
use sys::disk::{self, FileType};

use super::judge::Judge;
use super::mirror::Mirror;
use super::notices::{Deed, Notices};
use super::parking::Unparked;
use super::tree::{self, Node, Reader, Tree};
use super::{Watcher, quarantine};
use crate::git::Repository;
use crate::records::copies::{Place, Slot};

/// How long a guarded file may be gone or empty and still count as being saved.
pub const SAVE_TIME: Duration = Duration::from_millis(250);

const RETRY_TIME: Duration = Duration::from_millis(500);

/// What every entry of a run works with.
pub struct Context {
    pub judge: Judge,
    pub notices: Notices,
    pub watcher: Arc<Watcher>,
    pub overmounts: Option<Box<dyn Mounter>>,
}

pub struct Entry {
    pub reader: Reader,
    pub slot: Slot,
    /// If it is exposed: the guarded files that the host may have.
    pub accepted: Option<Tree>,
    /// Whether it has a copy that is kept in step.
    pub is_mirrored: bool,
    /// No copy could be made, so the box has the host's own, read-only.
    pub is_read_only: bool,
    /// Nothing was at its path when it was last checked.
    pub is_absent: bool,
    /// The box has removed this folder, which stays in its view, empty, since the host keeps its files.
    pub is_removed: bool,
    /// What the host had here when it was last known to be the user's, if a box may have reached it since. The host's
    /// save of a file, or its replacing a folder, takes the mount away for a moment.
    pub before_window: Option<Tree>,
    /// The inode of the host's folder, by which to tell that it has been replaced once the box has ended.
    pub inode: Option<u64>,
    /// After a failure, when to try the copy again. Trying at once would make events, and so never end.
    pub retry_at: Option<Instant>,
    /// The `.git` or git directory of the nested repository that it belongs to, and goes with. For one of git's
    /// pointers, the folder that holds it.
    pub repository: Option<PathBuf>,
    /// The version of each change that is held.
    pub held: BTreeMap<PathBuf, Option<String>>,
    /// The host's files whose removal has passed. They return if unknown content follows.
    pub withdrawn: Tree,
    /// Since when it has looked like a save under way, and whether it is to be looked at again unasked.
    pub waiting_since: Option<Instant>,
    pub is_due: bool,
    pub waits_for_git: bool,
    /// Whether anything has been taken from the host here.
    pub has_refused: bool,
    pub displaced: Vec<Displaced>,
    pub put_backs: BTreeMap<PathBuf, u32>,
    pub claim: Option<File>,
}

/// A file that has been taken from the host's folder. Whoever had it open may still be writing.
pub struct Displaced {
    pub inner: PathBuf,
    pub file: File,
    pub last_read: Option<Node>,
    /// Its quarantined name.
    pub copy: Option<PathBuf>,
}

impl Entry {
    pub fn new(place: Place, context: &Context) -> Self {
        let Judge { guards, records, .. } = &context.judge;
        let (path, folder) = (&place.path, place.path.parent().unwrap_or(&place.path));
        let is_gits =
            matches!(place.what, Guarded::GitConfig | Guarded::Hooks) && disk::kind(&folder.join("HEAD")).is_some();
        let repository = match is_gits {
            _ if place.what.is_pointer() => Some(folder.to_owned()),
            true => Some(folder.to_owned()).filter(|git_dir| !guards.git_dirs.contains(git_dir)),
            false => nested_repository(path, guards),
        };
        Self {
            slot: records.slot(path, place.is_folder),
            reader: Reader { shared: guards.shared_in(path), watcher: Some(context.watcher.clone()), place },
            accepted: None,
            is_mirrored: false,
            is_absent: false,
            is_removed: false,
            before_window: None,
            inode: None,
            retry_at: None,
            repository,
            held: BTreeMap::new(),
            withdrawn: Tree::new(),
            waiting_since: None,
            is_due: false,
            waits_for_git: false,
            has_refused: false,
            is_read_only: false,
            displaced: Vec::new(),
            put_backs: BTreeMap::new(),
            claim: None,
        }
    }

    pub fn place(&self) -> &Place {
        &self.reader.place
    }

    pub fn path(&self) -> &Path {
        &self.reader.place.path
    }

    pub fn open(&self) -> io::Result<Mirror> {
        Mirror::open(&self.reader, &self.slot)
    }

    /// The mount of its copy over `at`.
    pub fn overmount(&self, at: &Path) -> Overmount {
        let shared = self.reader.shared.iter().map(Into::into).collect();
        Overmount { at: at.into(), copy: (!self.is_read_only).then(|| self.slot.copy_in_store().into()), shared }
    }

    /// The box's mounts, unless a rule has its own mount here.
    pub fn mounts<'a>(&self, context: &'a Context) -> Option<&'a dyn Mounter> {
        let is_free = context.judge.files.is_plainly_writable(self.path(), self.place().what);
        context.overmounts.as_deref().filter(|_| is_free)
    }

    pub fn mount(&mut self, context: &Context) -> io::Result<bool> {
        self.mounts(context).map_or(Ok(false), |mounts| mounts.mount(self.overmount(self.path())))
    }

    pub fn keep_claim(&mut self) {
        self.claim = self.claim.take().or_else(|| self.slot.claim().ok());
    }

    /// Before the box starts: brings the copy up to date. Nothing passes to the host.
    pub fn prepare(&mut self, context: &mut Context) -> io::Result<()> {
        self.is_mirrored = true;
        self.inode = disk::stat(self.path()).ok().map(|stat| stat.st_ino);
        let is_single_file = !self.place().is_folder && self.place().what != Guarded::GitConfig;
        self.before_window = is_single_file.then(|| self.reader.read(self.path())).transpose()?;
        let stamp = self.reader.stamp([self.path(), &self.slot.copy()]);
        if stamp.is_some() && stamp == self.slot.agreed() && !self.slot.is_marked() {
            return Ok(());
        }
        let mut mirror = self.open()?;
        if mirror.slot.is_parked() && mirror.slot.is_claimed() {
            // Another box has removed it, and this one can't mount over it before it is back.
            self.expose(mirror.read(&mirror.host())?, context);
            return Ok(());
        }
        if mirror.slot.is_parked() {
            self.unpark(&mut mirror, context)?;
        }
        if disk::kind(self.path()).is_none() {
            mirror.add_placeholder()?;
        }
        let mut pulled = mirror.pull()?;
        // A power cut can leave a copy empty.
        for change in
            pulled.changes.extract_if(.., |it| it.old.is_some() && it.new.as_ref().is_some_and(Node::is_empty_file))
        {
            mirror.write_copy(&change.inner, change.old.as_ref())?;
        }
        if !mirror.has_copy() {
            mirror.remove_placeholder();
            return mirror.forget().and(Err(io::ErrorKind::NotFound.into()));
        }
        if mirror.record.notes.is_placeholder {
            self.keep_claim();
        }
        self.note_pull(&pulled, context);
        self.held = mirror.held_versions(&pulled.changes);
        mirror.save(!self.held.is_empty())?;
        stamp.iter().filter(|_| !pulled.has_host_changed).for_each(|stamp| self.slot.set_agreed(stamp));
        Ok(())
    }

    /// Settles whatever has changed on either side. Returns whether the entry is still needed. An error means that
    /// the host may be left with something that it would run.
    pub fn check(&mut self, context: &mut Context) -> io::Result<bool> {
        if self.is_read_only {
            self.mount_again(context)?;
            return Ok(disk::kind(self.path()).is_some());
        }
        let waited = self.waiting_since.take();
        let may_wait = !context.judge.is_last && waited.is_none_or(|since| since.elapsed() < SAVE_TIME);
        (self.is_due, self.waits_for_git) = (false, false);
        let mut mirror = self.is_mirrored.then(|| self.open());
        let found = match disk::stat(self.path()) {
            Err(cause) if disk::means_absent(cause) => None,
            stat => Some(stat?),
        };
        self.is_absent = found.is_none();
        let wanted = if self.place().is_folder { FileType::Directory } else { FileType::RegularFile };
        let is_there = found.as_ref().is_some_and(|stat| disk::type_of(stat) == wanted);
        let is_being_saved = found.as_ref().is_none_or(|stat| is_there && !self.place().is_folder && stat.st_size == 0);
        let must_return =
            context.judge.puts_back && !(self.accepted.iter().all(Tree::is_empty) && self.withdrawn.is_empty());
        match &mut mirror {
            Some(Ok(mirror)) if mirror.slot.is_parked() => match found {
                None => {
                    let synced = self.sync(mirror, may_wait, context);
                    return Ok(self.unless_failed(synced, context) != Some(true) || self.wait(waited));
                }
                Some(_) if is_being_saved && may_wait => return Ok(self.wait(waited)),
                Some(_) if !is_there && context.judge.is_known_link(self.place()) => {
                    return mirror.forget().map(|()| false);
                }
                Some(_) => self.unpark(mirror, context)?,
            },
            Some(Err(_)) if self.slot.is_parked() => return mirror.transpose().map(|_| true),
            _ if is_there => {}
            _ if is_being_saved && may_wait && (self.is_mirrored || must_return) => return Ok(self.wait(waited)),
            _ if must_return && !self.has_gone_with_its_repository() => self.clear_way(context)?,
            _ => {
                let _ = mirror.map(|mirror| self.lose(&mut mirror?, context));
                return Ok(false);
            }
        }
        if let Some(Ok(mirror)) = &mut mirror {
            // The host's file was gone for a moment, and the copy has gone with it.
            if !mirror.has_copy() {
                let pulled = mirror.pull().unwrap_or_default();
                self.note_pull(&pulled, context);
            }
            if !mirror.has_copy() && self.accepted.is_none() && disk::kind(self.path()).is_some() {
                return Err(io::Error::other("the store has no room for its copy"));
            }
        }
        if self.is_mirrored && disk::kind(&self.slot.copy()).is_some() {
            self.mount_again(context)?;
        }
        // Git saves a config by a rename, which a box can't make while the mount is there.
        let is_mounted_config =
            self.place().what == Guarded::GitConfig && self.is_mirrored && self.mounts(context).is_some();
        // It is kept open, since the file system would give its inode's number to the next file but one.
        let judged = is_mounted_config.then(|| disk::open_file(self.path(), OFlags::RDONLY).ok()).flatten();
        let (refused, is_waiting) = self.judge_host(&mut mirror, may_wait, context)?;
        let is_locked = self.place().what == Guarded::GitConfig
            && disk::kind(disk::with_suffix(self.path().as_os_str(), ".lock").as_ref()).is_some();
        self.waits_for_git |= is_locked;
        let is_resting = self.retry_at.take_if(|at| *at <= Instant::now()).is_none() && self.retry_at.is_some();
        self.is_due |= is_resting;
        let mut mirror = match mirror {
            // Git has read the copy and will replace it, which would undo whatever we brought in meanwhile.
            _ if refused.is_empty() && (!self.is_mirrored || (is_locked || is_resting) && !context.judge.is_last) => {
                None
            }
            mirror => self.unless_failed(mirror.unwrap_or_else(|| self.open()), context),
        };
        self.displace(refused, judged.as_ref(), &mut mirror, context)?;
        let synced = mirror.as_mut().map(|mirror| self.sync(mirror, may_wait, context));
        let is_copy_waiting = synced.and_then(|synced| self.unless_failed(synced, context)).unwrap_or(false);
        Ok(if is_waiting || is_copy_waiting { self.wait(waited) } else { true })
    }

    /// The host may have replaced it.
    fn mount_again(&mut self, context: &Context) -> io::Result<()> {
        let inode = disk::stat(self.path()).ok().map(|stat| stat.st_ino);
        if self.mount(context)? || inode != self.inode {
            self.before_window.get_or_insert_default();
        }
        self.inode = inode;
        Ok(())
    }

    fn wait(&mut self, since: Option<Instant>) -> bool {
        (self.waiting_since, self.is_due) = (Some(since.unwrap_or_else(Instant::now)), true);
        true
    }

    /// A copy that fails harms nobody: the host then gets none of the box's changes.
    pub fn unless_failed<T>(&mut self, result: io::Result<T>, context: &mut Context) -> Option<T> {
        let Err(cause) = result else { return result.ok() };
        (self.retry_at, self.is_due) = (Some(Instant::now() + RETRY_TIME), true);
        // So that `trust --discard` finds it.
        let _ = self.slot.mark(Some(self.path()));
        // The host has been quicker, which the next look settles.
        if cause.kind() != io::ErrorKind::Interrupted {
            context.notices.cannot_copy(self.path(), &cause);
        }
        None
    }

    pub fn has_gone_with_its_repository(&self) -> bool {
        // `git submodule deinit` leaves an empty folder.
        let is_gone = |it: &PathBuf| disk::stat(it).is_err_and(disk::means_absent) || disk::is_empty_folder(it);
        self.repository.as_ref().is_some_and(is_gone)
    }

    pub fn unpark(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        let own = mirror.read(&mirror.host())?;
        let Unparked { newcomer, quarantined, was_copied } = mirror.unpark()?;
        if let Some(file) = newcomer {
            let last_read = tree::read_node(&self.slot.copy())?;
            self.follow(Displaced { inner: PathBuf::new(), file, last_read, copy: quarantined.clone() });
        }
        if let Some(copy) = quarantined {
            quarantine::exclude(&context.judge.files, self.path());
            context.notices.add(self.path().to_owned(), Deed::Quarantined(copy));
        }
        if was_copied && self.accepted.is_none() {
            self.expose(own, context);
        }
        self.is_removed = false;
        self.claim = self.claim.take().filter(|_| self.accepted.is_some() || mirror.record.notes.is_placeholder);
        Ok(())
    }

    /// The host has removed it.
    fn lose(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        mirror.record.notes.is_placeholder = false;
        let pulled = mirror.pull()?;
        self.note_pull(&pulled, context);
        if mirror.held_versions(&pulled.changes).is_empty() { mirror.forget() } else { mirror.save(true) }
    }
}

/// The `.git` of the repository around `path`, unless that is the project or another grant.
pub fn nested_repository(path: &Path, guards: &Guards) -> Option<PathBuf> {
    let mut folders = path.ancestors().skip(1).take_while(|above| !guards.roots.contains(*above));
    folders.find_map(Repository::at).map(|repository| repository.root.join(".git"))
}
