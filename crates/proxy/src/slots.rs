//! Counts the box's connections.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Slots {
    free: Arc<Semaphore>,
    /// Each connection holds a weak copy while it may have bytes of the box's to pass on.
    sending: Arc<()>,
}

/// A connection's share of the descriptors, held for as long as it is open.
#[derive(Clone)]
pub struct Slot(Arc<(OwnedSemaphorePermit, Mutex<Option<Weak<()>>>)>);

impl Slots {
    pub fn new(most: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), sending: Arc::default() }
    }

    pub async fn take(&self) -> Option<Slot> {
        let permit = self.free.clone().acquire_owned().await.ok()?;
        Some(Slot(Arc::new((permit, Mutex::new(Some(Arc::downgrade(&self.sending)))))))
    }

    /// Returns once all that the box has sent has been passed on.
    pub async fn drained(&self) {
        // Lets the listeners take up the connections that wait.
        for _ in 0..3 {
            tokio::task::yield_now().await;
        }
        while Arc::weak_count(&self.sending) > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Slot {
    /// Says that the end of the box need not wait for this connection.
    pub fn has_sent_all(&self) {
        *self.0.1.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
