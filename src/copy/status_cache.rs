//! Asking git for a copy's status takes several launches' time. So the answer is kept, with a list of the copy's paths.
//! It holds until one of them gets a new change time, which no program can set back. A new file changes its folder's.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::Builder;

use rustix::fs::{AtFlags, OFlags, statat};
use sys::disk::{self, FileType};

use crate::state::{CopyLock, CopyStatus, PrivateCopy};

/// How many paths a thread takes at a time. Checking them takes about as long as starting a thread.
const BATCH: usize = 128;

/// Keeps `status`. A failure costs the next run some time, and nothing else.
pub fn write(copy: &PrivateCopy, status: &CopyStatus, lock: &CopyLock) {
    copy.forget_status();
    if let Some(paths) = list_paths(&copy.files(), status) {
        copy.save_status(status, &paths, lock);
    }
}

/// Returns the kept status, unless something in the copy has changed since.
pub fn read(copy: &PrivateCopy) -> Option<CopyStatus> {
    let (status, paths, since) = copy.status()?;
    let root = disk::open(&copy.files(), OFlags::RDONLY | OFlags::DIRECTORY).ok()?;
    let is_older = |path: &[u8]| {
        statat(&root, path, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|file| (file.st_ctime, i128::from(file.st_ctime_nsec)) < (since.0, since.1.into()))
    };
    all_in_parallel(&paths.split(|&byte| byte == 0).collect::<Vec<_>>(), is_older).then_some(status)
}

/// Lists the paths that the status depends on, relative to `root`.
fn list_paths(root: &Path, status: &CopyStatus) -> Option<Vec<u8>> {
    let is_skipped = |it: &Path| status.ignored_folders.contains(it) || it == ".git/objects" || it == ".git/lfs";
    let (mut paths, mut folders) = (b".".to_vec(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for (name, kind) in disk::list(&root.join(&folder)).ok()? {
            let (path, is_folder) = (folder.join(name), kind == FileType::Directory);
            if !(is_folder && is_skipped(&path)) {
                paths.push(0);
                paths.extend(path.as_os_str().as_bytes());
                folders.extend(is_folder.then_some(path));
            }
        }
    }
    Some(paths)
}

fn all_in_parallel(paths: &[&[u8]], check: impl Fn(&[u8]) -> bool + Sync) -> bool {
    let next = AtomicUsize::new(0);
    let work = || {
        std::iter::from_fn(|| paths.chunks(BATCH).nth(next.fetch_add(1, Ordering::Relaxed)))
            .flatten()
            .all(|path| check(path))
    };
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let mut others = Vec::new();
        for _ in 1..cpus.min(paths.len() / BATCH) {
            // A power-saving scheduler queues a new thread behind its parent. So the parent waits until the thread has
            // run, left that CPU, and closed this channel.
            let (has_moved, wait) = mpsc::channel::<()>();
            #[cfg(target_os = "linux")]
            let parent_cpu = rustix::thread::sched_getcpu();
            others.push(Builder::new().spawn_scoped(scope, move || {
                #[cfg(target_os = "linux")]
                if rustix::thread::sched_getcpu() == parent_cpu {
                    let _ = sandbox::move_to_other_cpu(rustix::thread::gettid());
                }
                drop(has_moved);
                work()
            }));
            wait.recv().ok();
        }
        work() && others.into_iter().all(|thread| thread.is_ok_and(|thread| thread.join().unwrap_or(false)))
    })
}
