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
use sys::disk;

use super::hints::LiftHint;
use super::judge::Judge;
use super::mirror::Mirror;
use super::notices::{Notices, Outcome};
use super::parking::Unparked;
use super::tree::{self, Node, Reader, Tree};
use super::{Watcher, quarantine};
use crate::git::Repository;
use crate::records::copies::{GuardedPath, Slot};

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

impl Context {
    /// Tells the user that a change to the host's file at `path` has been undone.
    pub fn notify(&mut self, path: PathBuf, outcome: Outcome) {
        // Without private copies the box loses its change, so the line also says how to lift the guard.
        if !self.notices.has_copies {
            self.notices.lift_hints.insert(path.clone(), LiftHint::new(&self.judge, &path));
        }
        self.notices.add(path, outcome);
    }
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
    pub passed_removals: Tree,
    /// Since when it has looked like a save under way, and whether it is to be looked at again unasked.
    pub waiting_since: Option<Instant>,
    pub is_due: bool,
    pub waits_for_git: bool,
    /// Whether anything has been taken from the host here.
    pub has_refused: bool,
    pub followed: Vec<FollowedFile>,
    pub put_backs: BTreeMap<PathBuf, u32>,
    pub in_use_lock: Option<File>,
}

/// A file that has been taken from the host's folder. Whoever had it open may still be writing.
pub struct FollowedFile {
    pub relative: PathBuf,
    pub file: File,
    pub last_read: Option<Node>,
    /// Its quarantined name.
    pub copy: Option<PathBuf>,
}

impl Entry {
    pub fn new(guarded: GuardedPath, context: &Context) -> Self {
        let Judge { guards, records, .. } = &context.judge;
        let (path, folder) = (&guarded.path, guarded.path.parent().unwrap_or(&guarded.path));
        let is_git_file =
            matches!(guarded.what, Guarded::GitConfig | Guarded::Hooks) && disk::kind(&folder.join("HEAD")).is_some();
        let repository = match is_git_file {
            _ if guarded.what.is_pointer() => Some(folder.to_owned()),
            true => Some(folder.to_owned()).filter(|git_dir| !guards.git_dirs.contains(git_dir)),
            false => nested_repository(path, guards),
        };
        Self {
            slot: records.slot(path, guarded.is_folder),
            reader: Reader { shared: guards.shared_in(path), watcher: Some(context.watcher.clone()), guarded },
            accepted: None,
            is_mirrored: false,
            is_absent: false,
            is_removed: false,
            before_window: None,
            inode: None,
            retry_at: None,
            repository,
            held: BTreeMap::new(),
            passed_removals: Tree::new(),
            waiting_since: None,
            is_due: false,
            waits_for_git: false,
            has_refused: false,
            is_read_only: false,
            followed: Vec::new(),
            put_backs: BTreeMap::new(),
            in_use_lock: None,
        }
    }

    pub fn guarded(&self) -> &GuardedPath {
        &self.reader.guarded
    }

    pub fn path(&self) -> &Path {
        &self.reader.guarded.path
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
        let is_free = context.judge.files.is_plainly_writable(self.path(), self.guarded().what);
        context.overmounts.as_deref().filter(|_| is_free)
    }

    pub fn mount(&mut self, context: &Context) -> io::Result<bool> {
        self.mounts(context).map_or(Ok(false), |mounts| mounts.mount(self.overmount(self.path())))
    }

    pub fn keep_in_use(&mut self) {
        self.in_use_lock = self.in_use_lock.take().or_else(|| self.slot.lock_in_use().ok());
    }

    /// Before the box starts: brings the copy up to date. Nothing passes to the host.
    pub fn prepare(&mut self, context: &mut Context) -> io::Result<()> {
        self.is_mirrored = true;
        self.inode = disk::stat(self.path()).ok().map(|stat| stat.st_ino);
        let is_single_file = !self.guarded().is_folder && self.guarded().what != Guarded::GitConfig;
        self.before_window = is_single_file.then(|| self.reader.read(self.path())).transpose()?;
        let stamp = self.reader.stamp([self.path(), &self.slot.copy()]);
        if stamp.is_some() && stamp == self.slot.agreed_stamp() && !self.slot.is_marked() {
            return Ok(());
        }
        let mut mirror = self.open()?;
        if mirror.slot.is_parked() && mirror.slot.is_in_use() {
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
            mirror.write_copy(&change.relative, change.old.as_ref())?;
        }
        if !mirror.has_copy() {
            mirror.remove_placeholder();
            return mirror.forget().and(Err(io::ErrorKind::NotFound.into()));
        }
        if mirror.record.notes.is_placeholder {
            self.keep_in_use();
        }
        self.note_pull(&pulled, context);
        self.held = mirror.held_versions(&pulled.changes);
        mirror.save(!self.held.is_empty())?;
        stamp.iter().filter(|_| !pulled.has_host_changed).for_each(|stamp| self.slot.set_agreed_stamp(stamp));
        Ok(())
    }

    /// A copy that fails harms nobody: the host then gets none of the box's changes.
    pub fn ok_or_retry_later<T>(&mut self, result: io::Result<T>, context: &mut Context) -> Option<T> {
        let Err(cause) = result else { return result.ok() };
        (self.retry_at, self.is_due) = (Some(Instant::now() + RETRY_TIME), true);
        // So that `trust --discard` finds it.
        let _ = self.slot.mark(Some(self.path()));
        // The host has been quicker, which the next look settles.
        if cause.kind() != io::ErrorKind::Interrupted {
            context.notices.sync_failed(self.path(), &cause);
        }
        None
    }

    pub fn has_gone_with_its_repository(&self) -> bool {
        // `git submodule deinit` leaves an empty folder.
        let is_gone = |it: &PathBuf| disk::stat(it).is_err_and(disk::means_absent) || disk::is_empty_folder(it);
        self.repository.as_ref().is_some_and(is_gone)
    }

    pub fn unpark(&mut self, mirror: &mut Mirror, context: &mut Context) -> io::Result<()> {
        let host_files = mirror.read(&mirror.host())?;
        let Unparked { replacement, quarantined, was_copied } = mirror.unpark()?;
        if let Some(file) = replacement {
            let last_read = tree::read_node(&self.slot.copy())?;
            self.follow(FollowedFile { relative: PathBuf::new(), file, last_read, copy: quarantined.clone() });
        }
        if let Some(copy) = quarantined {
            quarantine::exclude(&context.judge.files, self.path());
            context.notify(self.path().to_owned(), Outcome::Quarantined(copy));
        }
        if was_copied && self.accepted.is_none() {
            self.expose(host_files, context);
        }
        self.is_removed = false;
        self.in_use_lock =
            self.in_use_lock.take().filter(|_| self.accepted.is_some() || mirror.record.notes.is_placeholder);
        Ok(())
    }
}

/// The `.git` of the repository around `path`, unless that is the project or another grant.
pub fn nested_repository(path: &Path, guards: &Guards) -> Option<PathBuf> {
    let mut folders = path.ancestors().skip(1).take_while(|above| !guards.roots.contains(*above));
    folders.find_map(Repository::at).map(|repository| repository.root.join(".git"))
}
