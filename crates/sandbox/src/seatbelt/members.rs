//! Finds a box's processes by their sandbox. Ancestry would lose each one that has left its session and its parent.
//!
//! A run's profile allows one made-up Mach service, which has the run's name. Only a process under that profile may look
//! it up and yet may not look up another made-up one. No process can leave its profile.

use std::collections::HashSet;

use rustix::process::Signal;

/// A process that can't die, because it waits for a lost network drive, must not keep us here for ever.
const MAX_ROUNDS: usize = 20_000;

pub trait ProcessTable {
    /// Returns all the processes that exist at one moment.
    fn pids(&self) -> Vec<i32>;
    /// Returns `None` if the process is gone.
    fn may_look_up(&self, pid: i32, service: &str) -> Option<bool>;
    fn signal(&self, pid: i32, signal: Signal);
}

pub fn is_member(table: &impl ProcessTable, run: &str, pid: i32) -> bool {
    table.may_look_up(pid, run) == Some(true) && table.may_look_up(pid, &format!("{run}.control")) == Some(false)
}

/// Signals the box in rounds, until a list has no process that is new. So one that forks and exits can't slip through.
/// With SIGKILL, it returns once they have all died.
pub fn signal_all(table: &impl ProcessTable, run: &str, signal: Signal) {
    let mut done = HashSet::new();
    for _ in 0..MAX_ROUNDS {
        let new: Vec<i32> = table.pids().into_iter().filter(|pid| !done.contains(pid)).collect();
        if new.is_empty() {
            return;
        }
        for pid in new {
            let is_member = is_member(table, run, pid);
            is_member.then(|| table.signal(pid, signal));
            done.extend((!is_member || signal != Signal::KILL).then_some(pid));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::collections::BTreeMap;

    use super::*;

    /// The services that each process's sandbox allows. `*` stands for a process that has none.
    struct Fake {
        processes: RefCell<BTreeMap<i32, &'static str>>,
        /// How many more times the newest process forks and exits, just after it has been listed.
        hops: Cell<u32>,
        signalled: RefCell<Vec<i32>>,
    }

    impl ProcessTable for Fake {
        fn pids(&self) -> Vec<i32> {
            let mut processes = self.processes.borrow_mut();
            let listed = processes.keys().copied().collect();
            if self.hops.replace(self.hops.get().saturating_sub(1)) > 0 {
                let (pid, allowed) = processes.pop_last().unwrap();
                processes.insert(pid + 1, allowed);
            }
            listed
        }

        fn may_look_up(&self, pid: i32, service: &str) -> Option<bool> {
            self.processes.borrow().get(&pid).map(|allowed| ["*", service].contains(allowed))
        }

        fn signal(&self, pid: i32, signal: Signal) {
            self.signalled.borrow_mut().push(pid);
            self.processes.borrow_mut().retain(|&other, _| other != pid || signal != Signal::KILL);
        }
    }

    fn signalled(hops: u32, signal: Signal) -> Vec<i32> {
        let processes = [(1, "*"), (2, "ours"), (3, "another box's"), (4, "an app's"), (5, "ours")];
        let table =
            Fake { processes: RefCell::new(processes.into()), hops: hops.into(), signalled: RefCell::default() };
        signal_all(&table, "ours", signal);
        table.signalled.take()
    }

    #[test]
    fn the_boxs_processes_are_signalled_once_and_no_others() {
        for signal in [Signal::KILL, Signal::STOP] {
            assert_eq!(signalled(0, signal), [2, 5]);
        }
    }

    #[test]
    fn an_orphan_that_keeps_forking_and_exiting_is_followed() {
        assert_eq!(signalled(100, Signal::KILL), [2, 105]);
    }
}
