//! The watcher for systems without inotify. It reports no events and is always incomplete, so its caller polls.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::io::Errno;

use super::Event;

pub struct Watcher;

impl Default for Watcher {
    fn default() -> Self {
        Self::new()
    }
}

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

    pub fn add(&self, _folder: &Path) -> Result<(), Errno> {
        Ok(())
    }

    pub fn add_guarded(&self, _place: &Path, _path: &Path) {}

    pub fn add_guarded_file(&self, _place: &Path, _file: &File) {}

    pub fn add_for_rename(&self, _folder: &Path) {}

    pub fn read(&self, _report: impl FnMut(Event<'_>)) -> bool {
        false
    }
}
