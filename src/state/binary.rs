//! Keeps copies of this binary, for a box that has to run it but can't be given the installed one.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sys::disk;

use super::{Error, State, failed};

/// Leads to the file that this process is running, even if it has been renamed or replaced. Only Linux has this path.
pub const RUNNING_BINARY: &str = "/proc/self/exe";
/// A copy is removed when no launch has used it for this long.
const MAX_UNUSED_TIME: Duration = Duration::from_secs(24 * 3600);

impl State {
    /// Returns the path that the copy of this binary should have, to give to [`Self::copy_binary`].
    pub fn binary_copy(&self) -> Result<PathBuf, Error> {
        let folder = self.root.join("bin");
        let unsupported =
            |_| io::Error::other("ralph-box can't copy itself there, so install it where no box can write");
        let own = std::fs::metadata(RUNNING_BINARY).map_err(unsupported).map_err(failed(&folder))?;
        Ok(folder.join(format!("{:x}-{:x}-{:x}-{:x}", own.dev(), own.ino(), own.ctime(), own.ctime_nsec())))
    }

    /// Makes the copy, and removes unused ones. If the copy exists already, this only marks it as used.
    pub fn copy_binary(&self, copy: &Path) -> Result<(), Error> {
        let folder = self.root.join("bin");
        if File::open(copy).and_then(|copy| copy.set_modified(SystemTime::now())).is_ok() {
            return Ok(());
        }
        let write = || -> io::Result<()> {
            disk::private_folders().create(&folder)?;
            for other in folder.read_dir()?.flatten() {
                if other
                    .metadata()
                    .and_then(|it| it.modified())
                    .is_ok_and(|used| used.elapsed().is_ok_and(|age| age > MAX_UNUSED_TIME))
                {
                    let _ = disk::remove(&other.path());
                }
            }
            let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempfile_in(&folder)?;
            io::copy(&mut File::open(RUNNING_BINARY)?, draft.as_file_mut())?;
            draft.as_file().sync_data()?;
            // Close the file before giving it its name, because a file that is open for writing can't be run.
            Ok(draft.into_temp_path().persist(copy)?)
        };
        write().map_err(failed(&folder))
    }
}
