//! A project's loop: the lock that keeps it alone, and the counters that `--resume` goes on with.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use rustix::fs::OFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sys::disk;

use super::{Error, Project, failed, make_folder, stored};

/// Keeps a second loop out until it is dropped.
pub struct LoopClaim {
    _lock: File,
    counters: PathBuf,
}

impl Project {
    /// `None` if a loop is running.
    pub fn claim_loop(&self) -> Result<Option<LoopClaim>, Error> {
        make_folder(&self.folder)?;
        let path = self.folder.join("loop.lock");
        let lock = disk::open_file(&path, OFlags::WRONLY | OFlags::CREATE).map_err(failed(&path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(LoopClaim { _lock: lock, counters: self.folder.join("loop.json") })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(failed(&path)(cause)),
        }
    }
}

impl LoopClaim {
    pub fn load<T: DeserializeOwned + Default>(&self) -> Result<T, Error> {
        stored::load(&self.counters)
    }

    pub fn save(&self, counters: &impl Serialize) -> Result<(), Error> {
        stored::save(&self.counters, counters)
    }
}
