//! The state that a run keeps for one guarded file or folder.
//!
//! This file sets an entry up. Its other methods are in `check`, `sync`, `exposed` and `finish`.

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

/// How long a guarded file may be missing or empty before that counts as a change. Editors and git leave a file in
/// those states for a moment while they save it.
pub const SAVE_TIME: Duration = Duration::from_millis(250);

/// How long to wait before trying a failed sync again.
const RETRY_TIME: Duration = Duration::from_millis(500);

/// The parts of a run that all entries share.
pub struct Context {
    pub judge: Judge,
    pub notices: Notices,
    pub watcher: Arc<Watcher>,
    /// Asks init to make mounts in the box. It is `None` if the backend has no mounts, or the box has ended.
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
    /// The guarded files that the host is allowed to have here. It is `Some` exactly when the entry is exposed.
    pub accepted: Option<Tree>,
    /// Whether the entry has a private copy that is synced with the host.
    pub is_mirrored: bool,
    /// Whether making a copy failed, so that the box sees the host's version, read-only.
    pub is_read_only: bool,
    /// Whether nothing was at the path during the last check.
    pub is_absent: bool,
    /// Whether the box has removed this folder. The host keeps its files, so the mount stays and the box still sees an
    /// empty folder.
    pub is_removed: bool,
    /// The host's files as they were before any window, updated with each change that passes. The end of the run
    /// compares against this, to name the files that a box may have written. For a folder or a git config, it is `None`
    /// until there has been a window.
    pub before_window: Option<Tree>,
    /// The inode at the path when it was last mounted over. A different one shows that the host has replaced it, even
    /// when the box has ended and init can no longer report a lost mount.
    pub inode: Option<u64>,
    /// When to try again after a failed sync. Trying at once would cause file events, and so an endless loop.
    pub retry_at: Option<Instant>,
    /// The `.git` or git directory of the nested repository that this path belongs to. For a pointer, it is the folder
    /// that contains it. If that is removed, this path may go too.
    pub repository: Option<PathBuf>,
    /// The version of each held change, by relative path. `None` stands for a removal.
    pub held: BTreeMap<PathBuf, Option<String>>,
    /// The host's files whose removal has passed. They are restored if the box then writes unknown content there.
    pub passed_removals: Tree,
    /// When a check first found what looks like an unfinished save.
    pub waiting_since: Option<Instant>,
    /// Whether the next sweep has to check this entry even if no event comes for it.
    pub is_due: bool,
    /// Whether to check this entry again when git changes `HEAD` or the index.
    pub waits_for_git: bool,
    /// Whether any change to the host's files here has been refused during this run.
    pub has_refused: bool,
    /// The files that were moved away from this path, and that their writers may still have open.
    pub followed: Vec<FollowedFile>,
    /// How often each file has been put back.
    pub put_backs: BTreeMap<PathBuf, u32>,
    /// The lock that shows other launchers that this run is using the slot.
    pub in_use_lock: Option<File>,
}

/// A file that has been moved out of the host's folder while a process may still be writing it. What that process
/// writes later is brought into the private copy.
pub struct FollowedFile {
    /// The path that the file had, relative to the entry.
    pub relative: PathBuf,
    pub file: File,
    /// Its content when it was last read.
    pub last_read: Option<Node>,
    /// Its path in quarantine, if it has been quarantined.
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

    /// Opens the entry's mirror, which locks the slot against other launchers.
    pub fn open(&self) -> io::Result<Mirror> {
        Mirror::open(&self.reader, &self.slot)
    }

    /// Describes the mount of this entry's copy over `at`.
    pub fn overmount(&self, at: &Path) -> Overmount {
        let shared = self.reader.shared.iter().map(Into::into).collect();
        Overmount { at: at.into(), copy: (!self.is_read_only).then(|| self.slot.copy_in_store().into()), shared }
    }

    /// Returns the means to mount over this path. It is `None` without mounts, or if a policy rule has its own mount
    /// here.
    pub fn mounts<'a>(&self, context: &'a Context) -> Option<&'a dyn Mounter> {
        let is_free = context.judge.files.is_plainly_writable(self.path(), self.guarded().what);
        context.overmounts.as_deref().filter(|_| is_free)
    }

    /// Mounts the copy over the host's version. Returns whether the mount had been missing.
    pub fn mount(&mut self, context: &Context) -> io::Result<bool> {
        self.mounts(context).map_or(Ok(false), |mounts| mounts.mount(self.overmount(self.path())))
    }

    /// Marks the slot as in use by this run, unless it is already.
    pub fn keep_in_use(&mut self) {
        self.in_use_lock = self.in_use_lock.take().or_else(|| self.slot.lock_in_use().ok());
    }

    /// Brings the copy up to date before the box starts. No change passes to the host at this point.
    pub fn prepare(&mut self, context: &mut Context) -> io::Result<()> {
        self.is_mirrored = true;
        self.inode = disk::stat(self.path()).ok().map(|stat| stat.st_ino);
        // Any save of a single file may open a window. Git's config is left out, since all its changes are judged.
        let is_single_file = !self.guarded().is_folder && self.guarded().what != Guarded::GitConfig;
        self.before_window = is_single_file.then(|| self.reader.read(self.path())).transpose()?;
        // Most launches stop here, because neither side has been touched since the two were last compared.
        let stamp = self.reader.stamp([self.path(), &self.slot.copy()]);
        if stamp.is_some() && stamp == self.slot.agreed_stamp() && !self.slot.is_marked() {
            return Ok(());
        }
        let mut mirror = self.open()?;
        if mirror.slot.is_parked() && mirror.slot.is_in_use() {
            // Another running box has removed this path, so there is nothing to mount over. Treat it as exposed.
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
        // A power cut can leave a copy empty. Refill it from the host, instead of taking that for the box's change.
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

    /// Returns the value of a sync step, or reports its failure and schedules a retry. The box can keep running,
    /// because a failed sync only means that the host does not get the box's changes.
    pub fn ok_or_retry_later<T>(&mut self, result: io::Result<T>, context: &mut Context) -> Option<T> {
        let Err(cause) = result else { return result.ok() };
        (self.retry_at, self.is_due) = (Some(Instant::now() + RETRY_TIME), true);
        // Mark the slot, so that `trust --discard` finds it.
        let _ = self.slot.mark(Some(self.path()));
        // `Interrupted` means that the host changed the file first. The retry handles that, so it needs no warning.
        if cause.kind() != io::ErrorKind::Interrupted {
            context.notices.sync_failed(self.path(), &cause);
        }
        None
    }

    /// Returns whether the nested repository that this path belongs to has been removed.
    pub fn has_gone_with_its_repository(&self) -> bool {
        // An empty folder counts as removed, because that is what `git submodule deinit` leaves.
        let is_gone = |it: &PathBuf| disk::stat(it).is_err_and(disk::means_absent) || disk::is_empty_folder(it);
        self.repository.as_ref().is_some_and(is_gone)
    }

    /// Moves the host's parked version back to its path, and reports anything that had to be quarantined to make room.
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

/// Returns the `.git` of the repository around `path`, unless that repository is the project or another granted folder.
pub fn nested_repository(path: &Path, guards: &Guards) -> Option<PathBuf> {
    let mut folders = path.ancestors().skip(1).take_while(|above| !guards.roots.contains(*above));
    folders.find_map(Repository::at).map(|repository| repository.root.join(".git"))
}
