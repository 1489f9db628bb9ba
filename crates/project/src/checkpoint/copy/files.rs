//! Copies files, links and folders in parallel. It keeps their modification times, or every build cache would go cold.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use sys::disk::SMALL_FILE;

use crate::checkpoint::{Progress, print_result};

/// A thread takes this many files at a time. Neighbours are in one folder, where two threads would wait for each other.
const BATCH: usize = 64;
const MAX_THREADS: usize = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub struct Item {
    pub from: PathBuf,
    pub to: PathBuf,
    pub is_link: bool,
    /// Whether the project's path is to be replaced by the copy's, in the file's text or the link's target.
    pub is_relocated: bool,
}

/// The project's path and the copy's.
pub struct Relocation<'a>(pub &'a Path, pub &'a Path);

impl Relocation<'_> {
    /// Returns `None` unless the content is text.
    fn in_text(&self, content: &[u8]) -> Option<String> {
        let (text, from, to) =
            (str::from_utf8(content).ok().filter(|it| !it.contains('\0'))?, self.0.to_str()?, self.1.to_str()?);
        let is_in_name = |letter: char| letter.is_alphanumeric() || "._-".contains(letter);
        let mut parts = text.split(from);
        let mut relocated = parts.next()?.to_owned();
        for rest in parts {
            // A longer path may contain the project's, as /srv/app-2 and /var/srv/app contain /srv/app.
            let is_whole = !rest.starts_with(is_in_name) && !relocated.ends_with(is_in_name);
            relocated.extend([if is_whole { to } else { from }, rest]);
        }
        Some(relocated)
    }
}

/// Copies the items, and returns those that the user can't read. One that has vanished is skipped.
pub fn copy_all(items: &[Item], relocation: &Relocation<'_>) -> io::Result<Vec<PathBuf>> {
    let next = AtomicUsize::new(0);
    let work = |reports_progress: bool| -> io::Result<Vec<PathBuf>> {
        let (mut unreadable, mut reported) = (Vec::new(), Instant::now());
        loop {
            let start = next.fetch_add(BATCH, Ordering::Relaxed);
            if start >= items.len() {
                return Ok(unreadable);
            }
            for item in items.iter().skip(start).take(BATCH) {
                match copy(item, relocation) {
                    Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => unreadable.push(item.from.clone()),
                    Err(cause) if item.from.symlink_metadata().is_ok() && cause.kind() != io::ErrorKind::NotFound => {
                        next.store(items.len(), Ordering::Relaxed);
                        return Err(io::Error::new(cause.kind(), format!("{}: {cause}", item.from.display())));
                    }
                    _ => {}
                }
            }
            if reports_progress && reported.elapsed() > PROGRESS_INTERVAL {
                print_result(&Progress { files_done: start, files: items.len() })?;
                reported = Instant::now();
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(items.len() / BATCH);
    std::thread::scope(|scope| {
        let spawned = (1..threads).flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, || work(false)));
        let others: Vec<_> = spawned.collect();
        let mut unreadable = work(true)?;
        for thread in others {
            unreadable.extend(thread.join().map_err(|_| io::Error::other("a thread failed"))??);
        }
        Ok(unreadable)
    })
}

fn copy(item: &Item, relocation: &Relocation<'_>) -> io::Result<()> {
    if item.is_link {
        let (metadata, target) = (item.from.symlink_metadata()?, item.from.read_link()?);
        let moved = item.is_relocated.then(|| policy::renamed(&target, relocation.0, relocation.1));
        std::os::unix::fs::symlink(moved.unwrap_or(target), &item.to)?;
        return Ok(rustix::fs::utimensat(CWD, &item.to, &times_of(&metadata), AtFlags::SYMLINK_NOFOLLOW)?);
    }
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut source = File::from(rustix::fs::open(&item.from, flags, Mode::empty())?);
    let metadata = source.metadata()?;
    #[cfg(target_os = "macos")]
    if !item.is_relocated && rustix::fs::fclonefileat(&source, CWD, &item.to, rustix::fs::CloneFlags::empty()).is_ok() {
        return Ok(());
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut target = File::from(rustix::fs::open(&item.to, flags, mode_of(&metadata))?);
    if item.is_relocated && metadata.len() <= SMALL_FILE {
        let mut content = Vec::new();
        source.read_to_end(&mut content)?;
        target.write_all(relocation.in_text(&content).as_ref().map_or(&content, |text| text.as_bytes()))?;
    } else {
        // On Linux this is `copy_file_range`, which makes a reflink where the file system has them.
        io::copy(&mut source, &mut target)?;
    }
    Ok(rustix::fs::futimens(&target, &times_of(&metadata))?)
}

/// Gives the folder `to` the mode and time of `from`. This must come after its content, which changes the time.
pub fn finish_folder(from: &Path, to: &Path) -> io::Result<()> {
    let Ok(metadata) = from.symlink_metadata() else { return Ok(()) };
    rustix::fs::chmod(to, mode_of(&metadata))?;
    Ok(rustix::fs::utimensat(CWD, to, &times_of(&metadata), AtFlags::empty())?)
}

/// Whether a copy of `file` in `folder` would share its blocks, and so take neither time nor room.
#[cfg(target_os = "linux")]
pub fn has_reflinks(file: &Path, folder: &Path) -> bool {
    let files = File::open(file).and_then(|source| Ok((source, tempfile::tempfile_in(folder)?)));
    files.is_ok_and(|(source, target)| rustix::fs::ioctl_ficlone(target, source).is_ok())
}

#[cfg(not(target_os = "linux"))]
pub fn has_reflinks(_: &Path, _: &Path) -> bool {
    true
}

fn mode_of(metadata: &fs::Metadata) -> Mode {
    Mode::from_raw_mode((metadata.mode() & 0o777) as _)
}

fn times_of(metadata: &fs::Metadata) -> Timestamps {
    let time = Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() };
    Timestamps { last_access: time, last_modification: time }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_projects_whole_path_is_replaced() {
        let relocation = Relocation("/srv/app".as_ref(), "/copy".as_ref());
        let text = relocation.in_text(b"#!/srv/app/.venv/bin/python\n'/srv/app' /srv/app-2 /var/srv/app\n/srv/app");
        assert_eq!(text.unwrap(), "#!/copy/.venv/bin/python\n'/copy' /srv/app-2 /var/srv/app\n/copy");
        assert_eq!(relocation.in_text(b"\0/srv/app"), None);
    }
}
