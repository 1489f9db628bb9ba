//! Limits the number of open connections, and tracks which of them still have bytes from the box to deliver.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A pool with one slot for each connection that may be open.
#[derive(Clone)]
pub struct ConnectionPool {
    free: Arc<Semaphore>,
    /// A connection holds a weak reference to this while it may have bytes to deliver, so the weak count counts those.
    sending: Arc<()>,
}

/// A connection holds its slot for as long as it is open.
#[derive(Clone)]
pub struct ConnectionPermit(Arc<(OwnedSemaphorePermit, Mutex<Option<Weak<()>>>)>);

impl ConnectionPool {
    pub fn new(max_connections: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(max_connections)), sending: Arc::default() }
    }

    pub async fn take(&self) -> Option<ConnectionPermit> {
        let permit = self.free.clone().acquire_owned().await.ok()?;
        Some(ConnectionPermit(Arc::new((permit, Mutex::new(Some(Arc::downgrade(&self.sending)))))))
    }

    /// Waits until everything that the box has sent has been delivered.
    pub async fn drained(&self) {
        // Give the listeners a chance to accept the connections that are still queued.
        for _ in 0..3 {
            tokio::task::yield_now().await;
        }
        while Arc::weak_count(&self.sending) > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl ConnectionPermit {
    /// Marks this connection as one that [`ConnectionPool::drained`] need not wait for.
    pub fn has_sent_all(&self) {
        *self.0.1.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
