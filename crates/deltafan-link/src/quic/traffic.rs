//! Counts the bytes of QUIC's packets over all the links of a listener or a dialer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use quinn::Connection;

use super::tuning::RUNTIME;

/// The bytes of all links, both open and ended, including handshakes and keep-alives. The totals never fall.
#[derive(Debug, Clone, Default)]
pub struct Traffic(Arc<Mutex<Totals>>);

#[derive(Debug, Default)]
struct Totals {
    open: HashMap<usize, Connection>,
    ended_sent_bytes: u64,
    ended_received_bytes: u64,
}

impl Traffic {
    /// Bytes sent so far.
    pub fn sent_bytes(&self) -> u64 {
        let totals = self.totals();
        totals.ended_sent_bytes + totals.open.values().map(|link| link.stats().udp_tx.bytes).sum::<u64>()
    }

    /// Bytes received so far.
    pub fn received_bytes(&self) -> u64 {
        let totals = self.totals();
        totals.ended_received_bytes + totals.open.values().map(|link| link.stats().udp_rx.bytes).sum::<u64>()
    }

    pub(super) fn count(&self, connection: Connection) {
        self.totals().open.insert(connection.stable_id(), connection.clone());
        let traffic = self.clone();
        RUNTIME.spawn(async move {
            connection.closed().await;
            let mut totals = traffic.totals();
            let stats = connection.stats();
            totals.open.remove(&connection.stable_id());
            totals.ended_sent_bytes += stats.udp_tx.bytes;
            totals.ended_received_bytes += stats.udp_rx.bytes;
        });
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
