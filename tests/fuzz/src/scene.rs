//! Short runs of a real center and relay. What they say and store is where the fuzzer starts.

use std::{sync::LazyLock, time::Duration};

use deltafan_center::store::MemoryRows;
use deltafan_core::{ChannelName, SigningKey};
use deltafan_link::codec;

use crate::{center::Center, input::widened, relay::Relay};

pub(crate) static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_seed(&[1; 32]));

pub(crate) fn channel() -> ChannelName {
    "waf".parse().expect("a name")
}

/// Something that happens between messages. In an input it is a frame of one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Seconds,
    Minute,
    Month,
    Publish,
    RollOut,
    Promote,
    RollBack,
    Message,
    Delete,
    Audit,
    ReadAll,
    Relink,
    Restart,
    BackUp,
    Restore,
    KeepFleet,
    KeepCenter,
    /// An edge returns with the first version that it ever had.
    OldEdge,
}

use Event::*;

#[rustfmt::skip]
const EVENTS: [Event; 18] = [
    Seconds, Minute, Month, Publish, RollOut, Promote, RollBack, Message, Delete, Audit, ReadAll, Relink,
    Restart, BackUp, Restore, KeepFleet, KeepCenter, OldEdge,
];

const SCRIPTS: [&[Event]; 6] = [
    &[Publish, Audit, Message, Seconds, ReadAll],
    &[Publish, RollOut, Seconds],
    &[Publish, RollOut, Seconds, Restart, Promote, Minute, RollBack, Seconds],
    &[Publish, Publish, Publish, Publish, OldEdge, Minute],
    &[Publish, BackUp, Publish, Restore, KeepFleet, Seconds],
    &[Publish, Relink, Delete, Month],
];

impl Event {
    pub(crate) fn of_frame(frame: &[u8]) -> Option<Self> {
        let [number] = frame else { return None };
        Some(EVENTS[usize::from(*number) % EVENTS.len()])
    }

    fn to_frame(self) -> Vec<u8> {
        vec![EVENTS.iter().position(|event| *event == self).expect("every event is listed") as u8]
    }

    pub(crate) fn duration(self) -> Duration {
        Duration::from_secs(match self {
            Seconds => 3,
            Minute => 60,
            Month => 31 * 86_400,
            _ => 0,
        })
    }
}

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
