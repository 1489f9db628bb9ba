//! Runs a job on its own thread whenever it is woken, so that the supervisor's loop never waits for the disk.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub trait BackgroundJob: Send + 'static {
    /// Whether to pause after each run for twice as long as it took. A busy box may wake a job all the time, and the
    /// pause limits the job to a third of one core.
    const IS_THROTTLED: bool = true;

    /// Does the work once. Returns how soon to run again even without being woken, if at all.
    fn run(&mut self) -> Option<Duration>;
}

/// A job and its thread. The thread starts when the job is first woken, because most short runs never need it.
pub struct Worker<J> {
    idle: Option<J>,
    busy: Option<(mpsc::SyncSender<()>, JoinHandle<Option<J>>)>,
}

impl<J: BackgroundJob> Worker<J> {
    pub fn new(job: J) -> Self {
        Self { idle: Some(job), busy: None }
    }

    pub fn wake(&mut self) -> io::Result<()> {
        if let Some((waker, _)) = &self.busy {
            let _ = waker.try_send(());
            return Ok(());
        }
        let (waker, wakeups) = mpsc::sync_channel(1);
        // The job is handed over only once the thread exists, so that it is not lost if the thread fails to start.
        let (hand_over, handed) = mpsc::channel();
        let thread = std::thread::Builder::new().spawn(move || handed.recv().ok().map(|job| work(job, &wakeups)))?;
        let _ = self.idle.take().map(|job| hand_over.send(job));
        self.busy = Some((waker, thread));
        Ok(())
    }

    /// Waits for the job's current run to finish, and returns the job. Returns `None` if its thread has panicked.
    pub fn stop(self) -> Option<J> {
        let Some((waker, thread)) = self.busy else { return self.idle };
        drop(waker);
        thread.join().ok()?
    }
}

/// Runs `job` each time it is woken or its timer expires, until the sender of `wakeups` is dropped.
fn work<J: BackgroundJob>(mut job: J, wakeups: &mpsc::Receiver<()>) -> J {
    loop {
        let start = Instant::now();
        let mut wait = job.run().unwrap_or(Duration::MAX);
        let earliest = Instant::now() + if J::IS_THROTTLED { 2 * start.elapsed() } else { Duration::ZERO };
        loop {
            match wakeups.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return job,
                Err(RecvTimeoutError::Timeout) => break,
                Ok(()) if Instant::now() >= earliest => break,
                Ok(()) => wait = earliest.saturating_duration_since(Instant::now()),
            }
        }
    }
}
