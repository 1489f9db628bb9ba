//! Finds and signals the processes of a box. This does not rely on a pid namespace.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};

#[derive(Clone, Copy)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The start time in clock ticks. It is always 0 on macOS.
    started: u64,
}

#[cfg(target_os = "linux")]
impl Process {
    /// Looks up a process or a thread by its id.
    pub fn of(pid: i32) -> Option<Self> {
        let stat: procfs_core::process::Stat = procfs_core::FromRead::from_file(format!("/proc/{pid}/stat")).ok()?;
        Some(Self { pid, parent: stat.ppid, group: stat.pgrp, session: stat.session, started: stat.starttime })
    }

    fn all() -> Vec<Self> {
        let entries = sys::disk::list("/proc".as_ref()).unwrap_or_default();
        // The newest are read first, because they are the most likely to fork or exit during the scan.
        entries.iter().rev().filter_map(|(name, _)| Self::of(name.to_str()?.parse().ok()?)).collect()
    }

    /// Whether it descends from the calling process.
    pub fn is_in_box(self) -> bool {
        std::iter::successors(Some(self), |process| Self::of(process.parent)).any(|process| process.parent == own_pid())
    }
}

#[cfg(target_os = "macos")]
impl Process {
    fn all() -> Vec<Self> {
        let describe = |pid| {
            let (parent, group) = sys::parent_and_group(pid)?;
            let session = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(pid))).ok()?.as_raw();
            Some(Self { pid, parent, group, session, started: 0 })
        };
        sys::all_processes().into_iter().filter_map(describe).collect()
    }
}

pub fn own_pid() -> i32 {
    std::process::id().cast_signed()
}

/// Returns the caller's descendants and the other members of the session that it leads. For init on Linux, which adopts
/// orphans, that is the whole box.
pub fn in_box() -> Vec<Process> {
    let init = own_pid();
    descendants(|process| process.parent == init || (process.session == init && process.pid != init))
}

/// Signals the box from init. Whole process groups are signalled, which also catches a process that is forking.
pub fn signal_box(signal: Signal) {
    signal_each(&in_box(), signal);
}

/// Kills the rest of the box after `init` was killed, and before it is reaped. On Linux the launcher has adopted those
/// processes. It may also have children from before it executed ralph-box, and must leave them alone.
pub fn end_orphans(init: Pid) {
    let init = init.as_raw_nonzero().get();
    let init_started =
        Process::all().iter().find(|process| process.pid == init).map_or(u64::MAX, |process| process.started);
    let Ok(session) = nix::unistd::getsid(None).map(nix::unistd::Pid::as_raw) else { return };
    let is_adopted = |process: &Process| {
        process.parent == own_pid()
            && process.session != session
            && (process.started, process.pid) > (init_started, init)
    };
    loop {
        let orphans = descendants(|process| process.session == init || is_adopted(process));
        if orphans.is_empty() {
            return;
        }
        signal_each(&orphans, Signal::KILL);
        std::thread::sleep(Duration::from_millis(1));
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
}

fn signal_each(processes: &[Process], signal: Signal) {
    // Group 1 would be passed to `kill` as -1, which means every process of the user.
    let groups: HashSet<i32> =
        processes.iter().map(|process| process.group).filter(|&group| group > 1 && group != own_pid()).collect();
    for group in groups.iter().copied().filter_map(Pid::from_raw) {
        let _ = rustix::process::kill_process_group(group, signal);
    }
    for pid in processes
        .iter()
        .filter(|process| !groups.contains(&process.group))
        .filter_map(|process| Pid::from_raw(process.pid))
    {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Returns the processes for which `is_top` is true, and all their descendants.
fn descendants(is_top: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, others): (Vec<Process>, Vec<Process>) = Process::all().into_iter().partition(is_top);
    let mut children: HashMap<i32, Vec<Process>> = HashMap::new();
    others.into_iter().for_each(|process| children.entry(process.parent).or_default().push(process));
    let mut next = 0;
    while let Some(process) = found.get(next).copied() {
        found.extend(children.remove(&process.pid).unwrap_or_default());
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg(target_os = "linux")]
    fn a_process_cannot_hide_behind_its_name() {
        rustix::thread::set_name(c"\xff) S 1 1 1\n(").unwrap();
        let thread = super::Process::of(rustix::thread::gettid().as_raw_nonzero().get()).unwrap();
        assert_eq!(thread.parent, nix::unistd::getppid().as_raw());
    }
}
