//! The watcher where there is no inotify. It reports nothing, so its caller looks at intervals.

use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::io::Errno;

use super::Change;

pub struct Watcher;

impl Watcher {
    pub fn new() -> Self {
        Self
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    pub fn is_incomplete(&self) -> bool {
        true
    }

    pub fn add(&self, _folder: &Path, _wholly: bool) -> Result<(), Errno> {
        Ok(())
    }

    pub fn add_file(&self, _file: &Path) {}

    pub fn read(&self, _report: impl FnMut(Change<'_>)) {}
}
