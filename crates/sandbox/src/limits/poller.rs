//! Init's watch on the box's memory and process count, where the kernel keeps none for it.

use std::time::{Duration, Instant};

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
        let all: Vec<_> =
            processes::in_box().iter().filter_map(|process| Some((process.pid, usage(process.pid)?))).collect();
        if self.tasks.is_some_and(|most| all.iter().map(|(_, (_, tasks))| tasks).sum::<u64>() > most) {
            return Some(LimitExceeded::Pids);
        }
        // The quick figure counts a page once for each process that shares it.
        let quick = scratch + all.iter().map(|(_, (bytes, _))| bytes).sum::<u64>();
        let exact =
            || scratch + all.iter().filter_map(|&(pid, _)| share(pid).or_else(|| Some(usage(pid)?.0))).sum::<u64>();
        self.memory.filter(|&most| quick > most && exact() > most).map(|_| LimitExceeded::Memory)
    }
}

/// The bytes that the calling process's descendants use.
pub fn memory_beneath() -> u64 {
    processes::in_box().iter().filter_map(|process| share(process.pid).or_else(|| Some(usage(process.pid)?.0))).sum()
}

/// A process's bytes that no file backs, and its threads.
#[cfg(target_os = "linux")]
fn usage(pid: i32) -> Option<(u64, u64)> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let bytes = |status: &[u8]| Some(sum(status, &["RssAnon", "RssShmem", "VmSwap"])? << 10);
    // Once its first thread has ended, only the others show its memory.
    let by_thread = || {
        let threads = sys::disk::list(format!("/proc/{pid}/task").as_ref()).ok()?;
        threads
            .iter()
            .find_map(|(id, _)| bytes(&std::fs::read(format!("/proc/{pid}/task/{}/status", id.display())).ok()?))
    };
    Some((bytes(&status).or_else(by_thread).unwrap_or(0), sum(&status, &["Threads"])?))
}

/// Its share of those bytes.
fn share(pid: i32) -> Option<u64> {
    Some(sum(&std::fs::read(format!("/proc/{pid}/smaps_rollup")).ok()?, &["Pss_Anon", "Pss_Shmem", "SwapPss"])? << 10)
}

fn sum(table: &[u8], names: &[&str]) -> Option<u64> {
    let table = String::from_utf8_lossy(table);
    let value = |name: &&str| {
        table
            .split('\n')
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse::<u64>().ok())
    };
    names.iter().map(value).sum()
}

#[cfg(target_os = "macos")]
use sys::memory_and_threads as usage;
