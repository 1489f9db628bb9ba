//! Calls that act on another process. Their target is a number, which the caller can't change once it is checked.

use libc::c_long;
use rustix::io::Errno;
use sys::Answer;

use crate::linux::caller::Caller;
use crate::processes::{self, Process};

/// These signal the process or thread in their first argument.
pub const SENDING: [c_long; 4] =
    [libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo, libc::SYS_rt_tgsigqueueinfo];

/// These could starve it, or end it by a limit. With 0 they act on the caller.
pub const ADJUSTING: [c_long; 5] = [
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setattr,
];

pub fn check(caller: &Caller) -> Result<Answer, Errno> {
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
        // The caller or its group. A group never spans sessions, and the box's sessions are its own.
        0 => Ok(Answer::Proceed),
        1.. if Process::of(target).ok_or(Errno::SRCH)?.is_inside() => Ok(Answer::Proceed),
        -1 => Err(Errno::PERM),
        ..0 if processes::in_box().iter().any(|process| -process.group == target) => Ok(Answer::Proceed),
        ..0 => Err(Errno::SRCH),
        _ => Err(Errno::PERM),
    }
}
