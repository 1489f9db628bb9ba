//! `--trace`: init notes the path of each call that looks for a file, and lets the call go on.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use libc::c_long;
use rustix::event::{PollFd, PollFlags, poll};
use sys::{Answer, Channel, Listener, disk};

use self::Place::{AfterFolder, Alone};
use super::caller::Caller;
use super::seccomp::Rules;
use crate::{AccessKind, Event, PathAccess};

/// A box that tries more paths than this is walking a tree.
const MOST_LOOKS: usize = 200_000;

/// The place of a path among a call's arguments.
#[derive(Clone, Copy)]
enum Place {
    Alone(usize),
    AfterFolder(usize),
}

/// What a call does with a path.
#[derive(Clone, Copy)]
enum Act {
    /// The flags follow the path.
    Open,
    Find,
    Run,
    MakeFolder,
    Link,
    Remove,
    /// The new name of a rename.
    Replace,
}

/// These are let through unchecked, so none may be a call that the landlock backend's init must decide.
const CALLS: &[(c_long, &[(Place, Act)])] = &[
    (libc::SYS_openat, &[(AfterFolder(1), Act::Open)]),
    (libc::SYS_newfstatat, &[(AfterFolder(1), Act::Find)]),
    (libc::SYS_statx, &[(AfterFolder(1), Act::Find)]),
    (libc::SYS_faccessat, &[(AfterFolder(1), Act::Find)]),
    (libc::SYS_faccessat2, &[(AfterFolder(1), Act::Find)]),
    (libc::SYS_chdir, &[(Alone(0), Act::Find)]),
    (libc::SYS_execve, &[(Alone(0), Act::Run)]),
    (libc::SYS_mkdirat, &[(AfterFolder(1), Act::MakeFolder)]),
    (libc::SYS_linkat, &[(AfterFolder(3), Act::Link)]),
    (libc::SYS_symlinkat, &[(AfterFolder(2), Act::Link)]),
    (libc::SYS_unlinkat, &[(AfterFolder(1), Act::Remove)]),
    (libc::SYS_renameat, &[(AfterFolder(1), Act::Remove), (AfterFolder(3), Act::Replace)]),
    (libc::SYS_renameat2, &[(AfterFolder(1), Act::Remove), (AfterFolder(3), Act::Replace)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, &[(Alone(0), Act::Open)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, &[(Alone(0), Act::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lstat, &[(Alone(0), Act::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_access, &[(Alone(0), Act::Find)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, &[(Alone(0), Act::MakeFolder)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_link, &[(Alone(1), Act::Link)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_symlink, &[(Alone(1), Act::Link)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, &[(Alone(0), Act::Remove)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rmdir, &[(Alone(0), Act::Remove)]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, &[(Alone(0), Act::Remove), (Alone(1), Act::Replace)]),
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

    /// For a filter that hands over no other calls.
    pub fn serve(mut self, listener: &Arc<Listener>) {
        loop {
            let mut fds = [PollFd::new(listener, PollFlags::IN)];
            if poll(&mut fds, None).is_ok() && !fds[0].revents().contains(PollFlags::IN) {
                return;
            }
            if let Ok(call) = listener.receive() {
                self.answers(&Caller { listener: listener.clone(), call });
            }
        }
    }

    /// Returns whether the call was one of [`calls`]. The kernel still decides it.
    pub fn answers(&mut self, caller: &Caller) -> bool {
        self.note(caller).then(|| caller.answer(Ok(Answer::Proceed))).is_some()
    }

    /// The same, but it leaves the answer to the caller.
    pub fn note(&mut self, caller: &Caller) -> bool {
        let Some(&(_, paths)) = CALLS.iter().find(|(call, ..)| *call == caller.call.number) else {
            return false;
        };
        for look in paths.iter().filter_map(|&(place, act)| read(caller, place, act)).flatten() {
            if self.seen.len() < MOST_LOOKS && self.seen.insert(look.clone()) {
                let _ = self.reports.send(&Event::Looked(look), None);
            }
        }
        true
    }
}

fn read(caller: &Caller, place: Place, act: Act) -> Option<Vec<PathAccess>> {
    let (place, folder) = match place {
        Alone(place) => (place, libc::AT_FDCWD),
        AfterFolder(place) => (place, caller.int(place - 1)),
    };
    let mut path = caller.text(place).ok().filter(|path| !path.as_os_str().is_empty())?;
    if path.is_relative() {
        path = disk::place_of(&caller.descriptor(folder).ok()?).ok()?.join(path);
    }
    let look = |path: &Path, purpose| Some(PathAccess { path: path.to_str()?.into(), purpose });
    let purpose = match act {
        Act::Find => AccessKind::Find,
        Act::Run => AccessKind::Read,
        Act::Open if caller.int(place + 1) & libc::O_ACCMODE == libc::O_RDONLY => AccessKind::Read,
        // `mkdir -p` tries each folder on the way.
        Act::Open | Act::MakeFolder if path.is_dir() => AccessKind::Find,
        Act::Open | Act::MakeFolder => AccessKind::Write,
        // It may be hidden.
        Act::Remove if path.symlink_metadata().is_err() => AccessKind::Write,
        // A name belongs to its folder, unless its file has a rule of its own. What a link leads to is not changed.
        Act::Link | Act::Remove | Act::Replace => {
            let ends_a_file = !matches!(act, Act::Link) && path.symlink_metadata().is_ok_and(|it| !it.is_symlink());
            let changed = path.parent().into_iter().chain(ends_a_file.then_some(path.as_path()));
            return changed.map(|path| look(path, AccessKind::Write)).collect();
        }
    };
    Some(vec![look(&path, purpose)?])
}
