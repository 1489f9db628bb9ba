//! Getting into folders that a box has locked. Git on the host runs a hook in a folder that it can't list.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::disk;
use crate::policy::Files;

/// Gives the owner full access to folders as needed, and puts their modes back when dropped.
pub struct Access<'a> {
    files: &'a Files,
    unlocked: Vec<(OwnedFd, Mode)>,
    seen: BTreeSet<(u64, u64)>,
}

impl<'a> Access<'a> {
    pub fn new(files: &'a Files) -> Self {
        Self { files, unlocked: Vec::new(), seen: BTreeSet::new() }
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

    fn unlock(&mut self, folder: &Path) -> Result<(), Errno> {
        let handle = disk::open(folder, OFlags::PATH | OFlags::DIRECTORY)?;
        let stat = rustix::fs::fstat(&handle)?;
        let mode = Mode::from_raw_mode(stat.st_mode);
        if !mode.contains(Mode::RWXU) {
            set_mode(&handle, mode | Mode::RWXU)?;
            if self.seen.insert((stat.st_dev, stat.st_ino)) {
                self.unlocked.push((handle, mode));
            }
        }
        Ok(())
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        for (handle, mode) in &self.unlocked {
            let _ = set_mode(handle, *mode);
        }
    }
}

fn set_mode(handle: &OwnedFd, mode: Mode) -> Result<(), Errno> {
    rustix::fs::chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), mode)
}
