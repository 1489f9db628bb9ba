//! Implements `--trace`. Init records the path in each system call that uses one, and lets the call proceed.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use libc::c_long;
use rustix::event::{PollFd, PollFlags, poll};
use sys::{Channel, Listener, Response, disk};

use self::PathArgument::{AfterFolder, Alone};
use super::caller::Caller;
use super::seccomp::Rules;
use crate::{AccessKind, Event, PathAccess};

/// Recording stops after this many paths. A box that uses more is probably walking a whole tree.
const MAX_TRACED_PATHS: usize = 200_000;

/// The index of a call's path argument. With `AfterFolder`, the argument before it is the folder's descriptor.
#[derive(Clone, Copy)]
enum PathArgument {
    Alone(usize),
    AfterFolder(usize),
}

/// What a call does with a path.
#[derive(Clone, Copy)]
enum Operation {
    /// Opens it. The next argument holds the flags.
    Open,
    Find,
    Run,
    MakeFolder,
    Link,
    Remove,
    /// Uses it as the destination of a rename.
    Replace,
}

/// These calls proceed unchecked, so the list must not include one that the landlock backend's init has to check.
const CALLS: &[(c_long, &[(PathArgument, Operation)])] = &[
    (libc::SYS_openat, &[(AfterFolder(1), Operation::Open)]),
    (libc::SYS_newfstatat, &[(AfterFolder(1), Operation::Find)]),
    (libc::SYS_statx, &[(AfterFolder(1), Operation::Find)]),
    (libc::SYS_faccessat, &[(AfterFolder(1), Operation::Find)]),
    (libc::SYS_faccessat2, &[(AfterFolder(1), Operation::Find)]),
    (libc::SYS_chdir, &[(Alone(0), Operation::Find)]),
    (libc::SYS_execve, &[(Alone(0), Operation::Run)]),
    (libc::SYS_mkdirat, &[(AfterFolder(1), Operation::MakeFolder)]),
    (libc::SYS_linkat, &[(AfterFolder(3), Operation::Link)]),
    (libc::SYS_symlinkat, &[(AfterFolder(2), Operation::Link)]),
    (libc::SYS_unlinkat, &[(AfterFolder(1), Operation::Remove)]),
    (libc::SYS_renameat, &[(AfterFolder(1), Operation::Remove), (AfterFolder(3), Operation::Replace)]),
    (libc::SYS_renameat2, &[(AfterFolder(1), Operation::Remove), (AfterFolder(3), Operation::Replace)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, &[(Alone(0), Operation::Open)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, &[(Alone(0), Operation::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lstat, &[(Alone(0), Operation::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_access, &[(Alone(0), Operation::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, &[(Alone(0), Operation::MakeFolder)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_link, &[(Alone(1), Operation::Link)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_symlink, &[(Alone(1), Operation::Link)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, &[(Alone(0), Operation::Remove)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rmdir, &[(Alone(0), Operation::Remove)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, &[(Alone(0), Operation::Remove), (Alone(1), Operation::Replace)]),
];

pub fn calls() -> Rules {
    CALLS.iter().map(|(call, ..)| (*call, Vec::new())).collect()
}

pub struct Tracer {
    reports: Channel,
    seen: HashSet<PathAccess>,
}

impl Tracer {
    pub fn new(reports: Channel) -> Self {
        Self { reports, seen: HashSet::new() }
    }

    /// Answers calls until the box ends. Use it only if the filter sends no calls other than the traced ones.
    pub fn serve(mut self, listener: &Arc<Listener>) {
        loop {
            let mut fds = [PollFd::new(listener, PollFlags::IN)];
            if poll(&mut fds, None).is_ok() && !fds[0].revents().contains(PollFlags::IN) {
                return;
            }
            if let Ok(call) = listener.receive() {
                self.handle(&Caller { listener: listener.clone(), call });
            }
        }
    }

    /// If the call is one of [`calls`], records it, lets the kernel proceed with it, and returns true.
    pub fn handle(&mut self, caller: &Caller) -> bool {
        self.record(caller).then(|| caller.answer(Ok(Response::Proceed))).is_some()
    }

    /// Like [`Self::handle`], but does not answer the call.
    pub fn record(&mut self, caller: &Caller) -> bool {
        let Some(&(_, paths)) = CALLS.iter().find(|(call, ..)| *call == caller.call.number) else {
            return false;
        };
        for access in paths.iter().filter_map(|&(index, operation)| read(caller, index, operation)).flatten() {
            if self.seen.len() < MAX_TRACED_PATHS && self.seen.insert(access.clone()) {
                let _ = self.reports.send(&Event::PathAccessed(access), None);
            }
        }
        true
    }
}

fn read(caller: &Caller, index: PathArgument, operation: Operation) -> Option<Vec<PathAccess>> {
    let (index, folder) = match index {
        Alone(index) => (index, libc::AT_FDCWD),
        AfterFolder(index) => (index, caller.int(index - 1)),
    };
    let mut path = caller.path(index).ok().filter(|path| !path.as_os_str().is_empty())?;
    if path.is_relative() {
        path = disk::real_path(&caller.descriptor(folder).ok()?).ok()?.join(path);
    }
    let access = |path: &Path, purpose| Some(PathAccess { path: path.to_str()?.into(), purpose });
    let purpose = match operation {
        Operation::Find => AccessKind::Find,
        Operation::Run => AccessKind::Read,
        Operation::Open if caller.int(index + 1) & libc::O_ACCMODE == libc::O_RDONLY => AccessKind::Read,
        // `mkdir -p` tries each folder on the way.
        Operation::Open | Operation::MakeFolder if path.is_dir() => AccessKind::Find,
        Operation::Open | Operation::MakeFolder => AccessKind::Write,
        // The file may exist on the host and be hidden from the box.
        Operation::Remove if path.symlink_metadata().is_err() => AccessKind::Write,
        // These change the parent folder. A file that they remove counts too, since it may have a rule of its own, but
        // a symlink does not, since its target is not changed.
        Operation::Link | Operation::Remove | Operation::Replace => {
            let removes_file =
                !matches!(operation, Operation::Link) && path.symlink_metadata().is_ok_and(|it| !it.is_symlink());
            let changed = path.parent().into_iter().chain(removes_file.then_some(path.as_path()));
            return changed.map(|path| access(path, AccessKind::Write)).collect();
        }
    };
    Some(vec![access(&path, purpose)?])
}
