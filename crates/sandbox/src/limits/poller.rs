//! Init's watch on the box's memory and process count, where the kernel keeps none for it.

use std::time::{Duration, Instant};

#[cfg(target_os = "macos")]
use sys::memory_and_threads;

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

    /// Looks only if it is time to.
    pub fn check(&mut self, scratch_bytes: impl FnOnce() -> u64) -> Option<LimitExceeded> {
        let start = Instant::now();
        if start < self.due {
            return None;
        }
        let scratch = self.memory.map_or(0, |_| scratch_bytes());
        // The processes are not read at one instant, so shares can add up to too much while some of them end.
        let excess = self.excess(scratch).and_then(|_| self.excess(scratch));
        // On a machine with many processes, looking takes at most a twentieth of a processor, up to a point.
        self.due = Instant::now() + (start.elapsed() * 20).clamp(INTERVAL, INTERVAL * 10);
        excess
    }

    fn excess(&self, scratch: u64) -> Option<LimitExceeded> {
        let all: Vec<_> = processes::in_box()
            .iter()
            .filter_map(|process| Some((process.pid, memory_and_threads(process.pid)?)))
            .collect();
        if self.tasks.is_some_and(|most| all.iter().map(|(_, (_, tasks))| tasks).sum::<u64>() > most) {
            return Some(LimitExceeded::Pids);
        }
        // The quick figure counts a page once for each process that shares it.
        let quick = scratch + all.iter().map(|(_, (bytes, _))| bytes).sum::<u64>();
        let exact = || scratch + all.iter().filter_map(|&(pid, _)| memory_of(pid)).sum::<u64>();
        self.memory.filter(|&most| quick > most && exact() > most).map(|_| LimitExceeded::Memory)
    }
}

/// The bytes that the calling process's descendants use.
pub fn memory_beneath() -> u64 {
    processes::in_box().iter().filter_map(|process| memory_of(process.pid)).sum()
}

/// The bytes that a process uses. On Linux, a page that several processes share is divided among them.
fn memory_of(pid: i32) -> Option<u64> {
    #[cfg(target_os = "linux")]
    if let Some(bytes) = proportional_memory(pid) {
        return Some(bytes);
    }
    Some(memory_and_threads(pid)?.0)
}
