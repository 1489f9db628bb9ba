//! Gets into folders whose permissions a box has taken away.
//!
//! Git on the host can run a hook in a folder that it can't list, so a box could otherwise hide a hook from the scan.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use policy::Files;
use rustix::fs::Mode;
use rustix::io::Errno;
use sys::disk;

/// Gives the owner full access to folders as needed, and restores their modes when it is dropped.
pub struct Unlocker<'a> {
    files: &'a Files,
    /// The original mode of each folder that has been unlocked.
    unlocked: BTreeMap<PathBuf, Mode>,
}

impl<'a> Unlocker<'a> {
    pub fn new(files: &'a Files) -> Self {
        Self { files, unlocked: BTreeMap::new() }
    }

    /// Runs `action`. If permission is denied, unlocks `folder` and the folders above it, and runs it again.
    pub fn within<T>(&mut self, folder: &Path, action: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
        match action() {
            Err(Errno::ACCESS) => {
                let writable: Vec<&Path> = folder.ancestors().filter(|above| self.files.writable(above)).collect();
                for above in writable.into_iter().rev() {
                    // Running out of descriptors must be reported. Any other failure means that the folder is another
                    // user's, so the box can't write it either.
                    if let Err(cause @ (Errno::MFILE | Errno::NFILE)) = self.unlock(above) {
                        return Err(cause);
                    }
                }
                action()
            }
            other => other,
        }
    }

    /// Unlocks whatever is needed to list and change `folder`.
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
