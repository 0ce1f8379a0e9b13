//! The center's link messages, decoded and given to a relay. Its edges get only what was signed.

use deltafan_link::{Down, Slots, codec};

use crate::{
    input::{frames, join, widened},
    recording::recordings,
    relay::Relay,
    scene::{Event, channel},
};

pub fn run(input: &[u8]) -> bool {
    let (mut relay, mut is_valid) = (Relay::new(), true);
    for frame in frames(input) {
        if let Some(event) = Event::of_frame(frame) {
            relay.undergo(event);
        } else if let Ok(message) = codec::decode::<Down>(frame) {
            assert_eq!(codec::decode::<Down>(&codec::encode(&message)).ok().as_ref(), Some(&message));
            relay.hear(message);
        } else {
            is_valid = false;
        }
    }
    relay.undergo(Event::Minute);
    is_valid
}

pub fn seeds() -> Vec<Vec<u8>> {
    // No recorded edge drifts.
    let repair = Down::Repair { channel: channel(), shard: 0, slots: Slots::from_iter(0..2) };
    let repair = widened(&codec::encode(&repair));
    recordings().map(|recording| join(recording.down.into_iter().chain([repair.clone()]))).collect()
}
