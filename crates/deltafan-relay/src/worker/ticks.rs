//! The work that a worker does four times a second: heartbeats and timeouts.

use std::time::{Duration, Instant};

use deltafan_server::heap;

use super::Worker;
use crate::{fanout::SubscriberId, wire::Framing};

pub(super) const TICK: Duration = Duration::from_millis(250);
const MISSED_HEARTBEATS: u32 = 4;
const BACKLOGS_WORTH_RELEASING: usize = 32;

pub(super) struct Ticks {
    pub(super) next_tick: Instant,
    count: usize,
    /// The most streams that had a backlog at once, since memory was last released.
    most_backlogs: usize,
}

impl Ticks {
    pub(super) fn new(now: Instant) -> Self {
        Self { next_tick: now + TICK, count: 0, most_backlogs: 0 }
    }
}

impl Worker {
    pub(super) fn tick(&mut self) {
        if self.now < self.ticks.next_tick {
            return;
        }
        self.ticks.next_tick = self.now + TICK;
        self.ticks.count += 1;
        self.unread.append(&mut self.throttled);
        if let Some(center_ms) = self.state.clock.certain_ms() {
            self.shard.set_center_time(center_ms, self.now);
        }
        self.send_heartbeats();
        self.remove_stalled();
        self.release_backlog_memory();
        self.watch_for_expiry();
        self.continue_closing();
    }

    /// Visits a slice of the streams, so that each has its turn once per heartbeat.
    fn send_heartbeats(&mut self) {
        let heartbeat = self.state.config.heartbeat;
        let slices = (heartbeat.div_duration_f32(TICK) as usize).max(1);
        for id in (self.ticks.count % slices..self.peers.0.len()).step_by(slices) {
            let Some(stream) = self.peers.stream(id).filter(|stream| stream.backlog.is_none()) else {
                continue;
            };
            let answers_pings = stream.framing == Framing::WebSocket;
            let silent_for = if answers_pings { self.now - stream.heard_at } else { Duration::ZERO };
            // An edge that has asked for more quiet has as long as any other to answer the ping that ends it.
            let quiet = Duration::from_secs(stream.heartbeat_seconds.into());
            if silent_for > quiet + heartbeat.max(TICK) * MISSED_HEARTBEATS {
                self.remove(id, "silent");
            } else if silent_for.max(self.now - stream.wrote_at) >= quiet.max(heartbeat / 3) {
                self.send(id, |stream, now| stream.send_if_room(&stream.framing.heartbeat(), now));
            }
        }
    }

    fn remove_stalled(&mut self) {
        let (now, patience) = (self.now, self.state.config.stall_timeout);
        let mut stalled_since = |id: &SubscriberId| self.peers.stream(*id)?.stalled_since();
        let stalled =
            self.backlogged.iter().filter(|id| stalled_since(id).is_some_and(|at| now - at > patience));
        stalled.copied().collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id, "stalled"));
    }

    /// Returns memory to the system once a large number of backlogs has mostly been written.
    fn release_backlog_memory(&mut self) {
        let (backlogs, peak) = (self.backlogged.len(), &mut self.ticks.most_backlogs);
        *peak = backlogs.max(*peak);
        if *peak >= BACKLOGS_WORTH_RELEASING && backlogs <= *peak / 16 {
            *peak = backlogs;
            self.runtime.spawn_blocking(heap::release_free_pages);
        }
    }
}
