//! What happens to the agent from outside, and when.

use super::World;
use crate::agent::facts::Fact;

pub(super) const STORM_MS: u64 = 90_000;
/// By then the service has had all the time that it gets after a reboot.
const REDELIVERY_MS: u64 = STORM_MS + 150_000;
/// The calm also outlasts the longest pause before a retry.
const RESTED_MS: u64 = STORM_MS + 200_000;
pub(super) const END_MS: u64 = RESTED_MS + 30_000;

pub(super) enum Event {
    // An operator, or the center.
    Publish {
        layer: usize,
    },
    RollBack {
        layer: usize,
    },
    Retry {
        layer: usize,
    },
    Probe {
        layer: usize,
    },
    Audit {
        layer: usize,
    },

    // The client.
    Connect {
        layer: usize,
    },
    /// The edge learns of the newest version.
    Hear {
        layer: usize,
    },
    /// A version's large values have all come.
    Downloaded {
        layer: usize,
        version: u32,
    },
    /// A layer that has nothing applied may be offered a version again.
    SecondChance,

    // The machine.
    FallIll {
        duration_ms: u64,
    },
    FillDisk {
        duration_ms: u64,
    },
    Kill,
    Reboot,

    Calm,
    Rest,
}

impl World {
    pub(super) fn plan(&mut self) {
        for layer in 0..self.setup.layers {
            // An overlay may stay unpublished for a while.
            if layer == 0 || self.random.bool() {
                self.after(0, Event::Publish { layer });
            }
        }
        if self.random.u8(..8) == 0 {
            // The agent has started before its service.
            let duration_ms = self.random.u64(..20_000);
            self.after(0, Event::FallIll { duration_ms });
        }
        for _ in 0..self.random.usize(4..24) {
            let at_ms = self.random.u64(..STORM_MS - 10_000);
            self.plan_scene(at_ms);
        }
        self.after(STORM_MS, Event::Calm);
        // The center probes an edge that it still counts as pending, as it does one whose ack was lost in a crash.
        for layer in 0..self.setup.layers {
            self.after(REDELIVERY_MS, Event::Probe { layer });
        }
        self.after(RESTED_MS, Event::Rest);
    }

    fn plan_scene(&mut self, at_ms: u64) {
        let layer = self.random.usize(..self.setup.layers);
        let duration_ms = self.random.u64(500..10_000);
        // A second thought comes either while the agent is at work on the first, or during its watch.
        let soon_ms =
            at_ms + if self.random.bool() { self.random.u64(..400) } else { self.random.u64(..9_000) };
        match self.random.u8(..20) {
            0..4 => self.after(at_ms, Event::Publish { layer }),
            4..6 => {
                self.after(at_ms, Event::Publish { layer });
                self.after(soon_ms, Event::Publish { layer });
            }
            6..8 => {
                self.after(at_ms, Event::Publish { layer });
                self.after(soon_ms, Event::RollBack { layer });
            }
            8..10 => {
                // The service is slow to recover from a version that is rolled back.
                self.after(at_ms, Event::Publish { layer });
                self.after(soon_ms, Event::RollBack { layer });
                self.after(soon_ms, Event::FallIll { duration_ms });
            }
            10 => {
                for layer in 0..self.setup.layers {
                    self.after(at_ms, Event::Publish { layer });
                }
            }
            11 => {
                // A key that never rests.
                for step in 0..6 {
                    self.after(at_ms + step * 150, Event::Publish { layer });
                }
            }
            12 => self.after(at_ms, Event::Retry { layer }),
            13 | 14 => self.after(at_ms, Event::Probe { layer }),
            15 => self.after(at_ms, Event::Audit { layer }),
            16 => self.after(at_ms, Event::Connect { layer }),
            17 => self.after(at_ms, Event::FallIll { duration_ms }),
            18 => self.after(at_ms, Event::FillDisk { duration_ms }),
            _ if self.random.bool() => self.after(at_ms, Event::Kill),
            _ => self.after(at_ms, Event::Reboot),
        }
    }

    pub(super) fn happen(&mut self, event: Event) {
        let end_of = |duration_ms: u64| STORM_MS.min(self.now_ms + duration_ms);
        match event {
            Event::Publish { layer } => self.publish_change(layer),
            Event::RollBack { layer } => self.publish_rollback(layer),
            Event::Retry { layer } => self.retry(layer),
            Event::Probe { layer } => self.probe(layer),
            Event::Audit { layer } => self.audit(layer),
            Event::Connect { layer } => self.connect(layer),
            Event::Hear { layer } => self.hear(layer),
            Event::Downloaded { layer, version } => self.finish_download(layer, version),
            // The event only wakes the agent, which then looks at its subscriptions.
            Event::SecondChance => {}
            Event::FallIll { duration_ms } => self.service.ill_until_ms = end_of(duration_ms),
            Event::FillDisk { duration_ms } => self.disk.full_until_ms = end_of(duration_ms),
            Event::Kill => self.is_killed = true,
            Event::Reboot => self.reboot(),
            Event::Calm => self.note(Fact::Calm),
            Event::Rest => {
                self.note(Fact::Rested { directory: self.disk.directory.clone() });
                for layer in 0..self.setup.layers {
                    self.publish_flawless(layer);
                }
            }
        }
    }
}
