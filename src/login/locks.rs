//! Takes the locks that an agent takes for its login, so that ralph-box and the user's own agent never refresh at once.
//!
//! Each is a folder, as the npm package proper-lockfile makes it. Its holder keeps its modification time fresh, and one
//! that has grown old is taken to be a crashed program's.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use sys::disk;

const STALE_AGE: Duration = Duration::from_secs(60);
const TOUCH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(75);

/// Runs `act` while holding each lock. Its path is that of `folder`, followed by one of `suffixes`.
pub fn with<T>(folder: &Path, suffixes: &[String], act: impl FnOnce() -> T) -> io::Result<T> {
    let (mut held, started) = (Held(Vec::new()), Instant::now());
    for path in suffixes.iter().map(|suffix| PathBuf::from(disk::with_suffix(folder.as_os_str(), suffix))) {
        while let Err(cause) = fs::create_dir(&path) {
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            if cause.kind() != io::ErrorKind::AlreadyExists || started.elapsed() > MAX_WAIT {
                return Err(io::Error::other(format!("cannot lock {}: {cause}", path.display())));
            } else if age().is_some_and(|age| age > STALE_AGE) {
                let _ = fs::remove_dir(&path);
            }
            std::thread::sleep(Duration::from_millis(50));
            held.touch();
        }
        held.0.push(path);
    }
    let ((is_working, has_ended), held) = (mpsc::channel::<()>(), &held);
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, move || {
            while has_ended.recv_timeout(TOUCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                held.touch();
            }
        })?;
        let _is_working = is_working;
        Ok(act())
    })
}

struct Held(Vec<PathBuf>);

impl Held {
    fn touch(&self) {
        self.0.iter().for_each(|path| drop(File::open(path).and_then(|lock| lock.set_modified(SystemTime::now()))));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|path| drop(fs::remove_dir(path)));
    }
}
