//! The loop's files in a project's state folder: a lock that allows only one loop at a time, and the saved state that
//! `--resume` continues from.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::SystemTime;

use rustix::fs::OFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sys::disk;

use super::{Error, Project, failed, make_folder, stored};

const STATE: &str = "loop.json";

/// Holds the project's loop lock until it is dropped. The saved state can be written only through it.
pub struct LoopLock {
    _lock: File,
    state_file: PathBuf,
}

impl Project {
    /// Reads the saved state of a loop that may be running, and the time at which it was saved.
    pub fn peek_loop<T: DeserializeOwned + Default>(&self) -> Result<Option<(T, SystemTime)>, Error> {
        let path = self.folder.join(STATE);
        let time = path.metadata().and_then(|file| file.modified()).ok();
        time.map(|time| Ok((stored::load(&path)?, time))).transpose()
    }

    /// Takes the loop lock. Returns `None` if another loop is running in this project.
    pub fn lock_loop(&self) -> Result<Option<LoopLock>, Error> {
        make_folder(&self.folder)?;
        let path = self.folder.join("loop.lock");
        let lock = disk::open_file(&path, OFlags::WRONLY | OFlags::CREATE).map_err(failed(&path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(LoopLock { _lock: lock, state_file: self.folder.join(STATE) })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(failed(&path)(cause)),
        }
    }
}

impl LoopLock {
    /// Reads the saved state, or returns the default if there is none.
    pub fn load<T: DeserializeOwned + Default>(&self) -> Result<T, Error> {
        stored::load(&self.state_file)
    }

    pub fn save(&self, state: &impl Serialize) -> Result<(), Error> {
        stored::save(&self.state_file, state)
    }
}
