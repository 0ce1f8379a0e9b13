//! The pace at which a stopping relay closes its streams.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{peers::Peers, ticks::TICK};
use crate::fanout::SubscriberId;

/// A drain goes no slower than this, so that a relay with few edges stops at once.
const MIN_CLOSED_PER_TICK: usize = 250;

pub(super) struct Drain {
    /// The streams that have not yet been told to close.
    open: Vec<SubscriberId>,
    per_tick: usize,
    deadline: Instant,
    done: oneshot::Sender<()>,
}

impl Drain {
    /// Spreads the closing over half of `time`, so that the edges do not reach the other relays all at once.
    pub(super) fn new(peers: &Peers, time: Duration, done: oneshot::Sender<()>, now: Instant) -> Self {
        let open: Vec<_> = peers.stream_ids().collect();
        let ticks = ((time / 2).div_duration_f32(TICK) as usize).max(1);
        let per_tick = open.len().div_ceil(ticks).max(MIN_CLOSED_PER_TICK);
        Self { open, per_tick, deadline: now + time, done }
    }

    /// The streams to close at this tick.
    pub(super) fn next_batch(&mut self) -> Vec<SubscriberId> {
        self.open.split_off(self.open.len().saturating_sub(self.per_tick))
    }

    /// Whether every stream has ended, or the next tick would come too late.
    pub(super) fn is_over(&self, peers: &Peers, now: Instant) -> bool {
        now + TICK > self.deadline || (self.open.is_empty() && peers.stream_ids().next().is_none())
    }

    /// Tells whoever asked for the drain that it is done.
    pub(super) fn finish(self) {
        let _ = self.done.send(());
    }
}
