//! Wrappers around the kernel's mount API. A "tree" is a detached mount, which [`attach`] puts in place.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use policy::StandIn;
use rustix::fs::{AtFlags, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MoveMountFlags, OpenTreeFlags};
use sys::MountFlags;
use sys::disk::{self, FileType};

use super::init_config::Source;
use crate::mount_points::MountPoint;

pub const READ_ONLY: MountFlags = MountFlags::MOUNT_ATTR_RDONLY;
pub const NO_DEVICES: MountFlags = MountFlags::MOUNT_ATTR_NODEV;
pub const NO_SETUID: MountFlags = MountFlags::MOUNT_ATTR_NOSUID;

/// Gives an empty file the content and mode of a generated file, a stand-in or a mask.
pub fn fill(file: OwnedFd, source: &Source) -> io::Result<File> {
    let mut file = File::from(file);
    let mode = match source {
        Source::GeneratedFile(parts) => crate::write_parts(&mut file, parts).map(|()| 0o444)?,
        Source::StandIn(StandIn { text, tracked: None }) => file.write_all(text.as_bytes()).map(|()| 0o444)?,
        Source::StandIn(StandIn { text, tracked: Some(tracked) }) => {
            let mut text = text.clone().into_bytes();
            text.resize(tracked.size.min(4096) as usize, b'\n');
            file.write_all(&text)?;
            file.set_len(tracked.size)?;
            file.set_modified(tracked.modified)?;
            if tracked.executable { 0o555 } else { 0o444 }
        }
        _ => 0,
    };
    rustix::fs::fchmod(&file, Mode::from(mode))?;
    Ok(file)
}

/// Returns a recursive bind mount of the host's `path`, and whether it is a folder.
pub fn host_tree(path: &Path, writable: bool) -> io::Result<(OwnedFd, bool)> {
    let tree = clone_tree(disk::open(path, OFlags::PATH)?)?;
    let kind = disk::type_of(&rustix::fs::fstat(&tree)?);
    let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
    let mut flags = NO_SETUID;
    flags.set(READ_ONLY, !writable);
    flags.set(NO_DEVICES, !is_device && !path.starts_with("/dev"));
    sys::set_mount_flags(&tree, flags, true).map(|()| (tree, kind == FileType::Directory))
}

pub fn clone_tree(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(rustix::mount::open_tree(source, "", flags)?)
}

pub fn attach(tree: &OwnedFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

/// Creates the mount point and attaches `tree` to it. If another box puts a symlink there, it is not followed.
pub fn attach_at(tree: &OwnedFd, point: &MountPoint<'_>, is_folder: bool) -> io::Result<()> {
    if is_folder { point.make_folder() } else { point.make_file() }?;
    Ok(rustix::mount::move_mount(tree, "", point.folder, point.name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

pub fn tmpfs(mode: &str) -> io::Result<OwnedFd> {
    filesystem("tmpfs", &[("mode", mode)], NO_SETUID | NO_DEVICES)
}

pub fn filesystem(kind: &str, options: &[(&str, &str)], flags: MountFlags) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|&(key, value)| match value {
        "" => rustix::mount::fsconfig_set_flag(&context, key),
        _ => rustix::mount::fsconfig_set_string(&context, key, value),
    })?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub fn is_folder(fd: &OwnedFd) -> io::Result<bool> {
    Ok(disk::type_of(&rustix::fs::fstat(fd)?) == FileType::Directory)
}

pub fn is_mount_root(fd: &OwnedFd) -> io::Result<bool> {
    let stat = rustix::fs::statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
