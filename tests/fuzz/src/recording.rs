//! Short runs of a real center and relay. What they say and store is where the fuzzer starts.

use deltafan_center::store::MemoryRows;
use deltafan_link::codec;

use crate::{
    center::Center,
    input::widened,
    relay::Relay,
    scene::Event::{self, *},
};

const SCRIPTS: [&[Event]; 6] = [
    &[Publish, Audit, Message, Seconds, ReadAll],
    &[Publish, RollOut, Seconds],
    &[Publish, RollOut, Seconds, Restart, Promote, Minute, RollBack, Seconds],
    &[Publish, Publish, Publish, Publish, OldEdge, Minute],
    &[Publish, BackUp, Publish, Restore, KeepFleet, Seconds],
    &[Publish, Relink, Delete, Month],
];

/// One run: the frames that each end was given, and the store that it left.
#[derive(Default)]
pub(crate) struct Recording {
    pub(crate) up: Vec<Vec<u8>>,
    pub(crate) down: Vec<Vec<u8>>,
    pub(crate) rows: MemoryRows,
}

pub(crate) fn recordings() -> impl Iterator<Item = Recording> {
    SCRIPTS.into_iter().map(|script| {
        let (mut center, mut relay) = (Center::empty(), Relay::new());
        let mut recording = Recording::play(&mut center, &mut relay, script);
        recording.rows = center.rows;
        recording
    })
}

impl Recording {
    pub(crate) fn play(center: &mut Center, relay: &mut Relay, script: &[Event]) -> Self {
        let mut recording = Self::default();
        recording.exchange(center, relay);
        for &event in script {
            center.undergo(event);
            relay.undergo(event);
            recording.up.push(event.to_frame());
            recording.down.push(event.to_frame());
            recording.exchange(center, relay);
        }
        recording
    }

    fn exchange(&mut self, center: &mut Center, relay: &mut Relay) {
        // With a damaged store, the two need never agree.
        for _ in 0..8 {
            for message in center.sent.drain(..) {
                self.down.push(widened(&codec::encode(&message)));
                relay.hear(message);
            }
            for message in relay.sent.drain(..) {
                self.up.push(widened(&codec::encode(&message)));
                center.hear(message);
            }
        }
    }
}
