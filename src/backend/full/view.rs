//! Builds the box's file tree from the plan's mounts. Every path is opened without following links, since other
//! boxes may be changing the project and the private home meanwhile.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::orders::{Mount, Source};
use super::plan;
use crate::backend::furnish::{Spot, Spots, beneath};
use crate::backend::obstacle::{Stage, forbidden};
use crate::backend::{Error, failed};
use crate::disk::{self, FileType};
use crate::policy::StandIn;
use crate::sys::{self, MountFlags};

const READ_ONLY: MountFlags = MountFlags::MOUNT_ATTR_RDONLY;
const NO_DEVICES: MountFlags = MountFlags::MOUNT_ATTR_NODEV;
const NO_SETUID: MountFlags = MountFlags::MOUNT_ATTR_NOSUID;
const ANYTHING: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW);

/// What /proc tells root, who owns it, about the machine's memory and timers.
const PROC_FOR_ROOT: [&str; 7] =
    ["kpageflags", "kpagecount", "kpagecgroup", "timer_list", "slabinfo", "vmallocinfo", "pagetypeinfo"];

pub struct View {
    root: OwnedFd,
    ptys: OwnedFd,
    /// A folder that holds masks and pins. It is mounted beneath /proc, where the box can't reach it.
    stash: OwnedFd,
    stashed: u64,
    /// The stashed file that every mask of a file shows.
    mask: Option<OwnedFd>,
    pinned: HashSet<(u64, u64)>,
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

impl View {
    /// Builds a tree from `mounts`, of which the first is the root's. `ptys` go where they say.
    pub fn build(mounts: &[Mount], ptys: OwnedFd) -> Result<Self, Error> {
        let (first, rest) = mounts.split_first().ok_or(Error::Lost)?;
        let mut view = Self::begin(first, ptys).map_err(forbidden(Stage::Use, "mount"))?;
        // Only what no box has a hand in may count as forbidden, or one could bring on the weaker backend.
        let (proc, rest): (Vec<&Mount>, Vec<&Mount>) = rest.iter().partition(|mount| mount.source == Source::Proc);
        proc.iter()
            .try_for_each(|mount| view.add_proc(mount))
            .map_err(forbidden(Stage::Proc, "mount a fresh /proc"))?;
        view.add_all(rest)
    }

    /// Makes the tree that was built from `base` into that of `mounts`.
    pub fn complete(self, base: &[Mount], mounts: &[Mount]) -> Result<Self, Error> {
        // Until now the host's new mounts came through, such as one that an automounter made for the launcher.
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).map_err(forbidden(Stage::Use, "mount"))?;
        match plan::beyond(base, mounts) {
            Some(rest) => self.add_all(rest),
            None => {
                // This takes the topmost mount there, which is our root.
                rustix::mount::unmount("/", UnmountFlags::DETACH).map_err(failed("begin the view anew"))?;
                Self::build(mounts, self.ptys)
            }
        }
    }

    fn add_all(mut self, mounts: Vec<&Mount>) -> Result<Self, Error> {
        let mut spots = Spots::default();
        mounts.iter().try_for_each(|mount| self.add(mount, &mut spots).map_err(at(&mount.at))).map(|()| self)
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
                let stat = rustix::fs::statx(&target, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
                if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
                    Ok(())
                } else {
                    self.cover(mount, &target)
                }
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
        let view = Self { root, ptys, stash: tmpfs("0700")?, stashed: 0, mask: None, pinned: HashSet::new(), unsealed };
        attach_at(&view.stash, &Spot { folder: &view.root, name: "proc".as_ref() }, true)?;
        // Tries the remaining calls here, where a refusal can only be the system's.
        sys::set_mount_flags(clone_tree(&view.stash)?, READ_ONLY, false)?;
        Ok(view)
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
                attach(&self.stash_file(&Source::Mask { passable: false })?, target)?;
            }
        }
        if is_owner { sys::set_mount_flags(&proc, READ_ONLY, false) } else { Ok(()) }
    }

    fn cover(&mut self, mount: &Mount, target: &OwnedFd) -> io::Result<()> {
        let tree = match (&mount.source, is_folder(target)?) {
            (Source::Host { .. }, _) => {
                clone_tree(target).and_then(|tree| sys::set_mount_flags(&tree, READ_ONLY, true).map(|()| tree))?
            }
            (source, true) => {
                let mode = if *source == (Source::Mask { passable: true }) { 0o111 } else { 0 };
                let tree = clone_tree(self.stash_folder(Mode::from(mode))?)?;
                self.seal_later(tree)?
            }
            (source, false) => self.stash_file(source)?,
        };
        attach(&tree, target)?;
        mount.pinned().try_for_each(|folder| self.pin(folder))
    }

    /// The kernel refuses to rename a folder that is a mount point anywhere in the namespace. Making it one in the
    /// stash, rather than in place, keeps renames and hard links across its border working.
    fn pin(&mut self, path: &Path) -> io::Result<()> {
        let folder = self.open(path)?;
        let stat = rustix::fs::fstat(&folder)?;
        if self.pinned.insert((stat.st_dev, stat.st_ino)) {
            let (point, twin) = (self.stash_folder(Mode::empty())?, clone_tree(&folder)?);
            attach(&twin, &point)?;
            attach(&clone_tree(self.stash_folder(Mode::empty())?)?, &twin)?;
        }
        Ok(())
    }

    fn open(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(disk::open_at(&self.root, beneath(path), ANYTHING)?)
    }

    fn stash_name(&mut self) -> PathBuf {
        self.stashed += 1;
        self.stashed.to_string().into()
    }

    fn stash_folder(&mut self, mode: Mode) -> io::Result<OwnedFd> {
        let name = self.stash_name();
        rustix::fs::mkdirat(&self.stash, &name, mode)?;
        Ok(disk::open_at(&self.stash, &name, OFlags::PATH)?)
    }

    /// A read-only mount of a file of our own.
    fn stash_file(&mut self, source: &Source) -> io::Result<OwnedFd> {
        let is_mask = matches!(source, Source::Mask { .. });
        let file = match self.mask.take_if(|_| is_mask) {
            Some(mask) => mask,
            None => {
                let name = self.stash_name();
                fill(disk::open_at(&self.stash, &name, OFlags::WRONLY | OFlags::CREATE)?, source)?.into()
            }
        };
        let tree = clone_tree(&file)?;
        if is_mask {
            self.mask = Some(file);
        }
        sys::set_mount_flags(&tree, READ_ONLY, false).map(|()| tree)
    }

    fn seal_later(&mut self, tree: OwnedFd) -> io::Result<OwnedFd> {
        self.unsealed.push(tree.try_clone()?);
        Ok(tree)
    }
}

/// Makes an empty file into a text, a stand-in or a mask.
fn fill(file: OwnedFd, source: &Source) -> io::Result<File> {
    let mut file = File::from(file);
    let mode = match source {
        Source::Text(text) => file.write_all(text).map(|()| 0o444)?,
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

/// With whether it is a folder.
fn host_tree(path: &Path, writable: bool) -> io::Result<(OwnedFd, bool)> {
    let tree = clone_tree(disk::open(path, OFlags::PATH)?)?;
    let kind = disk::type_of(&rustix::fs::fstat(&tree)?);
    let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
    let mut flags = NO_SETUID;
    flags.set(READ_ONLY, !writable);
    flags.set(NO_DEVICES, !is_device && !path.starts_with("/dev"));
    sys::set_mount_flags(&tree, flags, true).map(|()| (tree, kind == FileType::Directory))
}

fn clone_tree(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(rustix::mount::open_tree(source, "", flags)?)
}

fn attach(tree: &OwnedFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", target, "", flags)?)
}

/// On a mount point that it makes. If another box puts a link there meanwhile, that is not followed.
fn attach_at(tree: &OwnedFd, spot: &Spot<'_>, is_folder: bool) -> io::Result<()> {
    if is_folder { spot.make_folder() } else { spot.make_file() }?;
    Ok(rustix::mount::move_mount(tree, "", spot.folder, spot.name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn tmpfs(mode: &str) -> io::Result<OwnedFd> {
    filesystem("tmpfs", &[("mode", mode)], NO_SETUID | NO_DEVICES)
}

fn filesystem(kind: &str, options: &[(&str, &str)], flags: MountFlags) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| rustix::mount::fsconfig_set_string(&context, *key, *value))?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

fn is_folder(fd: &OwnedFd) -> io::Result<bool> {
    Ok(disk::type_of(&rustix::fs::fstat(fd)?) == FileType::Directory)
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
