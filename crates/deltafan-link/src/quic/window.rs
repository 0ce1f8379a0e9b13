//! How much may be in flight in a tunnel.
//!
//! TCP does the congestion control, and QUIC never sees a loss. Its own controllers would let the window grow
//! until it fills the buffers of a proxy, which are megabytes, and small updates would wait behind those.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::congestion::{Controller, ControllerFactory};
use quinn_proto::RttEstimator;

/// The least window. It is more than TCP itself sends at once after a pause.
const SMALLEST_BYTES: u64 = 32 << 10;
/// The time that the window covers beyond two round trips, so that a short path stays full while an end is busy.
const SLACK: Duration = Duration::from_millis(100);

/// Allows as many bytes in flight as have lately arrived in the time of two round trips and [`SLACK`].
///
/// On a path with room, the window grows by more than half with each round trip. On a full path, it keeps the queue
/// at one round trip and the slack.
#[derive(Clone)]
struct Window {
    /// The acknowledged bytes. Each counts for less as it ages, by a factor of e in each `memory`.
    recent_bytes: f64,
    as_of: Instant,
    memory: Duration,
}

impl Window {
    fn fade(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.as_of);
        self.recent_bytes *= (-elapsed.div_duration_f64(self.memory)).exp();
        self.as_of = self.as_of.max(now);
    }
}

impl Controller for Window {
    fn on_sent(&mut self, now: Instant, _: u64, _: u64) {
        self.fade(now);
    }

    fn on_ack(&mut self, now: Instant, _: Instant, bytes: u64, _: bool, round_trip: &RttEstimator) {
        self.fade(now);
        self.memory = round_trip.min() * 2 + SLACK;
        self.recent_bytes += bytes as f64;
    }

    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        SMALLEST_BYTES + self.recent_bytes as u64
    }

    fn initial_window(&self) -> u64 {
        SMALLEST_BYTES
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

/// Gives each connection in a tunnel its [`Window`].
pub(super) struct WindowFactory;

impl ControllerFactory for WindowFactory {
    fn build(self: Arc<Self>, now: Instant, _: u16) -> Box<dyn Controller> {
        Box::new(Window { recent_bytes: 0.0, as_of: now, memory: SLACK })
    }
}
