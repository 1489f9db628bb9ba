//! Polls the box's memory use and number of processes, for the limits that the kernel does not enforce.

use std::time::{Duration, Instant};

#[cfg(target_os = "macos")]
use sys::memory_and_threads;

use crate::init::InitHooks;
#[cfg(target_os = "linux")]
use crate::linux::proc_files::{memory_and_threads, proportional_memory};
use crate::{LimitExceeded, processes};

const INTERVAL: Duration = Duration::from_millis(50);

pub struct UsagePoller {
    memory: Option<u64>,
    tasks: Option<u64>,
    due: Instant,
}

impl UsagePoller {
    pub fn new(memory: Option<u64>, tasks: Option<u64>) -> Option<Self> {
        memory.or(tasks).map(|_| Self { memory, tasks, due: Instant::now() + INTERVAL })
    }

    pub fn due_in(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    /// Returns the limit that the box exceeds, if any. It measures nothing until the next poll is due.
    pub fn check(&mut self, hooks: &impl InitHooks) -> Option<LimitExceeded> {
        let start = Instant::now();
        if start < self.due {
            return None;
        }
        let scratch = self.memory.map_or(0, |_| hooks.temp_bytes());
        // The scan is not atomic, and shared pages can count twice while processes exit. So a second scan must agree.
        let exceeded_limit = self.exceeded_limit(hooks, scratch).and_then(|_| self.exceeded_limit(hooks, scratch));
        // With many processes, the interval grows up to tenfold, to keep polling under a twentieth of one CPU.
        self.due = Instant::now() + (start.elapsed() * 20).clamp(INTERVAL, INTERVAL * 10);
        exceeded_limit
    }

    fn exceeded_limit(&self, hooks: &impl InitHooks, scratch: u64) -> Option<LimitExceeded> {
        let all: Vec<_> = hooks.pids().into_iter().filter_map(|pid| Some((pid, memory_and_threads(pid)?))).collect();
        if self.tasks.is_some_and(|most| all.iter().map(|(_, (_, tasks))| tasks).sum::<u64>() > most) {
            return Some(LimitExceeded::Pids);
        }
        // The quick figure is too high, since it counts a shared page for each process. The exact one is slow to read.
        let quick = scratch + all.iter().map(|(_, (bytes, _))| bytes).sum::<u64>();
        let exact = || scratch + all.iter().filter_map(|&(pid, _)| memory_of(pid)).sum::<u64>();
        self.memory.filter(|&most| quick > most && exact() > most).map(|_| LimitExceeded::Memory)
    }
}

/// Returns the memory that the calling process's descendants use, in bytes.
pub fn memory_beneath() -> u64 {
    processes::in_box().iter().filter_map(|process| memory_of(process.pid)).sum()
}

/// Returns the bytes that a process uses. On Linux, a shared page is divided among the processes that map it.
fn memory_of(pid: i32) -> Option<u64> {
    #[cfg(target_os = "linux")]
    if let Some(bytes) = proportional_memory(pid) {
        return Some(bytes);
    }
    Some(memory_and_threads(pid)?.0)
}
