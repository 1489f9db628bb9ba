//! Marks the repositories that appeared where a box could write, until the user trusts them.
//!
//! Each mark is an empty file, so that a launch can check for it with one system call.

use std::path::{Path, PathBuf};

use sys::disk;

use super::{Error, Records, failed, make_folder};

impl Records {
    pub fn mark_repository(&self, root: &Path) -> Result<(), Error> {
        let mark = self.mark_of(root);
        make_folder(mark.parent().unwrap_or(&self.root))?;
        disk::replace(&mark, b"").map_err(failed(&mark))
    }

    pub fn is_marked_repository(&self, root: &Path) -> bool {
        self.mark_of(root).exists()
    }

    pub fn trust_repository(&self, root: &Path) -> Result<(), Error> {
        let mark = self.mark_of(root);
        disk::remove(&mark).map_err(failed(&mark))
    }

    fn mark_of(&self, root: &Path) -> PathBuf {
        self.root.join("repositories").join(super::name_of(root))
    }
}
