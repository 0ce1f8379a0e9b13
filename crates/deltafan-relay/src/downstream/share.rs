//! Each child's share of its parent.
//!
//! The parent reads a child's next message only when that child has room in its share. So a busy child waits for its
//! own earlier messages, and a sibling's message finds only a few of those ahead of it.

use std::sync::Arc;

use deltafan_link::{Up, quic::Message};
use prometheus::IntGauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How many of one child's messages are worked on at once. It is well under the number of jobs that the parent runs.
const MESSAGES_IN_WORK: usize = 4;
/// How much one child may have queued for the parent's own link. A larger message takes all of this room.
const UPLINK_BYTES: usize = 256 << 10;

pub(super) struct Share {
    work: Arc<Semaphore>,
    uplink: Arc<Semaphore>,
    /// Counts the children that wait for room in the parent's own link.
    held_back: IntGauge,
}

/// What one message takes of its child's share.
pub(crate) struct Charge {
    /// Hold it until the message is handled, and the jobs that it caused have ended.
    pub(crate) work: Arc<OwnedSemaphorePermit>,
    /// Hold it until what the message caused has been written to the parent's own link.
    pub(crate) uplink: Arc<OwnedSemaphorePermit>,
}

/// Keeps a gauge one higher for as long as it lives.
struct Counted<'a>(&'a IntGauge);

impl Share {
    pub(super) fn new(held_back: IntGauge) -> Self {
        Self {
            work: Arc::new(Semaphore::new(MESSAGES_IN_WORK)),
            uplink: Arc::new(Semaphore::new(UPLINK_BYTES)),
            held_back,
        }
    }

    /// Waits until there is room for the message.
    pub(super) async fn charge(&self, message: &Up) -> Charge {
        const NEVER_CLOSED: &str = "nothing closes a share's semaphores";
        let size_bytes = (size_of::<Up>() + Message::owned_bytes(message)).min(UPLINK_BYTES) as u32;
        let uplink = match Arc::clone(&self.uplink).try_acquire_many_owned(size_bytes) {
            Ok(room) => room,
            Err(_) => {
                let _waiting = Counted::in_gauge(&self.held_back);
                Arc::clone(&self.uplink).acquire_many_owned(size_bytes).await.expect(NEVER_CLOSED)
            }
        };
        let work = Arc::clone(&self.work).acquire_owned().await.expect(NEVER_CLOSED);
        Charge { work: Arc::new(work), uplink: Arc::new(uplink) }
    }
}

impl<'a> Counted<'a> {
    fn in_gauge(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}
