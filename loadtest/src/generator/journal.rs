//! What a generator's edges have seen, kept for the conductor.

use std::time::Duration;

use deltafan_core::Version;

use super::orders::{Arrival, Faults};
use super::verifier::Fault;
use crate::clock::Moment;

/// Arrivals this close together are counted as one entry, at the time of the first.
const ARRIVAL_GRAIN: Duration = Duration::from_micros(500);
const RECENT_ARRIVALS: usize = 32;
/// Bounds the memory of a long run; later arrivals are checked, but not timed.
const MAX_ARRIVALS: usize = 2_000_000;

#[derive(Default)]
pub(super) struct Journal {
    pub(super) faults: Faults,
    pub(super) disconnects: u64,
    pub(super) last_error: Option<String>,
    pub(super) arrivals: Vec<Arrival>,
    pub(super) exposed: u64,
    pub(super) first_exposed_at: Option<Moment>,
    pub(super) last_restored_at: Option<Moment>,
}

impl Journal {
    pub(super) fn arrival(&mut self, channel: u32, from: Version) {
        let at = Moment::now();
        // Edges that lag by different amounts take turns, so the entry need not be the very last.
        let recent = self.arrivals.iter_mut().rev().take(RECENT_ARRIVALS);
        let mut recent = recent.take_while(|recent| at - recent.at < ARRIVAL_GRAIN);
        if let Some(same) = recent.find(|recent| (recent.channel, recent.from) == (channel, from)) {
            same.edges += 1;
        } else if self.arrivals.len() < MAX_ARRIVALS {
            self.arrivals.push(Arrival { channel, from, at, edges: 1 });
        }
    }

    pub(super) fn fault(&mut self, fault: Fault) {
        let is_first = self.faults == Faults::default();
        let (count, cause) = match fault {
            Fault::Lost(cause) => (&mut self.faults.lost, cause),
            Fault::Repeated(cause) => (&mut self.faults.repeated, cause),
            Fault::Wrong(cause) => (&mut self.faults.wrong, cause),
        };
        *count += 1;
        if is_first {
            self.last_error = Some(cause);
        }
    }

    pub(super) fn error(&mut self, cause: String) {
        // The first fault explains a run better than anything that follows it.
        if self.faults == Faults::default() {
            self.last_error = Some(cause);
        }
    }
}
