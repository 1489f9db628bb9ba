//! Limits the number of open connections, ends those that their clients have abandoned, and tracks which still have
//! bytes from the box to deliver.
//!
//! A client that has closed its socket looks just like one that has only finished sending, and still waits for a reply.
//! So such a connection stays until keepalive probes show that the socket is gone, or until its slot is needed.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::launcher::Launcher;
use crate::messages::Report;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A connection that is younger than this keeps its slot, and a new one waits this long for a slot between sweeps.
const GRACE: Duration = Duration::from_secs(1);

/// A pool with one slot for each connection that may be open.
#[derive(Clone)]
pub struct ConnectionPool(Arc<Pool>);

struct Pool {
    size: usize,
    free: Arc<Semaphore>,
    slots: Mutex<Vec<Weak<Slot>>>,
    launcher: Arc<Launcher>,
}

/// A connection holds its slot for as long as it is open.
#[derive(Clone)]
pub struct ConnectionPermit(Arc<Slot>);

struct Slot {
    /// A second descriptor of the client's socket. It is never read.
    client: TcpStream,
    opened: Instant,
    has_sent_all: AtomicBool,
    is_ended: watch::Sender<bool>,
    _permit: OwnedSemaphorePermit,
}

impl ConnectionPool {
    pub fn new(size: usize, launcher: Arc<Launcher>) -> Self {
        let pool =
            Self(Arc::new(Pool { size, free: Arc::new(Semaphore::new(size)), slots: Mutex::default(), launcher }));
        let swept = pool.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                swept.end_where(Slot::is_abandoned);
            }
        });
        pool
    }

    /// Waits for a free slot.
    pub async fn take(&self, client: &impl AsFd) -> io::Result<ConnectionPermit> {
        let Pool { size, free, launcher, .. } = &*self.0;
        let permit = loop {
            if let Ok(permit) = tokio::time::timeout(GRACE, free.clone().acquire_owned()).await {
                break permit.map_err(io::Error::other)?;
            }
            let outcome = match self.end_where(|slot| slot.is_half_closed() || slot.is_abandoned()) {
                0 => "new ones wait until one ends",
                _ => "ended those that the box had closed while their hosts had not",
            };
            launcher.report(&Report::Notice(format!("the box has {size} connections, which is the most; {outcome}")));
        };
        let (client, opened) = (client.as_fd().try_clone_to_owned()?.into(), Instant::now());
        let is_ended = watch::Sender::new(false);
        let slot = Arc::new(Slot { client, opened, has_sent_all: false.into(), is_ended, _permit: permit });
        let mut slots = self.slots();
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push(Arc::downgrade(&slot));
        Ok(ConnectionPermit(slot))
    }

    /// Waits until everything that the box has sent has been delivered.
    pub async fn drained(&self) {
        // Give the listeners a chance to accept the connections that are still queued.
        for _ in 0..3 {
            tokio::task::yield_now().await;
        }
        while self.slots().iter().filter_map(Weak::upgrade).any(|slot| !slot.has_sent_all.load(Relaxed)) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Returns how many connections it has ended.
    fn end_where(&self, is_due: impl Fn(&Slot) -> bool) -> usize {
        let mut slots = self.slots();
        slots.retain(|slot| slot.strong_count() > 0);
        let due = slots.iter().filter_map(Weak::upgrade).filter(|slot| slot.opened.elapsed() >= GRACE && is_due(slot));
        due.filter(|slot| !slot.is_ended.send_replace(true)).count()
    }

    fn slots(&self) -> MutexGuard<'_, Vec<Weak<Slot>>> {
        self.0.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Slot {
    fn is_half_closed(&self) -> bool {
        #[cfg(target_os = "linux")]
        let (asked, hung_up) = (PollFlags::RDHUP, PollFlags::RDHUP);
        #[cfg(not(target_os = "linux"))]
        let (asked, hung_up) = (PollFlags::IN, PollFlags::HUP);
        let mut fds = [PollFd::new(&self.client, asked)];
        poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(hung_up)
    }

    /// Whether the client's socket is gone. This also turns the probes on, which short connections never need.
    fn is_abandoned(&self) -> bool {
        if sockopt::socket_keepalive(&self.client) == Ok(false) {
            let _ = sockopt::set_tcp_keepidle(&self.client, SWEEP_INTERVAL);
            let _ = sockopt::set_socket_keepalive(&self.client, true);
        }
        // A socket that both sides have closed in good order has no peer either, but may hold bytes to deliver.
        self.client.peer_addr().is_err()
            && (self.has_sent_all.load(Relaxed) || self.client.take_error().is_ok_and(|error| error.is_some()))
    }
}

impl ConnectionPermit {
    /// Runs a part of the connection's work in a task, which holds the slot and is cancelled if the pool ends it.
    pub fn spawn(&self, work: impl Future + Send + 'static) {
        let slot = self.0.clone();
        tokio::spawn(async move {
            let mut is_ended = slot.is_ended.subscribe();
            tokio::select! {
                biased;
                _ = work => {}
                // The client must not take a truncated reply for a complete one.
                _ = is_ended.wait_for(|is_ended| *is_ended) => crate::relay::reset_on_close(&slot.client),
            }
        });
    }

    /// Marks this connection as one that [`ConnectionPool::drained`] need not wait for.
    pub fn has_sent_all(&self) {
        self.0.has_sent_all.store(true, Relaxed);
    }
}
