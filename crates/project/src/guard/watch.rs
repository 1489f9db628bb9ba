//! Watches files and folders for changes, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sys::disk;

use super::Event;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    // A write through a memory mapping causes no event other than this one.
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::DONT_FOLLOW)
    .union(WatchFlags::MASK_ADD);

pub struct Watcher {
    inotify: Option<OwnedFd>,
    watches: Mutex<HashMap<i32, Watch>>,
    incomplete: AtomicBool,
}

/// What one inotify watch is for. The kernel has one watch for each inode, so it can serve both purposes at once.
#[derive(Default)]
struct Watch {
    /// The folder to name in [`Event::InFolder`].
    folder: Option<PathBuf>,
    /// The guarded path to name in [`Event::InGuarded`].
    guarded_path: Option<PathBuf>,
}

impl Default for Watcher {
    fn default() -> Self {
        Self::new()
    }
}

impl Watcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { incomplete: inotify.is_none().into(), inotify, watches: Mutex::default() }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Returns whether the system's limits have left something unwatched. The caller then has to poll.
    pub fn is_incomplete(&self) -> bool {
        self.incomplete.load(Ordering::Relaxed)
    }

    /// Watches `folder` for files that are created, changed, renamed or removed in it.
    pub fn add(&self, folder: &Path) -> Result<(), Errno> {
        self.add_with(folder, EVENTS | WatchFlags::ONLYDIR, |watch| watch.folder = Some(folder.to_owned()))
    }

    /// Watches the file or folder at `path`, and reports each change to it as a change in `guarded`. For a file, that
    /// includes changes made through another hard link.
    pub fn add_guarded(&self, guarded: &Path, path: &Path) {
        let _ = self.add_with(path, EVENTS | WatchFlags::ATTRIB, |watch| watch.guarded_path = Some(guarded.to_owned()));
    }

    /// Like [`Self::add_guarded`], for an open file that may no longer have a name.
    pub fn add_guarded_file(&self, guarded: &Path, file: &File) {
        let events = EVENTS.difference(WatchFlags::DONT_FOLLOW) | WatchFlags::ATTRIB;
        let _ = self.add_with(&disk::path_of(file), events, |watch| watch.guarded_path = Some(guarded.to_owned()));
    }

    /// Watches for `folder` itself being renamed.
    pub fn add_for_rename(&self, folder: &Path) {
        let _ = self.add_with(folder, WatchFlags::MOVE_SELF | WatchFlags::MASK_ADD, |_| ());
    }

    fn add_with(&self, path: &Path, events: WatchFlags, note: impl FnOnce(&mut Watch)) -> Result<(), Errno> {
        let Some(inotify) = &self.inotify else { return Ok(()) };
        let mut watches = self.watches();
        match inotify::add_watch(inotify, path, events) {
            Ok(id) => note(watches.entry(id).or_default()),
            Err(cause @ (Errno::ACCESS | Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => return Err(cause),
            Err(_) => self.incomplete.store(true, Ordering::Relaxed),
        }
        Ok(())
    }

    /// Calls `report` for one batch of events, and returns whether there were any. It stops after one batch so that a
    /// flood of events can't keep the caller from its other work.
    pub fn read(&self, mut report: impl FnMut(Event<'_>)) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut watches = self.watches();
        while let Ok(event) = reader.next() {
            let (flags, watch) = (event.events(), watches.get(&event.wd()));
            if flags.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::MOVE_SELF | ReadFlags::UNMOUNT) {
                report(Event::Anything);
            }
            if let Some((folder, name)) = watch.and_then(|watch| watch.folder.as_ref()).zip(event.file_name()) {
                let name = OsStr::from_bytes(name.to_bytes());
                report(Event::InFolder { folder, name, is_folder: flags.contains(ReadFlags::ISDIR) });
            }
            watch
                .and_then(|watch| watch.guarded_path.as_ref())
                .into_iter()
                .for_each(|guarded| report(Event::InGuarded(guarded)));
            if flags.contains(ReadFlags::IGNORED) {
                watches.remove(&event.wd());
            }
            if reader.is_buffer_empty() {
                return true;
            }
        }
        false
    }

    fn watches(&self) -> MutexGuard<'_, HashMap<i32, Watch>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
