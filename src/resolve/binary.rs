//! This binary, for a box that is to run it.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::Error;
use super::draft::Draft;
use crate::disk::{self, Resolved};
use crate::policy::{Origin, Tier};
use crate::state;

/// Leads to the file that this process runs, whatever has become of its name. Only Linux has it.
const RUNNING: &str = "/proc/self/exe";
/// A copy of the binary that no box has started with for this long is removed.
const STALE: Duration = Duration::from_secs(24 * 3600);

/// This binary, made readable in the box. If its path names another file by now, as after an upgrade, or if
/// `is_exposed` says that a box could make it so, it is a copy in the state folder.
pub(super) fn own_binary(
    draft: &mut Draft<'_>,
    origin: Origin,
    is_exposed: impl Fn(&Draft<'_>, &Resolved) -> bool,
) -> Result<PathBuf, Error> {
    let named = disk::resolve(&std::env::current_exe().unwrap_or_default());
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_there = identity(&named.real).is_some_and(|file| identity(RUNNING.as_ref()).is_none_or(|own| own == file));
    if is_there && !is_exposed(draft, &named) {
        draft.show(&named.real, origin);
        return Ok(named.real);
    }
    let folder = draft.machine.state().scratch().with_file_name("bin");
    let copy = copy_binary(&folder).map_err(|cause| state::Error::Io { path: folder, cause })?;
    draft.files.add(copy.clone(), Tier::ReadOnly, origin);
    Ok(copy)
}

fn copy_binary(folder: &Path) -> io::Result<PathBuf> {
    let mut running = File::open(RUNNING)
        .map_err(|_| io::Error::other("ralph-box can't copy itself there, so install it where no box can write"))?;
    let own = running.metadata()?;
    let copy = folder.join(format!("{:x}-{:x}-{:x}-{:x}", own.dev(), own.ino(), own.ctime(), own.ctime_nsec()));
    if File::open(&copy).and_then(|copy| copy.set_modified(SystemTime::now())).is_ok() {
        return Ok(copy);
    }
    disk::private_folders().create(folder)?;
    for other in folder.read_dir()?.flatten() {
        if other.metadata().and_then(|it| it.modified()).is_ok_and(|used| used.elapsed().is_ok_and(|age| age > STALE)) {
            let _ = disk::remove(&other.path());
        }
    }
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempfile_in(folder)?;
    io::copy(&mut running, draft.as_file_mut())?;
    draft.as_file().sync_data()?;
    // Closed first, since a file that is open for writing can't be run.
    draft.into_temp_path().persist(&copy)?;
    Ok(copy)
}
