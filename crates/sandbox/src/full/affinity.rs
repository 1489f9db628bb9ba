//! Has the processes of a launch work side by side. A scheduler that saves power would queue a new one behind its parent.

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::{Error, failed};

/// Moves `child` off our processor. Afterwards it may run wherever we may. It must not fork meanwhile.
pub fn send_away(child: Pid) -> Result<(), Error> {
    let Ok(allowed) = sched_getaffinity(None) else { return Ok(()) };
    let (mut others, mut every) = (allowed, CpuSet::new());
    others.unset(sched_getcpu());
    if sched_setaffinity(Some(child), &others).is_err() {
        return Ok(());
    }
    // Naming only those that we have now would keep the box from any that its cgroup gets later.
    (0..CpuSet::MAX_CPU).for_each(|processor| every.set(processor));
    let free = || {
        sched_setaffinity(Some(child), &every)?;
        if sched_getaffinity(Some(child))? == allowed { Ok(()) } else { sched_setaffinity(Some(child), &allowed) }
    };
    // One that has ended has left word why.
    free()
        .or_else(|cause| if cause == Errno::SRCH { Ok(()) } else { Err(cause) })
        .map_err(failed("give the box its processors"))
}
