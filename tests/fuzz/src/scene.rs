//! What the center and the relay have in common in every run: the key, the channel, and the events that can happen.

use std::{sync::LazyLock, time::Duration};

use deltafan_core::{ChannelName, SigningKey};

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

impl Event {
    pub(crate) fn of_frame(frame: &[u8]) -> Option<Self> {
        let [number] = frame else { return None };
        Some(EVENTS[usize::from(*number) % EVENTS.len()])
    }

    pub(crate) fn to_frame(self) -> Vec<u8> {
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
