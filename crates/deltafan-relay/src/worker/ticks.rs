//! The work that a worker does four times a second: heartbeats and timeouts.

use std::time::{Duration, Instant};

use deltafan_server::{heap, token::unix_seconds};

use super::Worker;
use crate::wire::Framing;

pub(super) const TICK: Duration = Duration::from_millis(250);
/// A WebSocket that is silent for this many heartbeats is removed.
const MISSED_HEARTBEATS: u32 = 4;

pub(super) struct Ticks {
    pub(super) next_tick: Instant,
    count: usize,
}

impl Ticks {
    pub(super) fn new(now: Instant) -> Self {
        Self { next_tick: now + TICK, count: 0 }
    }
}

impl Worker {
    pub(super) fn tick(&mut self) {
        if self.now < self.ticks.next_tick {
            return;
        }
        self.ticks.next_tick = self.now + TICK;
        self.ticks.count += 1;
        self.reads.retry_throttled();
        if let Some(center_ms) = self.state.clock.certain_ms() {
            self.shard.set_center_time(center_ms, self.now);
        }
        self.send_heartbeats();
        self.remove_stalled();
        if self.backlogs.pass_peak() {
            self.runtime.spawn_blocking(heap::release_free_pages);
        }
        self.doubt_tokens_if_one_expired();
        self.continue_closing();
    }

    /// Visits a slice of the streams, so that each has its turn once per heartbeat.
    fn send_heartbeats(&mut self) {
        let heartbeat = self.state.config.heartbeat;
        let slices = (heartbeat.div_duration_f32(TICK) as usize).max(1);
        let first_id = self.ticks.count % slices;
        for id in (first_id..self.peers.id_limit()).step_by(slices) {
            let Some(stream) = self.peers.stream(id).filter(|stream| stream.backlog.is_none()) else {
                continue;
            };
            let replies_to_pings = stream.style.framing == Framing::WebSocket;
            let silent_for = if replies_to_pings { self.now - stream.heard_at } else { Duration::ZERO };
            // An edge may ask for a longer quiet between heartbeats. After that quiet, it has as long as any
            // other edge to reply to a ping.
            let quiet = Duration::from_secs(stream.style.heartbeat_seconds.into());
            if silent_for > quiet + heartbeat.max(TICK) * MISSED_HEARTBEATS {
                self.remove(id, "silent");
            } else if silent_for.max(self.now - stream.wrote_at) >= quiet.max(heartbeat / 3) {
                self.send(id, |stream, now| stream.send_if_room(&stream.style.framing.heartbeat(), now));
            }
        }
    }

    /// Removes the streams whose sockets have taken nothing of their backlog for too long.
    fn remove_stalled(&mut self) {
        let timeout = self.state.config.stall_timeout;
        let mut stalled = Vec::new();
        for id in self.backlogs.streams() {
            let since = self.peers.stream(id).and_then(|stream| stream.stalled_since());
            if since.is_some_and(|since| self.now - since > timeout) {
                stalled.push(id);
            }
        }
        for id in stalled {
            self.remove(id, "stalled");
        }
    }

    /// Only the earliest expiry is kept, and not whose it is. So when it passes, every token is checked.
    fn doubt_tokens_if_one_expired(&mut self) {
        if self.tokens.earliest_expiry().is_some_and(|expiry| unix_seconds(self.state.clock.now()) >= expiry)
        {
            self.tokens.doubt_all(self.peers.id_limit());
        }
    }
}
