//! A relay's link messages, decoded and given to the center. It must then still answer, and still
//! start from what it has stored.

use deltafan_link::{Up, codec};

use crate::{
    center::Center,
    input::{frames, join},
    recording::recordings,
    scene::Event,
};

pub fn run(input: &[u8]) -> bool {
    let (mut center, mut is_valid) = (Center::empty(), true);
    for frame in frames(input) {
        if let Some(event) = Event::of_frame(frame) {
            center.undergo(event);
        } else if let Ok(message) = codec::decode::<Up>(frame) {
            assert_eq!(codec::decode::<Up>(&codec::encode(&message)).ok().as_ref(), Some(&message));
            center.hear(message);
        } else {
            is_valid = false;
        }
    }
    [Event::ReadAll, Event::Minute, Event::Restart].into_iter().for_each(|event| center.undergo(event));
    is_valid
}

pub fn seeds() -> Vec<Vec<u8>> {
    recordings().map(|recording| join(recording.up)).collect()
}
