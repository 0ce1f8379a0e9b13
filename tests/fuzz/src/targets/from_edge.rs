//! An edge's JSON messages, parsed and given to a relay that is linked to a center.

use deltafan_core::{
    Position, Version,
    protocol::{FromEdge, Subscribe},
};

use crate::{
    center::Center,
    input::{frames, join},
    recording::Recording,
    relay::{CANARY, Relay},
    scene::{Event, KEY, channel},
};

pub fn run(input: &[u8]) -> bool {
    let (mut center, mut relay) = (Center::empty(), Relay::new());
    Recording::play(&mut center, &mut relay, &[Event::Publish]);
    for frame in frames(input) {
        let event = Event::of_frame(frame);
        if event.is_none() {
            let Ok(message) = serde_json::from_slice::<FromEdge>(frame) else { return false };
            assert_eq!(serde_json::from_str::<FromEdge>(&message.to_json()).ok().as_ref(), Some(&message));
            relay.hear_edge(CANARY, message);
            relay.settle();
        }
        Recording::play(&mut center, &mut relay, event.as_slice());
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let subscribe = |version: Version| {
        let position = Position { version, ..Position::default() };
        let (digest, sig) = (Some(position.digest), Some(KEY.sign(&channel(), &position)));
        FromEdge::Subscribe(Subscribe {
            channel: channel(),
            version,
            digest,
            sig,
            snapshot: false,
            withdraw: false,
        })
    };
    let results = || {
        let json = r#"{"cursor":9,"spans":[{"first":2,"last":3,"outcome":"failed","output":"no"}]}"#;
        serde_json::from_str(json).expect("they are results")
    };
    let seed = |version| {
        let messages = [
            subscribe(version),
            FromEdge::Nack { channel: channel(), version, reason: "no".into() },
            FromEdge::Report { channel: channel(), id: 1, version, digest: Position::default().digest },
            FromEdge::Unsubscribe { channel: channel() },
            FromEdge::Ack {
                channel: channel(),
                version,
                digest: Some(Position::default().digest),
                result: Some("done".into()),
                results: Some(results()),
            },
            FromEdge::Results { channel: channel(), version, results: results() },
            FromEdge::Goodbye { channel: Some(channel()) },
            FromEdge::Goodbye { channel: None },
            FromEdge::Ping,
        ];
        join(messages.iter().flat_map(|message| [message.to_json().into_bytes(), vec![0]]))
    };
    [Version::ZERO, 1.into(), Version::MAX].map(seed).into()
}
