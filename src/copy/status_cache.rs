//! Asking git for a copy's status takes several launches' time. So the answer is kept, and a quick walk over the copy's
//! change times, which no program can set back, tells whether it still holds.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::Builder;

use crate::state::{CopyStatus, PrivateCopy};

/// A thread takes as long to start as a few folders take to read.
const MIN_FOLDERS_PER_THREAD: usize = 16;

/// Returns the kept status, unless something in the copy has changed since.
pub fn read(copy: &PrivateCopy) -> Option<CopyStatus> {
    let (status, since) = copy.status()?;
    let root = copy.files();
    let is_older = |file: &std::fs::Metadata| (file.ctime(), file.ctime_nsec()) < since;
    let is_skipped = |folder: &Path| {
        folder
            .strip_prefix(&root)
            .is_ok_and(|it| status.ignored_folders.contains(it) || it == ".git/objects" || it == ".git/lfs")
    };
    is_older(&root.symlink_metadata().ok()?).then_some(())?;
    let check = |folder: &Path, subfolders: &mut Vec<PathBuf>| {
        for entry in folder.read_dir().ok()? {
            let entry = entry.ok()?;
            let subfolder = entry.file_type().ok()?.is_dir().then(|| entry.path());
            if !subfolder.as_deref().is_some_and(is_skipped) {
                is_older(&entry.metadata().ok()?).then_some(())?;
                subfolders.extend(subfolder);
            }
        }
        Some(())
    };
    let mut level = vec![root.clone()];
    while !level.is_empty() {
        level = check_in_parallel(&level, check)?;
    }
    Some(status)
}

/// Calls `check` on each folder, and returns the subfolders that it has added. Returns `None` if any call does.
fn check_in_parallel(
    folders: &[PathBuf],
    check: impl Fn(&Path, &mut Vec<PathBuf>) -> Option<()> + Sync,
) -> Option<Vec<PathBuf>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut subfolders = Vec::new();
        while let Some(folder) = folders.get(next.fetch_add(1, Ordering::Relaxed)) {
            check(folder, &mut subfolders)?;
        }
        Some(subfolders)
    };
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let mut others = Vec::new();
        for _ in 1..cpus.min(folders.len() / MIN_FOLDERS_PER_THREAD) {
            // A power-saving scheduler queues a new thread behind its parent. So the parent waits until the thread has
            // run, left that CPU, and closed this channel.
            let (has_moved, wait) = mpsc::channel::<()>();
            #[cfg(target_os = "linux")]
            let parent_cpu = rustix::thread::sched_getcpu();
            others.push(Builder::new().spawn_scoped(scope, move || {
                #[cfg(target_os = "linux")]
                if rustix::thread::sched_getcpu() == parent_cpu {
                    sandbox::move_to_other_cpu(rustix::thread::gettid()).ok()?;
                }
                drop(has_moved);
                work()
            }));
            wait.recv().ok();
        }
        let others = others.into_iter().map(|thread| thread.ok()?.join().ok()?);
        Some([work()].into_iter().chain(others).collect::<Option<Vec<_>>>()?.concat())
    })
}
