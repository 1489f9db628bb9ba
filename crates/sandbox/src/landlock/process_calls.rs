//! Checks the calls that act on another process. The target is passed by value, so the box can't change it afterwards.

use libc::c_long;
use rustix::io::Errno;
use sys::Response;

use crate::linux::caller::Caller;
use crate::processes::{self, Process};

/// These signal the process or thread in their first argument.
pub const SIGNAL_CALLS: [c_long; 4] =
    [libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo, libc::SYS_rt_tgsigqueueinfo];

/// These could starve the process in their first argument, or kill it with a limit. With 0 they act on the caller.
pub const SCHEDULING_CALLS: [c_long; 5] = [
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setattr,
];

/// Lets the call proceed only if its target belongs to the box.
pub fn check(caller: &Caller) -> Result<Response, Errno> {
    /// `ioprio_set` counts its kinds of target from 1, and `setpriority` from 0.
    const PROCESS: i32 = 0;
    const GROUP: i32 = 1;
    let by_kind = |kind| match (kind, caller.int(1)) {
        (PROCESS, id @ 0..) => Ok(id),
        (GROUP, id @ (0 | 2..)) => Ok(-id),
        _ => Err(Errno::PERM),
    };
    let target = match caller.call.number {
        libc::SYS_fcntl => caller.int(2),
        libc::SYS_setpriority => by_kind(caller.int(0))?,
        libc::SYS_ioprio_set => by_kind(caller.int(0).saturating_sub(1))?,
        _ => caller.int(0),
    };
    match target {
        // This is the caller or its group. A group never spans sessions, and the box shares none with the host.
        0 => Ok(Response::Proceed),
        1.. if Process::of(target).ok_or(Errno::SRCH)?.is_in_box() => Ok(Response::Proceed),
        -1 => Err(Errno::PERM),
        ..0 if processes::in_box().iter().any(|process| -process.group == target) => Ok(Response::Proceed),
        ..0 => Err(Errno::SRCH),
        _ => Err(Errno::PERM),
    }
}
