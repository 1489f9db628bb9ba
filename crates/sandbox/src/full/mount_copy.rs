//! Mounts a private copy over the project, with an overlay on each of its large folders. This is done in init's view
//! of the host, before the plan's mounts, so each of those that is in the project comes from the copy.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use policy::{CopyMounts, Overlay};
use rustix::fs::OFlags;
use rustix::mount::{UnmountFlags, unmount};
use sys::disk;

use super::mount_syscalls::{NO_DEVICES, NO_SETUID, attach, clone_tree, filesystem, is_mount_root};
use crate::{Error, failed};

/// Returns the device of each overlay.
pub fn mount(copy: &CopyMounts) -> Result<Vec<u64>, Error> {
    let devices =
        copy.overlays.iter().map(mount_folders).collect::<io::Result<_>>().map_err(failed("mount an overlay"))?;
    let mount = || attach(&clone_tree(open(&copy.stored)?)?, open(&copy.project)?);
    mount().map(|()| devices).map_err(failed("mount the copy"))
}

/// All the folders are parts of one overlay, which is much quicker than one for each.
pub fn mount_folders(overlay: &Overlay) -> io::Result<u64> {
    // A volatile overlay does not flush the whole disk when the box ends, but it can't use a work folder twice.
    let work = Path::new(&overlay.upper).with_file_name("work");
    disk::remove_tree(&work);
    disk::make_folder(&work)?;
    let layers = [open(&overlay.lower)?, open(&overlay.upper)?, open(&work)?];
    let [lower, upper, workdir] = layers.each_ref().map(|layer| disk::path_of(layer).display().to_string());
    let options = [("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &workdir), ("index", "off")];
    let whole = filesystem(
        "overlay",
        &[&options[..], &[("userxattr", ""), ("volatile", "")]].concat(),
        NO_SETUID | NO_DEVICES,
    )?;
    // The kernel makes folders there that nobody can open, on which the user's `du` and `rm -r` would fail.
    disk::set_mode(&work.join("work"), rustix::fs::Mode::RWXU)?;
    disk::remove_tree(&work.join("work/incompat"));
    attach(&whole, &layers[0])?;
    for folder in &overlay.folders {
        // If it is gone or has files, an earlier box has removed the overlay's folder.
        let target = Path::new(&overlay.target).join(folder);
        if disk::is_empty_folder(&target) {
            attach(&clone_tree(disk::open_at(&whole, folder.as_ref(), OFlags::PATH)?)?, open(target)?)?;
        }
    }
    unmount(disk::path_of(&whole), UnmountFlags::DETACH)?;
    Ok(rustix::fs::fstat(whole)?.st_dev)
}

/// If `path` is a writable folder at which one of the overlays is mounted, returns it.
pub fn overlaid(path: &Path, devices: &[u64]) -> Option<OwnedFd> {
    let folder = open(path).ok().filter(|folder| is_mount_root(folder).unwrap_or(false))?;
    let is_writable = rustix::fs::access(disk::path_of(&folder), rustix::fs::Access::WRITE_OK).is_ok();
    (is_writable && devices.contains(&rustix::fs::fstat(&folder).ok()?.st_dev)).then_some(folder)
}

fn open(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(disk::open(path.as_ref(), OFlags::PATH | OFlags::DIRECTORY)?)
}
