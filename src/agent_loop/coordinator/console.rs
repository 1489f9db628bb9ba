//! The loop's standard output and standard error. Nothing here blocks, so a reader that has stalled can't keep the loop
//! from enforcing its budget or from answering `ralph-box stop`.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::agent_loop::wait::{self, Watched, writable};
use crate::report::printable;

/// With this much waiting, the workers' output is left in their pipes, and so they wait too.
const MAX_PENDING_BYTES: usize = 256 << 10;
/// A reader that takes nothing for this long has stalled.
const STALL_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Output,
    Error,
}

#[derive(Default)]
pub struct Console {
    pending: VecDeque<(Stream, VecDeque<u8>)>,
    /// Since when the text that is pending has not moved.
    waiting_since: Option<Instant>,
    is_leaving_out: bool,
}

impl Stream {
    fn fd(self) -> BorrowedFd<'static> {
        if self == Self::Output { rustix::stdio::stdout() } else { rustix::stdio::stderr() }
    }
}

impl Console {
    /// `line` must already be safe to show.
    pub fn push(&mut self, stream: Stream, line: &str) {
        self.is_leaving_out = false;
        self.waiting_since.get_or_insert_with(Instant::now);
        if self.pending.back().is_none_or(|(last, _)| *last != stream) {
            self.pending.push_back((stream, VecDeque::new()));
        }
        if let Some((_, bytes)) = self.pending.back_mut() {
            bytes.extend(line.as_bytes());
            bytes.push_back(b'\n');
        }
    }

    /// Adds one of ralph-box's own messages.
    pub fn say(&mut self, message: &str) {
        self.push(Stream::Error, &format!("ralph-box: {}", printable(message)));
    }

    /// Notes that a line is dropped.
    pub fn leave_out(&mut self) {
        if !self.is_leaving_out {
            self.say("some output is left out here, since nothing was reading it; to see it: ralph-box log");
        }
        self.is_leaving_out = true;
    }

    pub fn has_stalled(&self) -> bool {
        self.waiting_since.is_some_and(|time| time.elapsed() > STALL_TIME)
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.pending.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_PENDING_BYTES
    }

    pub fn watched(&self) -> Watched<'static> {
        writable(self.pending.front().map(|(stream, _)| stream.fd()))
    }

    /// Writes as much as the readers take now. Text for a stream that is closed is dropped, and the loop goes on.
    pub fn write_some(&mut self) {
        while !self.is_empty() && wait::ready(&[self.watched()], Some(Duration::ZERO)).is_ok_and(|ready| ready[0]) {
            let Some((stream, bytes)) = self.pending.front_mut() else { return };
            // A pipe that is ready takes this much without blocking.
            let (start, _) = bytes.as_slices();
            match rustix::io::write(stream.fd(), &start[..start.len().min(libc::PIPE_BUF)]) {
                Ok(written) => drop(bytes.drain(..written)),
                Err(Errno::INTR | Errno::AGAIN) => return,
                Err(_) => bytes.clear(),
            }
            self.pending.pop_front_if(|(_, bytes)| bytes.is_empty());
            self.waiting_since = self.pending.front().map(|_| Instant::now());
        }
    }
}
