//! Makes init run in parallel with the launcher. A power-saving scheduler would queue it on its parent's CPU.

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::{Error, failed};

/// Moves `child` to another CPU, and then restores its affinity.
pub fn move_to_other_cpu(child: Pid) -> Result<(), Error> {
    let Ok(allowed) = sched_getaffinity(None) else { return Ok(()) };
    let (mut others, mut every) = (allowed, CpuSet::new());
    others.unset(sched_getcpu());
    if sched_setaffinity(Some(child), &others).is_err() {
        return Ok(());
    }
    // All CPUs are set, because a mask of only the current ones would exclude any that the cgroup gains later.
    (0..CpuSet::MAX_CPU).for_each(|processor| every.set(processor));
    let restore = || {
        sched_setaffinity(Some(child), &every)?;
        if sched_getaffinity(Some(child))? == allowed { Ok(()) } else { sched_setaffinity(Some(child), &allowed) }
    };
    // If the child has exited, it has already reported why.
    restore()
        .or_else(|cause| if cause == Errno::SRCH { Ok(()) } else { Err(cause) })
        .map_err(failed("restore the box's CPU affinity"))
}

/// For a child that init may have forked before its affinity was restored. Call it once the launcher has sent the plan.
pub fn take_from_init() -> Result<(), Error> {
    match (sched_getaffinity(Some(Pid::INIT)), sched_getaffinity(None)) {
        (Ok(of_init), Ok(own)) if of_init != own => {
            sched_setaffinity(None, &of_init).map_err(failed("restore the box's CPU affinity"))
        }
        _ => Ok(()),
    }
}
