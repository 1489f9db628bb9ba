//! Makes the plan's mounts, which form the box's root file system. Every path is opened without following symlinks,
//! since other boxes may be changing the project and the private home meanwhile.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use policy::Overmount;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags};
use sys::{MountFlags, disk};

use super::forbidden::{Stage, forbidden};
use super::init_config::{Mount, Source};
use super::mount_staging::Staging;
use super::mount_syscalls::{
    NO_DEVICES, NO_SETUID, READ_ONLY, attach, attach_at, clone_tree, filesystem, fill, host_tree, is_folder,
    is_mount_root, tmpfs,
};
use super::plan;
use crate::mount_points::{MountPoint, MountPoints, relative_to_root};
use crate::{Error, failed};

const ANY_FILE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW);

/// These files describe the kernel's memory and timers. A box that runs as root could read them, so they are masked.
const ROOT_ONLY_PROC_FILES: [&str; 7] =
    ["kpageflags", "kpagecount", "kpagecgroup", "timer_list", "slabinfo", "vmallocinfo", "pagetypeinfo"];

pub struct Rootfs {
    root: OwnedFd,
    ptys: OwnedFd,
    staging: Staging,
    /// The host's folder under each private copy that has shared subfolders. The overmount hides it from path lookups.
    host_folders: HashMap<PathBuf, OwnedFd>,
    /// Mounts that become read-only once everything in them has been made.
    pending_read_only: Vec<OwnedFd>,
}

/// Creates the box's own devpts file system.
pub fn ptys() -> Result<OwnedFd, Error> {
    filesystem("devpts", &[("mode", "0620"), ("ptmxmode", "0666")], NO_SETUID).map_err(forbidden(Stage::Use, "mount"))
}

/// Returns the mount id of this process's root.
pub fn root_id() -> Result<u64, Error> {
    let root = rustix::fs::statx(rustix::fs::CWD, "/", AtFlags::empty(), StatxFlags::MNT_ID);
    root.map(|root| root.stx_mnt_id).map_err(failed("find the root"))
}

impl Rootfs {
    /// Builds a tree from `mounts`, of which the first is the root. `ptys` is the file system for [`Source::Devpts`].
    pub fn build(mounts: &[Mount], ptys: OwnedFd) -> Result<Self, Error> {
        let (first, rest) = mounts.split_first().ok_or(Error::Disconnected)?;
        let mut rootfs = Self::begin(first, ptys).map_err(forbidden(Stage::Use, "mount"))?;
        // Only steps that no box can influence may fail as forbidden. Otherwise a box could force the weaker backend.
        let (proc, rest): (Vec<&Mount>, Vec<&Mount>) = rest.iter().partition(|mount| mount.source == Source::Proc);
        proc.iter()
            .try_for_each(|mount| rootfs.add_proc(mount))
            .map_err(forbidden(Stage::MountProc, "mount a fresh /proc"))?;
        rootfs.add_all(rest, &[])
    }

    /// Extends the tree that was built from `base` to all of `mounts`, or rebuilds it if they conflict.
    pub fn complete(self, base: &[Mount], mounts: &[Mount], pins: &[OsString]) -> Result<Self, Error> {
        // Until now the host's new mounts propagated here, such as one that an automounter made for the launcher.
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).map_err(forbidden(Stage::Use, "mount"))?;
        match plan::remaining_mounts(base, mounts) {
            Some(rest) => self.add_all(rest, pins),
            None => {
                // This removes the topmost mount on `/`, which is the tree that we built.
                rustix::mount::unmount("/", UnmountFlags::DETACH).map_err(failed("rebuild the box's root"))?;
                Self::build(mounts, self.ptys)
            }
        }
    }

    fn add_all(mut self, mounts: Vec<&Mount>, pins: &[OsString]) -> Result<Self, Error> {
        let mut points = MountPoints::default();
        for mount in mounts {
            self.add(mount, &mut points).map_err(mount_error(&mount.at))?;
            // Pinning early is only for speed, since a pin gets slower with each mount nearby. Each mount pins again.
            let is_grant = mount.source == Source::Host { writable: true };
            for path in pins.iter().take_while(|_| is_grant).map(Path::new).filter(|path| path.starts_with(&mount.at)) {
                let _ = self.pin_above(path);
            }
        }
        Ok(self)
    }

    /// Makes the tree the root of every process in the namespace.
    pub fn enter(&mut self) -> Result<(), Error> {
        let mut pivot = || -> io::Result<()> {
            self.pending_read_only.drain(..).try_for_each(|mount| sys::set_mount_flags(mount, READ_ONLY, false))?;
            rustix::process::fchdir(&self.root)?;
            rustix::process::pivot_root(".", ".")?;
            Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
        };
        pivot().map_err(forbidden(Stage::Use, "switch the root"))
    }

    /// Mounts again over the files that the host has replaced or created.
    pub fn restore(&mut self, mounts: &[Mount]) -> Result<(), Error> {
        for mount in mounts.iter().filter(|mount| mount.is_restriction()) {
            let mut restore = || -> io::Result<()> {
                let target = self.open(&mount.at)?;
                if is_mount_root(&target)? { Ok(()) } else { self.restrict(mount, &target) }
            };
            restore().or_else(|cause| ignore_unreachable(mount, cause)).map_err(mount_error(&mount.at))?;
        }
        self.pending_read_only
            .drain(..)
            .try_for_each(|mount| sys::set_mount_flags(mount, READ_ONLY, false))
            .map_err(failed("make a mask read-only"))
    }

    /// Mounts the new root over the old one. Absolute paths still resolve in the old root until the pivot.
    fn begin(mount: &Mount, ptys: OwnedFd) -> io::Result<Self> {
        let mut pending_read_only = Vec::new();
        let root = match mount.source {
            Source::Host { writable } => host_tree(&mount.at, writable)?.0,
            _ => tmpfs("0755")
                .and_then(|root| root.try_clone().map(|copy| pending_read_only.push(copy)).map(|()| root))?,
        };
        attach(&root, disk::open("/".as_ref(), OFlags::PATH)?)?;
        let mut rootfs = Self { root, ptys, staging: Staging::new()?, host_folders: HashMap::new(), pending_read_only };
        attach_at(&rootfs.staging.root, &MountPoint { folder: &rootfs.root, name: "proc".as_ref() }, true)?;
        // The remaining kinds of mount call are tried here, where a failure can only mean that the system forbids them.
        let trial = clone_tree(&rootfs.staging.root)?;
        sys::set_mount_flags(&trial, READ_ONLY, false)?;
        rootfs.staging.keep(trial)?;
        Ok(rootfs)
    }

    fn add(&mut self, mount: &Mount, points: &mut MountPoints) -> io::Result<()> {
        if mount.is_restriction() {
            let result = self.open(&mount.at).and_then(|target| self.restrict(mount, &target));
            return if mount.required { result } else { result.or_else(|cause| ignore_unreachable(mount, cause)) };
        }
        let (tree, is_folder) = match &mount.source {
            Source::Host { writable } => host_tree(&mount.at, *writable)?,
            Source::Device => match host_tree(&mount.at, false) {
                // A container may lack /dev/tty or /dev/full.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && !mount.at.ends_with("null") => return Ok(()),
                tree => tree?,
            },
            Source::PrivateFolder(path) => host_tree(path, true)?,
            Source::TempFolder => (tmpfs("1777")?, true),
            Source::EmptyFolder => (tmpfs("0755").and_then(|tree| self.make_read_only_later(tree))?, true),
            Source::Devpts => (self.ptys.try_clone()?, true),
            Source::Proc => return self.add_proc(mount),
            Source::Link(content) => return points.prepare(&self.root, &mount.at)?.make_link(content),
            Source::GeneratedFile(_) | Source::Mask { .. } | Source::StandIn(_) => {
                return fill(points.prepare(&self.root, &mount.at)?.open_file()?, &mount.source).map(drop);
            }
        };
        if mount.over_host {
            let attached = self.open(&mount.at).and_then(|target| attach(&tree, target));
            attached.or_else(|cause| {
                if mount.source == Source::TempFolder { ignore_unreachable(mount, cause) } else { Err(cause) }
            })?;
        } else {
            attach_at(&tree, &points.prepare(&self.root, &mount.at)?, is_folder)?;
        }
        mount.pinned().try_for_each(|folder| self.pin(folder))
    }

    fn add_proc(&mut self, mount: &Mount) -> io::Result<()> {
        let proc = filesystem("proc", &[], NO_SETUID | NO_DEVICES | MountFlags::MOUNT_ATTR_NOEXEC)?;
        attach(&proc, self.open(&mount.at)?)?;
        // Root owns /proc, and could change kernel settings there without any capability. So it gets a read-only mount.
        let is_owner = rustix::fs::fstat(&proc)?.st_uid == rustix::process::geteuid().as_raw();
        for name in ROOT_ONLY_PROC_FILES.iter().filter(|_| is_owner).chain(&["keys"]) {
            if let Ok(target) = disk::open_at(&proc, name.as_ref(), ANY_FILE) {
                attach(&self.staging.file(&Source::Mask { passable: false })?, target)?;
            }
        }
        if is_owner { sys::set_mount_flags(&proc, READ_ONLY, false) } else { Ok(()) }
    }

    /// Hides `target`, which is one of the host's files or folders, or makes it read-only.
    fn restrict(&mut self, mount: &Mount, target: &OwnedFd) -> io::Result<()> {
        let tree = match (&mount.source, is_folder(target)?) {
            (Source::Host { .. }, _) => read_only_clone(target)?,
            (source, true) => {
                let mode = if *source == (Source::Mask { passable: true }) { 0o111 } else { 0 };
                let tree = clone_tree(self.staging.folder(Mode::from(mode))?)?;
                self.make_read_only_later(tree)?
            }
            (source, false) => self.staging.file(source)?,
        };
        attach(&tree, target)?;
        mount.pinned().try_for_each(|folder| self.pin(folder))
    }

    pub fn add_store(&mut self, path: &Path) -> Result<(), Error> {
        self.staging.add_store(path).map_err(mount_error(path))
    }

    /// Mounts over a guarded path, and returns whether the mount was missing. It skips a path that the host lacks.
    pub fn overmount(&mut self, mount: &Overmount) -> Result<bool, Error> {
        let path = Path::new(&mount.at);
        let mut overmount = || -> io::Result<bool> {
            let target = self.open(path)?;
            let is_new = !is_mount_root(&target)?;
            if is_new {
                let tree = match &mount.copy {
                    Some(copy) => self.staging.stored(copy.as_ref()).map_err(io::Error::other)?,
                    None => read_only_clone(&target)?,
                };
                attach(&tree, &target)?;
                self.host_folders.extend((!mount.shared.is_empty()).then(|| (path.to_owned(), target)));
            }
            self.pin_above(path)?;
            mount.shared.iter().try_for_each(|name| ignore_absent(self.share(path, name.as_ref())))?;
            Ok(is_new)
        };
        overmount().or_else(|cause| ignore_absent(Err(cause)).map(|()| false)).map_err(mount_error(path))
    }

    /// Mounts the host's subfolder `name` inside the private copy at `path`.
    fn share(&self, path: &Path, name: &Path) -> io::Result<()> {
        let Some(host_folder) = self.host_folders.get(path) else { return Ok(()) };
        let own = disk::open_at(host_folder, name, OFlags::PATH | OFlags::DIRECTORY)?;
        if self.open(&path.join(name)).is_ok_and(|shown| is_mount_root(&shown).unwrap_or(false)) {
            return Ok(());
        }
        attach_at(&clone_tree(own)?, &MountPoint { folder: &self.open(path)?, name }, true)
    }

    /// Pins the parent folders of `path`, up to the root of the mount that contains it.
    fn pin_above(&mut self, path: &Path) -> io::Result<()> {
        for above in path.ancestors().skip(1) {
            let folder = self.open(above)?;
            if is_mount_root(&folder)? {
                break;
            }
            self.staging.pin(&folder)?;
        }
        Ok(())
    }

    fn pin(&mut self, path: &Path) -> io::Result<()> {
        self.staging.pin(&self.open(path)?)
    }

    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(disk::open_at(&self.root, relative_to_root(path), ANY_FILE)?)
    }

    fn make_read_only_later(&mut self, tree: OwnedFd) -> io::Result<OwnedFd> {
        self.pending_read_only.push(tree.try_clone()?);
        Ok(tree)
    }
}

fn read_only_clone(target: &OwnedFd) -> io::Result<OwnedFd> {
    clone_tree(target).and_then(|tree| sys::set_mount_flags(&tree, READ_ONLY, true).map(|()| tree))
}

fn ignore_absent(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|cause| if Errno::from_io_error(&cause).is_some_and(disk::means_absent) { Ok(()) } else { Err(cause) })
}

/// Ignores an error that shows that the box can't reach the path either. EACCES shows that only outside writable
/// folders, because inside them the box could undo it with `chmod`.
fn ignore_unreachable(mount: &Mount, cause: io::Error) -> io::Result<()> {
    match Errno::from_io_error(&cause) {
        Some(errno) if disk::means_absent(errno) => Ok(()),
        Some(Errno::ACCESS) if !mount.in_writable => Ok(()),
        _ => Err(cause),
    }
}

fn mount_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Mount { path: path.to_owned(), cause }
}
