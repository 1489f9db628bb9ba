//! Holds a box to its limits on memory, processors and processes: by a cgroup where one is to be had, and otherwise by
//! what each limit has of its own.

mod cgroup;
mod poller;

use std::num::NonZeroU32;
use std::os::fd::BorrowedFd;

use policy::Limits;
use rustix::process::{Resource, Rlimit};

use self::cgroup::Group;
pub use self::cgroup::prepare as prepare_limits;
use self::poller::UsagePoller;
pub use self::poller::memory_beneath;
use super::{Error, Kind, failed};

#[derive(Default)]
pub struct ResourceLimits {
    group: Option<Group>,
    /// What the group does not enforce.
    rest: Limits,
    /// Whether the kernel counts the box's processes apart from the user's others.
    counts_alone: bool,
    /// Which means is in force for each limit.
    pub notice: Option<String>,
}

impl ResourceLimits {
    pub fn new(limits: Limits, kind: Kind) -> Result<Self, Error> {
        let limits = Limits { timeout: None, ..limits };
        if limits == Limits::default() {
            return Ok(Self::default());
        }
        let (group, rest) = Group::new(limits).map_err(failed("set the limits of a cgroup"))?;
        let counts_alone = kind == Kind::Full && !rustix::process::geteuid().is_root();
        let describe = |(key, value): (&str, String)| {
            let means = match key {
                _ if rest.listed().iter().all(|(left, _)| *left != key) => "cgroup",
                "cpus" if kind == Kind::Seatbelt => "not enforced on macOS",
                "cpus" => "affinity",
                "pids" if counts_alone => "RLIMIT_NPROC",
                _ => "watched, so it can be exceeded for a moment",
            };
            format!("{key} {value} ({means})")
        };
        let notice = format!("limits: {}", limits.listed().into_iter().map(describe).collect::<Vec<_>>().join(", "));
        Ok(Self { group, rest, counts_alone, notice: Some(notice) })
    }

    /// What init must keep open.
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.group.as_ref().map(Group::fd)
    }

    /// In the process that is about to become the command, once it is confined. Init stays outside the limits.
    pub(super) fn apply(&self) -> Result<(), Error> {
        self.group.iter().try_for_each(Group::join).map_err(failed("join the box's cgroup"))?;
        if let Some(pids) = self.rest.pids.filter(|_| self.counts_alone) {
            // Init counts too.
            let most =
                rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(u64::from(pids.get()) + 1);
            rustix::process::setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })
                .map_err(failed("limit the processes"))?;
        }
        self.rest.cpus.map_or(Ok(()), pin)
    }

    pub(super) fn poller(&self) -> Option<UsagePoller> {
        let pids = self.rest.pids.filter(|_| !self.counts_alone).map(|pids| pids.get().into());
        UsagePoller::new(self.rest.memory.map(|size| size.0), pids)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.group.as_ref().is_some_and(Group::ran_out_of_memory)
    }
}

#[cfg(target_os = "linux")]
fn pin(cpus: NonZeroU32) -> Result<(), Error> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    use super::linux::seccomp::{self, Refusals};

    let allowed = sched_getaffinity(None).map_err(failed("count the processors"))?;
    if allowed.count() <= cpus.get() {
        return Ok(());
    }
    // From the one that we are on, so that boxes spread out.
    let (mut chosen, first) = (CpuSet::new(), sched_getcpu());
    let all = (0..CpuSet::MAX_CPU).map(|step| (first + step) % CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    all.take(cpus.get() as usize).for_each(|cpu| chosen.set(cpu));
    sched_setaffinity(None, &chosen).map_err(failed("limit the processors"))?;
    let refused = [(libc::SYS_sched_setaffinity, Vec::new())].into();
    Refusals { refused, absent: Vec::new() }.apply().map_err(seccomp::failure)
}

#[cfg(not(target_os = "linux"))]
fn pin(_: NonZeroU32) -> Result<(), Error> {
    Ok(())
}
