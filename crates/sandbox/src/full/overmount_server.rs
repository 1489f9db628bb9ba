//! Init's side of the guards. It mounts private copies when the launcher asks, and forwards to the launcher the system
//! calls that those mounts would make fail. The kernel does not let a box remove or rename a mount point, and git
//! removes a file before it writes it.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use libc::c_long;
use policy::{CallResult, FileCall, Operand, Overmount};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use sys::{Channel, Listener, Response, disk};

use super::init_config::InitConfig;
use super::mount_copy;
use super::mount_rootfs::Rootfs;
use crate::linux::caller::Caller;
use crate::linux::trace::Tracer;
use crate::overmount_client::{MountReply, OvermountRequest};
use crate::{Error, Event, failed};

pub const CALLS: &[c_long] = &[
    libc::SYS_unlinkat,
    libc::SYS_mkdirat,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rmdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];

/// A path argument of a system call, with the descriptor of the folder that it is relative to.
type PathAt = (i32, PathBuf);

pub struct OvermountServer {
    launcher: Channel,
    events: Channel,
    /// A call is forwarded to the launcher if one of its paths ends in one of these names.
    names: HashSet<OsString>,
    /// The names from the launcher's first request. To save time, they join `names` only after the command starts.
    initial_names: OsString,
    /// A rename is also forwarded if a path contains one of these names, since it may cross a mount's boundary.
    folders: HashSet<OsString>,
    /// The devices of a private copy's overlays.
    overlays: Vec<u64>,
    waiting: HashMap<u64, Caller>,
    count: u64,
}

impl OvermountServer {
    pub fn new(launcher: Channel, events: Channel, config: &InitConfig, overlays: Vec<u64>) -> Self {
        let overlaid = config.copy.iter().flat_map(|copy| &copy.overlays).flat_map(|overlay| &overlay.folders);
        let names = overlaid.filter_map(|folder| Path::new(folder).file_name()).map(OsStr::to_owned).collect();
        let (initial_names, folders, waiting) = Default::default();
        Self { launcher, events, names, initial_names, folders, overlays, waiting, count: 0 }
    }

    /// Receives and makes the launcher's first mounts. This must precede the pivot, which hides the host's files.
    pub fn begin(&mut self, rootfs: &mut Rootfs) -> Result<(), Error> {
        let Ok(OvermountRequest::Begin { store, names, mounts, wants_reply }) = self.launcher.receive_packed() else {
            return Err(Error::Disconnected);
        };
        self.initial_names = names;
        store.iter().try_for_each(|store| rootfs.add_store(store.as_ref()))?;
        mounts.iter().try_for_each(|mount| self.mount(rootfs, mount).map(drop))?;
        if wants_reply {
            self.launcher.send(&MountReply::Mounted, None).map_err(failed("reach the launcher"))
        } else {
            Ok(())
        }
    }

    fn mount(&mut self, rootfs: &mut Rootfs, mount: &Overmount) -> Result<bool, Error> {
        let at = Path::new(&mount.at);
        self.names.extend(at.iter().map(OsStr::to_owned));
        self.folders.extend(at.file_name().map(OsStr::to_owned));
        rootfs.overmount(mount)
    }

    /// Serves the launcher and the box until the launcher is gone. It never blocks on the launcher's answer, because a
    /// signal can interrupt any call of the box that has not been received yet.
    pub fn serve(mut self, mut listener: Option<Arc<Listener>>, mut tracer: Option<Tracer>, rootfs: &Mutex<Rootfs>) {
        self.names.extend(Path::new(&self.initial_names).iter().map(OsStr::to_owned));
        listener.iter().for_each(|listener| listener.enable_sync_wakeup());
        loop {
            let watched = [Some(self.launcher.as_fd()), listener.as_ref().map(|listener| listener.as_fd())];
            let mut fds: Vec<_> =
                watched.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = poll(&mut fds, None);
            let [has_request, notified] =
                [0, 1].map(|which| fds.get(which).map_or(PollFlags::empty(), PollFd::revents));
            if !has_request.is_empty() && self.handle_request(rootfs).is_err() {
                return;
            }
            match &listener {
                Some(listener) if notified.contains(PollFlags::IN) => {
                    let Ok(call) = listener.receive() else { continue };
                    let caller = Caller { listener: listener.clone(), call };
                    tracer.iter_mut().for_each(|tracer| _ = tracer.record(&caller));
                    self.forward(caller);
                }
                // No process has the filter any more.
                _ if !notified.is_empty() => listener = None,
                _ => {}
            }
        }
    }

    fn handle_request(&mut self, rootfs: &Mutex<Rootfs>) -> io::Result<()> {
        match self.launcher.receive_packed()? {
            OvermountRequest::Begin { .. } => Ok(()),
            OvermountRequest::Mount(mount) => {
                let mounted = match self.mount(&mut rootfs.lock().unwrap_or_else(PoisonError::into_inner), &mount) {
                    Ok(true) => MountReply::Mounted,
                    Ok(false) => MountReply::Unchanged,
                    Err(error) => MountReply::Failed(error.to_string().chars().take(1000).collect()),
                };
                self.launcher.send(&mounted, None)
            }
            OvermountRequest::Answer(number, result) => {
                let answer = match result {
                    CallResult::Proceed => Ok(Response::Proceed),
                    CallResult::Done => Ok(Response::Done),
                    CallResult::Failed(errno) => Err(Errno::from_raw_os_error(errno)),
                };
                self.waiting.remove(&number).into_iter().zip([answer]).for_each(|(caller, it)| caller.answer(it));
                Ok(())
            }
        }
    }

    fn forward(&mut self, caller: Caller) {
        self.count += 1;
        let call = self.decode(&caller);
        if let Some(FileCall::Rmdir(from) | FileCall::Rename { from, .. }) = &call
            && let Some(folder) = mount_copy::overlaid(from.path.as_ref(), &self.overlays)
        {
            // An emptied overlay is unmounted, so that `rm -r` works. `EXDEV` makes `mv` copy it and then remove it.
            return caller.answer(match std::fs::read_dir(disk::path_of(&folder)).map(Iterator::count) {
                Ok(0) => unmount(disk::path_of(&folder), UnmountFlags::DETACH).map(|()| Response::Proceed),
                _ => Err(if let Some(FileCall::Rmdir(_)) = call { Errno::NOTEMPTY } else { Errno::XDEV }),
            });
        }
        match call.map(|call| self.events.send(&Event::Call(self.count, call), None)) {
            Some(Ok(())) => drop(self.waiting.insert(self.count, caller)),
            _ => caller.answer(Ok(Response::Proceed)),
        }
    }

    /// Reads the call's arguments. Returns `None` unless the call may concern a guarded path.
    fn decode(&self, caller: &Caller) -> Option<FileCall> {
        let at = |argument: usize| Some((caller.int(argument), caller.path(argument + 1).ok()?));
        #[cfg(target_arch = "x86_64")]
        let alone = |argument: usize| Some((libc::AT_FDCWD, caller.path(argument).ok()?));
        let is_named = |(_, path): &PathAt| path.file_name().is_some_and(|name| self.names.contains(name));
        let single = |argument: PathAt| is_named(&argument).then(|| locate(caller, &argument)).flatten();
        let rename = |from: PathAt, to: PathAt, flags: u32| {
            let crosses = |(_, path): &PathAt| path.iter().any(|name| self.folders.contains(name));
            let matters = [&from, &to].into_iter().any(|argument| is_named(argument) || crosses(argument));
            (matters && flags & !libc::RENAME_NOREPLACE == 0).then_some(())?;
            Some(FileCall::Rename { from: locate(caller, &from)?, to: locate(caller, &to)?, may_replace: flags == 0 })
        };
        match caller.call.number {
            libc::SYS_unlinkat if caller.int(2) & libc::AT_REMOVEDIR == 0 => single(at(0)?).map(FileCall::Unlink),
            libc::SYS_unlinkat => single(at(0)?).map(FileCall::Rmdir),
            libc::SYS_mkdirat => single(at(0)?).map(FileCall::Mkdir),
            libc::SYS_renameat => rename(at(0)?, at(2)?, 0),
            libc::SYS_renameat2 => rename(at(0)?, at(2)?, caller.int(4).cast_unsigned()),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_unlink => single(alone(0)?).map(FileCall::Unlink),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rmdir => single(alone(0)?).map(FileCall::Rmdir),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_mkdir => single(alone(0)?).map(FileCall::Mkdir),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => rename(alone(0)?, alone(1)?, 0),
            _ => None,
        }
    }
}

impl AsFd for OvermountServer {
    /// The descriptor is readable when the launcher has sent a request.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.launcher.as_fd()
    }
}

fn locate(caller: &Caller, (start, path): &PathAt) -> Option<Operand> {
    // `Path` would read `a/.` as `a`, but the kernel refuses such a call.
    let name = path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/."))?;
    let folder = caller.locate(*start, &path.parent()?.join("."), true).ok()?;
    let stat = rustix::fs::fstat(&folder).ok()?;
    let is_from_git = std::fs::read(format!("/proc/{}/comm", caller.call.thread)).is_ok_and(|name| name == b"git\n");
    let path = disk::real_path(&folder).ok()?.join(name).into();
    Some(Operand { path, folder: (stat.st_dev, stat.st_ino), is_from_git })
}
