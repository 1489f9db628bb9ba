//! `--trace`: init notes the path of each call that looks for a file, and lets the call go on.

use std::collections::HashSet;
use std::sync::Arc;

use libc::c_long;
use rustix::event::{PollFd, PollFlags, poll};

use super::caller::{Caller, place_of};
use super::seccomp::Rules;
use crate::backend::channel::Channel;
use crate::backend::{Event, Look, Purpose};
use crate::sys::{Answer, Listener};

/// A box that tries more paths than this is walking a tree.
const MOST_LOOKS: usize = 200_000;

/// Each call, whether its path comes after a folder, and what it does. `None` leaves that to the open's flags.
const CALLS: &[(c_long, bool, Option<Purpose>)] = &[
    (libc::SYS_openat, true, None),
    (libc::SYS_newfstatat, true, Some(Purpose::Find)),
    (libc::SYS_statx, true, Some(Purpose::Find)),
    (libc::SYS_faccessat, true, Some(Purpose::Find)),
    (libc::SYS_faccessat2, true, Some(Purpose::Find)),
    (libc::SYS_chdir, false, Some(Purpose::Find)),
    (libc::SYS_mkdirat, true, Some(Purpose::Write)),
    (libc::SYS_unlinkat, true, Some(Purpose::Write)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, false, Some(Purpose::Write)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, false, Some(Purpose::Write)),
    (libc::SYS_execve, false, Some(Purpose::Read)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, false, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_stat, false, Some(Purpose::Find)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lstat, false, Some(Purpose::Find)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_access, false, Some(Purpose::Find)),
];

pub fn calls() -> Rules {
    CALLS.iter().map(|(call, ..)| (*call, Vec::new())).collect()
}

pub struct Tracer {
    reports: Channel,
    seen: HashSet<Look>,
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
        let Some(&(_, has_folder, purpose)) = CALLS.iter().find(|(call, ..)| *call == caller.call.number) else {
            return false;
        };
        if let Some(look) = read(caller, has_folder, purpose)
            && self.seen.len() < MOST_LOOKS
            && self.seen.insert(look.clone())
        {
            let _ = self.reports.send(&Event::Looked(look), None);
        }
        caller.answer(Ok(Answer::Proceed));
        true
    }
}

fn read(caller: &Caller, has_folder: bool, purpose: Option<Purpose>) -> Option<Look> {
    let place = usize::from(has_folder);
    let mut path = caller.text(place).ok().filter(|path| !path.as_os_str().is_empty())?;
    if path.is_relative() {
        let folder = caller.descriptor(if has_folder { caller.int(0) } else { libc::AT_FDCWD }).ok()?;
        path = place_of(&folder).ok()?.join(path);
    }
    let writes = caller.int(place + 1) & libc::O_ACCMODE != libc::O_RDONLY;
    let purpose = purpose.unwrap_or(if writes { Purpose::Write } else { Purpose::Read });
    // `mkdir -p` tries each folder on the way.
    let is_there = || std::fs::metadata(&path).is_ok_and(|found| found.is_dir());
    let purpose = if purpose == Purpose::Write && is_there() { Purpose::Find } else { purpose };
    Some(Look { path: path.into_os_string().into_string().ok()?, purpose })
}
