//! Limits a box's memory, CPUs and processes. It uses a cgroup if it can create one. Otherwise it falls back on CPU
//! affinity, `RLIMIT_NPROC` and polling.

mod cgroup;
mod poller;

use std::os::fd::BorrowedFd;

use policy::Limits;
use rustix::process::{Resource, Rlimit};

use self::cgroup::Cgroup;
pub use self::cgroup::prepare as prepare_limits;
use self::poller::UsagePoller;
pub use self::poller::memory_beneath;
use super::{Error, Kind, failed};

#[derive(Default)]
pub struct ResourceLimits {
    group: Option<Cgroup>,
    /// The limits that the cgroup does not enforce.
    remaining: Limits,
    /// Whether `RLIMIT_NPROC` works. It needs a user namespace, to count only the box's processes, and ignores root.
    uses_nproc: bool,
    /// A message that says how each limit is enforced.
    pub notice: Option<String>,
}

impl ResourceLimits {
    pub fn new(limits: Limits, kind: Kind) -> Result<Self, Error> {
        let limits = Limits { timeout: None, ..limits };
        if limits == Limits::default() {
            return Ok(Self::default());
        }
        let (group, remaining) = Cgroup::new(limits).map_err(failed("set the limits of a cgroup"))?;
        let uses_nproc = kind == Kind::Full && !rustix::process::geteuid().is_root();
        let describe = |(key, value): (&str, String)| {
            let means = match key {
                _ if remaining.listed().iter().all(|(left, _)| *left != key) => "cgroup",
                "cpus" if kind == Kind::Seatbelt => "not enforced on macOS",
                "cpus" if value.contains('.') => "affinity, so rounded up",
                "cpus" => "affinity",
                "pids" if uses_nproc => "RLIMIT_NPROC",
                _ => "watched, so it can be exceeded for a moment",
            };
            format!("{key} {value} ({means})")
        };
        let notice = format!("limits: {}", limits.listed().into_iter().map(describe).collect::<Vec<_>>().join(", "));
        Ok(Self { group, remaining, uses_nproc, notice: Some(notice) })
    }

    /// Returns the cgroup's descriptor, which init must keep open.
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.group.as_ref().map(Cgroup::fd)
    }

    /// Applies the limits to the command's process, after it is confined. Init stays outside the limits.
    pub(super) fn apply(&self) -> Result<(), Error> {
        self.group.iter().try_for_each(Cgroup::join).map_err(failed("join the box's cgroup"))?;
        if let Some(pids) = self.remaining.pids.filter(|_| self.uses_nproc) {
            // The kernel counts init too, so the limit is one higher.
            let most =
                rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(u64::from(pids.get()) + 1);
            rustix::process::setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })
                .map_err(failed("limit the processes"))?;
        }
        self.remaining.cpus.map_or(Ok(()), |cpus| set_affinity(cpus.get().ceil() as u32))
    }

    pub(super) fn poller(&self) -> Option<UsagePoller> {
        let pids = self.remaining.pids.filter(|_| !self.uses_nproc).map(|pids| pids.get().into());
        UsagePoller::new(self.remaining.memory.map(|size| size.0), pids)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.group.as_ref().is_some_and(Cgroup::ran_out_of_memory)
    }
}

#[cfg(target_os = "linux")]
fn set_affinity(cpus: u32) -> Result<(), Error> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    use super::linux::seccomp::{self, Denylist};

    let allowed = sched_getaffinity(None).map_err(failed("count the processors"))?;
    if allowed.count() <= cpus {
        return Ok(());
    }
    // The choice starts at the current CPU, so that different boxes tend to get different CPUs.
    let (mut chosen, first) = (CpuSet::new(), sched_getcpu());
    let all = (0..CpuSet::MAX_CPU).map(|step| (first + step) % CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    all.take(cpus as usize).for_each(|cpu| chosen.set(cpu));
    sched_setaffinity(None, &chosen).map_err(failed("limit the processors"))?;
    let refused = [(libc::SYS_sched_setaffinity, Vec::new())].into();
    Denylist { refused, absent: Vec::new() }.apply().map_err(seccomp::failure)
}

#[cfg(not(target_os = "linux"))]
fn set_affinity(_: u32) -> Result<(), Error> {
    Ok(())
}
