//! A limit on the bytes that are in flight, however many callers there are.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that can be reserved. Clones share the same budget.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Semaphore>);

/// A part of a budget. What is left of it returns when it is dropped.
#[derive(Debug)]
pub struct Reservation(OwnedSemaphorePermit);

struct Charged {
    bytes: Bytes,
    _part: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Budget {
    /// No reservation may be larger than `bytes`, or than 4 GiB.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes)))
    }

    /// The bytes that are not reserved.
    pub fn free_bytes(&self) -> usize {
        self.0.available_permits()
    }

    /// Waits until `bytes` are free. Callers are served in the order in which they asked.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        Reservation(
            Arc::clone(&self.0).acquire_many_owned(bytes as u32).await.expect("a budget is never closed"),
        )
    }

    /// `None` if there is no room now.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        Arc::clone(&self.0).try_acquire_many_owned(bytes.try_into().ok()?).ok().map(Reservation)
    }
}

impl Reservation {
    /// Gives back all but `bytes`.
    #[must_use]
    pub fn shrink_to(mut self, bytes: usize) -> Self {
        drop(self.0.split(self.0.num_permits().saturating_sub(bytes)));
        self
    }

    /// Moves as much of this reservation as `bytes` take into the returned bytes. That part goes back to the budget
    /// when their last copy is dropped.
    pub fn charge(&mut self, bytes: Bytes) -> Bytes {
        let part = self.0.split(bytes.len().min(self.0.num_permits()));
        Bytes::from_owner(Charged { bytes, _part: part })
    }
}
