//! Word from the kernel that a folder has changed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::Change;

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    // A write through a mapping makes no other event.
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::DONT_FOLLOW);

pub struct Watcher {
    inotify: Option<OwnedFd>,
    folders: Mutex<HashMap<i32, (PathBuf, bool)>>,
    incomplete: AtomicBool,
}

impl Watcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { incomplete: inotify.is_none().into(), inotify, folders: Mutex::default() }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Whether the system's limits left some folder unwatched, so that the caller has to look at intervals.
    pub fn is_incomplete(&self) -> bool {
        self.incomplete.load(Ordering::Relaxed)
    }

    /// Watches `folder`. With `wholly`, each of its changes is reported as [`Change::Anything`].
    pub fn add(&self, folder: &Path, wholly: bool) -> Result<(), Errno> {
        let Some(inotify) = &self.inotify else { return Ok(()) };
        let mut folders = self.folders();
        match inotify::add_watch(inotify, folder, EVENTS) {
            Ok(id) => {
                let wholly = wholly || folders.get(&id).is_some_and(|(_, wholly)| *wholly);
                folders.insert(id, (folder.to_owned(), wholly));
            }
            Err(cause @ (Errno::ACCESS | Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => return Err(cause),
            Err(_) => self.incomplete.store(true, Ordering::Relaxed),
        }
        Ok(())
    }

    /// Watches a file through any of its names. Each change is reported as [`Change::Anything`].
    pub fn add_file(&self, file: &Path) {
        let events = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::DONT_FOLLOW;
        if let Some(Err(Errno::NOSPC)) =
            self.inotify.as_ref().map(|inotify| inotify::add_watch(inotify, file, events | WatchFlags::MASK_ADD))
        {
            self.incomplete.store(true, Ordering::Relaxed);
        }
    }

    /// Reports one batch of changes, so that a flood can't keep the caller from its other work.
    pub fn read(&self, mut report: impl FnMut(Change<'_>)) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut folders = self.folders();
        while let Ok(event) = reader.next() {
            let flags = event.events();
            match (folders.get(&event.wd()), event.file_name()) {
                (Some((folder, false)), Some(name)) => report(Change::Entry {
                    folder,
                    name: OsStr::from_bytes(name.to_bytes()),
                    is_folder: flags.contains(ReadFlags::ISDIR),
                    deleted: flags.contains(ReadFlags::DELETE),
                }),
                _ => report(Change::Anything),
            }
            if flags.contains(ReadFlags::IGNORED) {
                folders.remove(&event.wd());
            }
            if reader.is_buffer_empty() {
                break;
            }
        }
    }

    fn folders(&self) -> MutexGuard<'_, HashMap<i32, (PathBuf, bool)>> {
        self.folders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
