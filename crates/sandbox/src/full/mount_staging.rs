//! A tmpfs that only init uses. It holds the sources of masks and stand-ins, the mounts that pin folders, and a mount
//! of the private copies of guarded files. The box's /proc is mounted over it, so the box can't reach it.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use sys::disk;

use super::init_config::Source;
use super::mount_syscalls::{READ_ONLY, attach, clone_tree, fill, host_tree, tmpfs};
use super::plan::FEW_PINS;

pub struct Staging {
    pub root: OwnedFd,
    count: u64,
    /// The files that are made only once. One serves all masks, and a generated one must outlast what it was copied from.
    reused: Vec<(Source, OwnedFd)>,
    /// A separate mount for the pins, once there are many. Cloning from a mount gets slower with each mount on it.
    pins: Option<OwnedFd>,
    pinned: HashSet<(u64, u64)>,
    store: Option<OwnedFd>,
}

impl Staging {
    pub fn new() -> io::Result<Self> {
        Ok(Self { root: tmpfs("0700")?, count: 0, reused: Vec::new(), pins: None, pinned: HashSet::new(), store: None })
    }

    /// Keeps the box from renaming `folder`. The kernel refuses to rename a folder that is a mount point anywhere in
    /// the namespace, so this mounts over a clone of it. A mount in place would break renames and hard links across it.
    pub fn pin(&mut self, folder: &OwnedFd) -> io::Result<()> {
        let stat = rustix::fs::fstat(folder)?;
        if !self.pinned.insert((stat.st_dev, stat.st_ino)) {
            return Ok(());
        }
        if self.pins.is_none() && self.pinned.len() > FEW_PINS {
            self.pins = Some(self.folder(Mode::RWXU).and_then(|place| self.keep(clone_tree(place)?))?);
        }
        let (name, clone) = (self.name(), clone_tree(folder)?);
        let pins = self.pins.as_ref().unwrap_or(&self.root);
        rustix::fs::mkdirat(pins, &name, Mode::empty())?;
        attach(&clone, disk::open_at(pins, &name, OFlags::PATH)?)?;
        attach(&clone_tree(self.folder(Mode::empty())?)?, &clone)
    }

    /// Mounts the host's folder of private copies here, so that [`Self::stored`] can still reach it after the pivot.
    pub fn add_store(&mut self, path: &Path) -> io::Result<()> {
        self.store = Some(self.keep(host_tree(path, true)?.0)?);
        Ok(())
    }

    /// Returns a detached mount of the private copy at `path` in the store.
    pub fn stored(&self, path: &Path) -> io::Result<OwnedFd> {
        clone_tree(disk::open_at(self.store.as_ref().ok_or(io::ErrorKind::Unsupported)?, path, OFlags::PATH)?)
    }

    pub fn folder(&mut self, mode: Mode) -> io::Result<OwnedFd> {
        let name = self.name();
        rustix::fs::mkdirat(&self.root, &name, mode)?;
        Ok(disk::open_at(&self.root, &name, OFlags::PATH)?)
    }

    /// Returns a detached, read-only mount of a file with the content that `source` describes.
    pub fn file(&mut self, source: &Source) -> io::Result<OwnedFd> {
        let tree = match self.reused.iter().find(|(made, _)| made == source) {
            Some((_, file)) => clone_tree(file)?,
            None => {
                let name = self.name();
                let file = fill(disk::open_at(&self.root, &name, OFlags::WRONLY | OFlags::CREATE)?, source)?;
                let tree = clone_tree(&file)?;
                self.reused.extend((!matches!(source, Source::StandIn(_))).then(|| (source.clone(), file.into())));
                tree
            }
        };
        sys::set_mount_flags(&tree, READ_ONLY, false).map(|()| tree)
    }

    /// Attaches `tree` where the box can't see it. Older kernels clone only from an attached mount, and closing a mount
    /// that was never attached is slow, because the kernel waits for all CPUs.
    pub fn keep(&mut self, tree: OwnedFd) -> io::Result<OwnedFd> {
        attach(&tree, self.folder(Mode::empty())?).map(|()| tree)
    }

    fn name(&mut self) -> PathBuf {
        self.count += 1;
        self.count.to_string().into()
    }
}
