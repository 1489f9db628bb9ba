//! Getting into folders that a box has locked. Git on the host runs a hook in a folder that it can't list.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use policy::Files;
use rustix::fs::Mode;
use rustix::io::Errno;
use sys::disk;

/// Gives the owner full access to folders as needed, and puts their modes back when dropped.
pub struct Unlocker<'a> {
    files: &'a Files,
    unlocked: BTreeMap<PathBuf, Mode>,
}

impl<'a> Unlocker<'a> {
    pub fn new(files: &'a Files) -> Self {
        Self { files, unlocked: BTreeMap::new() }
    }

    /// Runs `action`, and if it is refused, again with `folder` and those above it unlocked.
    pub fn within<T>(&mut self, folder: &Path, action: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
        match action() {
            Err(Errno::ACCESS) => {
                let writable: Vec<&Path> = folder.ancestors().filter(|above| self.files.writable(above)).collect();
                for above in writable.into_iter().rev() {
                    // Any other failure is another user's folder, which the box can't write either.
                    if let Err(cause @ (Errno::MFILE | Errno::NFILE)) = self.unlock(above) {
                        return Err(cause);
                    }
                }
                action()
            }
            other => other,
        }
    }

    /// Unlocks what is needed to list and change `folder`.
    pub fn ensure_access(&mut self, folder: &Path) {
        let all = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK | rustix::fs::Access::EXEC_OK;
        let _ = self.within(folder, || rustix::fs::access(folder, all));
    }

    fn unlock(&mut self, folder: &Path) -> Result<(), Errno> {
        let stat = disk::stat(folder)?;
        let mode = Mode::from_raw_mode(stat.st_mode);
        if disk::type_of(&stat) == disk::FileType::Directory && !mode.contains(Mode::RWXU) {
            disk::set_mode(folder, mode | Mode::RWXU)?;
            self.unlocked.entry(folder.to_owned()).or_insert(mode);
        }
        Ok(())
    }
}

impl Drop for Unlocker<'_> {
    fn drop(&mut self) {
        for (folder, mode) in self.unlocked.iter().rev() {
            let _ = disk::set_mode(folder, *mode);
        }
    }
}
