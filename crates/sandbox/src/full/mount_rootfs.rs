//! Builds the box's file tree from the plan's mounts. Every path is opened without following links, since other
//! boxes may be changing the project and the private home meanwhile.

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
use super::mount_staging::Stash;
use super::mount_syscalls::{
    NO_DEVICES, NO_SETUID, READ_ONLY, attach, attach_at, clone_tree, filesystem, fill, host_tree, is_folder,
    is_mount_root, tmpfs,
};
use super::plan;
use crate::mount_points::{Spot, Spots, beneath};
use crate::{Error, failed};

const ANYTHING: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW);

/// What /proc tells root, who owns it, about the machine's memory and timers.
const PROC_FOR_ROOT: [&str; 7] =
    ["kpageflags", "kpagecount", "kpagecgroup", "timer_list", "slabinfo", "vmallocinfo", "pagetypeinfo"];

pub struct Rootfs {
    root: OwnedFd,
    ptys: OwnedFd,
    stash: Stash,
    /// The host's folders beneath those private copies in which some of the host's show through.
    covered: HashMap<PathBuf, OwnedFd>,
    /// Mounts that become read-only once everything in them has been made.
    unsealed: Vec<OwnedFd>,
}

/// The box's own terminals.
pub fn ptys() -> Result<OwnedFd, Error> {
    filesystem("devpts", &[("mode", "0620"), ("ptmxmode", "0666")], NO_SETUID).map_err(forbidden(Stage::Use, "mount"))
}

/// Tells the mount that is this process's root from every other.
pub fn root_id() -> Result<u64, Error> {
    let root = rustix::fs::statx(rustix::fs::CWD, "/", AtFlags::empty(), StatxFlags::MNT_ID);
    root.map(|root| root.stx_mnt_id).map_err(failed("find the root"))
}

impl Rootfs {
    /// Builds a tree from `mounts`, of which the first is the root's. `ptys` go where they say.
    pub fn build(mounts: &[Mount], ptys: OwnedFd) -> Result<Self, Error> {
        let (first, rest) = mounts.split_first().ok_or(Error::Lost)?;
        let mut rootfs = Self::begin(first, ptys).map_err(forbidden(Stage::Use, "mount"))?;
        // Only what no box has a hand in may count as forbidden, or one could bring on the weaker backend.
        let (proc, rest): (Vec<&Mount>, Vec<&Mount>) = rest.iter().partition(|mount| mount.source == Source::Proc);
        proc.iter()
            .try_for_each(|mount| rootfs.add_proc(mount))
            .map_err(forbidden(Stage::Proc, "mount a fresh /proc"))?;
        rootfs.add_all(rest, &[])
    }

    /// Makes the tree that was built from `base` into that of `mounts`.
    pub fn complete(self, base: &[Mount], mounts: &[Mount], pins: &[OsString]) -> Result<Self, Error> {
        // Until now the host's new mounts came through, such as one that an automounter made for the launcher.
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).map_err(forbidden(Stage::Use, "mount"))?;
        match plan::beyond(base, mounts) {
            Some(rest) => self.add_all(rest, pins),
            None => {
                // This takes the topmost mount there, which is our root.
                rustix::mount::unmount("/", UnmountFlags::DETACH).map_err(failed("begin the view anew"))?;
                Self::build(mounts, self.ptys)
            }
        }
    }

    fn add_all(mut self, mounts: Vec<&Mount>, pins: &[OsString]) -> Result<Self, Error> {
        let mut spots = Spots::default();
        for mount in mounts {
            self.add(mount, &mut spots).map_err(at(&mount.at))?;
            // Only for speed, as each is pinned again with its mount: a pin takes longer for each mount beside it.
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
            self.unsealed.drain(..).try_for_each(|mount| sys::set_mount_flags(mount, READ_ONLY, false))?;
            rustix::process::fchdir(&self.root)?;
            rustix::process::pivot_root(".", ".")?;
            Ok(rustix::mount::unmount(".", UnmountFlags::DETACH)?)
        };
        pivot().map_err(forbidden(Stage::Use, "switch the root"))
    }

    /// Mounts again over the files that the host has replaced or created.
    pub fn restore(&mut self, mounts: &[Mount]) -> Result<(), Error> {
        for mount in mounts.iter().filter(|mount| mount.is_cover()) {
            let mut restore = || -> io::Result<()> {
                let target = self.open(&mount.at)?;
                if is_mount_root(&target)? { Ok(()) } else { self.cover(mount, &target) }
            };
            restore().or_else(|cause| unless_absent(mount, cause)).map_err(at(&mount.at))?;
        }
        self.unsealed
            .drain(..)
            .try_for_each(|mount| sys::set_mount_flags(mount, READ_ONLY, false))
            .map_err(failed("seal a mask"))
    }

    /// Mounts the new root over the old. Paths still start from the old one until the pivot.
    fn begin(mount: &Mount, ptys: OwnedFd) -> io::Result<Self> {
        let mut unsealed = Vec::new();
        let root = match mount.source {
            Source::Host { writable } => host_tree(&mount.at, writable)?.0,
            _ => tmpfs("0755").and_then(|root| root.try_clone().map(|copy| unsealed.push(copy)).map(|()| root))?,
        };
        attach(&root, disk::open("/".as_ref(), OFlags::PATH)?)?;
        let mut rootfs = Self { root, ptys, stash: Stash::new()?, covered: HashMap::new(), unsealed };
        attach_at(&rootfs.stash.root, &Spot { folder: &rootfs.root, name: "proc".as_ref() }, true)?;
        // Tries the remaining calls here, where a refusal can only be the system's.
        let trial = clone_tree(&rootfs.stash.root)?;
        sys::set_mount_flags(&trial, READ_ONLY, false)?;
        rootfs.stash.keep(trial)?;
        Ok(rootfs)
    }

    fn add(&mut self, mount: &Mount, spots: &mut Spots) -> io::Result<()> {
        if mount.is_cover() {
            let covered = self.open(&mount.at).and_then(|target| self.cover(mount, &target));
            return if mount.required { covered } else { covered.or_else(|cause| unless_absent(mount, cause)) };
        }
        let (tree, is_folder) = match &mount.source {
            Source::Host { writable } => host_tree(&mount.at, *writable)?,
            Source::Device => match host_tree(&mount.at, false) {
                // A container may lack /dev/tty or /dev/full.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && !mount.at.ends_with("null") => return Ok(()),
                tree => tree?,
            },
            Source::Stored(path) => host_tree(path, true)?,
            Source::Scratch => (tmpfs("1777")?, true),
            Source::Frame => (tmpfs("0755").and_then(|tree| self.seal_later(tree))?, true),
            Source::Ptys => (self.ptys.try_clone()?, true),
            Source::Proc => return self.add_proc(mount),
            Source::Link(content) => return spots.at(&self.root, &mount.at)?.make_link(content),
            Source::Text(_) | Source::Mask { .. } | Source::StandIn(_) => {
                return fill(spots.at(&self.root, &mount.at)?.open_file()?, &mount.source).map(drop);
            }
        };
        if mount.over_host {
            let attached = self.open(&mount.at).and_then(|target| attach(&tree, target));
            attached.or_else(
                |cause| if mount.source == Source::Scratch { unless_absent(mount, cause) } else { Err(cause) },
            )?;
        } else {
            attach_at(&tree, &spots.at(&self.root, &mount.at)?, is_folder)?;
        }
        mount.pinned().try_for_each(|folder| self.pin(folder))
    }

    fn add_proc(&mut self, mount: &Mount) -> io::Result<()> {
        let proc = filesystem("proc", &[], NO_SETUID | NO_DEVICES | MountFlags::MOUNT_ATTR_NOEXEC)?;
        attach(&proc, self.open(&mount.at)?)?;
        // Its owner needs no capability to write the machine's settings, or to change their modes.
        let is_owner = rustix::fs::fstat(&proc)?.st_uid == rustix::process::geteuid().as_raw();
        for name in PROC_FOR_ROOT.iter().filter(|_| is_owner).chain(&["keys"]) {
            if let Ok(target) = disk::open_at(&proc, name.as_ref(), ANYTHING) {
                attach(&self.stash.file(&Source::Mask { passable: false })?, target)?;
            }
        }
        if is_owner { sys::set_mount_flags(&proc, READ_ONLY, false) } else { Ok(()) }
    }

    fn cover(&mut self, mount: &Mount, target: &OwnedFd) -> io::Result<()> {
        let tree = match (&mount.source, is_folder(target)?) {
            (Source::Host { .. }, _) => read_only_clone(target)?,
            (source, true) => {
                let mode = if *source == (Source::Mask { passable: true }) { 0o111 } else { 0 };
                let tree = clone_tree(self.stash.folder(Mode::from(mode))?)?;
                self.seal_later(tree)?
            }
            (source, false) => self.stash.file(source)?,
        };
        attach(&tree, target)?;
        mount.pinned().try_for_each(|folder| self.pin(folder))
    }

    pub fn add_store(&mut self, path: &Path) -> Result<(), Error> {
        self.stash.add_store(path).map_err(at(path))
    }

    /// Returns whether it was not there yet. It leaves a path at which the host has nothing.
    pub fn overmount(&mut self, mount: &Overmount) -> Result<bool, Error> {
        let path = Path::new(&mount.at);
        let mut overmount = || -> io::Result<bool> {
            let target = self.open(path)?;
            let is_new = !is_mount_root(&target)?;
            if is_new {
                let tree = match &mount.copy {
                    Some(copy) => self.stash.stored(copy.as_ref()).map_err(io::Error::other)?,
                    None => read_only_clone(&target)?,
                };
                attach(&tree, &target)?;
                self.covered.extend((!mount.shared.is_empty()).then(|| (path.to_owned(), target)));
            }
            self.pin_above(path)?;
            mount.shared.iter().try_for_each(|name| if_there(self.share(path, name.as_ref())))?;
            Ok(is_new)
        };
        overmount().or_else(|cause| if_there(Err(cause)).map(|()| false)).map_err(at(path))
    }

    /// Shows the host's folder `name` in the private copy at `path`.
    fn share(&self, path: &Path, name: &Path) -> io::Result<()> {
        let Some(covered) = self.covered.get(path) else { return Ok(()) };
        let own = disk::open_at(covered, name, OFlags::PATH | OFlags::DIRECTORY)?;
        if self.open(&path.join(name)).is_ok_and(|shown| is_mount_root(&shown).unwrap_or(false)) {
            return Ok(());
        }
        attach_at(&clone_tree(own)?, &Spot { folder: &self.open(path)?, name }, true)
    }

    /// Pins the folders above `path`, up to the mount that it lies in.
    fn pin_above(&mut self, path: &Path) -> io::Result<()> {
        for above in path.ancestors().skip(1) {
            let folder = self.open(above)?;
            if is_mount_root(&folder)? {
                break;
            }
            self.stash.pin(&folder)?;
        }
        Ok(())
    }

    fn pin(&mut self, path: &Path) -> io::Result<()> {
        self.stash.pin(&self.open(path)?)
    }

    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(disk::open_at(&self.root, beneath(path), ANYTHING)?)
    }

    fn seal_later(&mut self, tree: OwnedFd) -> io::Result<OwnedFd> {
        self.unsealed.push(tree.try_clone()?);
        Ok(tree)
    }
}

fn read_only_clone(target: &OwnedFd) -> io::Result<OwnedFd> {
    clone_tree(target).and_then(|tree| sys::set_mount_flags(&tree, READ_ONLY, true).map(|()| tree))
}

fn if_there(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|cause| if Errno::from_io_error(&cause).is_some_and(disk::means_absent) { Ok(()) } else { Err(cause) })
}

/// A closed folder counts only where the box can't open it again with `chmod`.
fn unless_absent(mount: &Mount, cause: io::Error) -> io::Result<()> {
    match Errno::from_io_error(&cause) {
        Some(errno) if disk::means_absent(errno) => Ok(()),
        Some(Errno::ACCESS) if !mount.in_writable => Ok(()),
        _ => Err(cause),
    }
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Mount { path: path.to_owned(), cause }
}
