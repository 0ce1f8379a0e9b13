//! Any update, split into parts, stays within the limit and joins into the same update.
//!
//! A frame is one change: how often its key repeats, how often its value does (two bytes; 0 deletes),
//! and the two patterns. So a short input makes several parts.

use deltafan_core::{
    Change, Position, Signature, Version,
    limits::{KEY_CEILING_BYTES, MAX_PART_BYTES, cut},
    protocol::{Assembler, ToEdge, Update, write_parts},
};

use crate::{
    input::{field, frames, join, take_field},
    scene::channel,
};

fn change(mut frame: &[u8], room_bytes: &mut usize) -> Option<Change> {
    let counts = frame.split_off(..3)?;
    let key = str::from_utf8(take_field(&mut frame)?).ok()?.repeat(1 + usize::from(counts[0]));
    let repeats = usize::from(u16::from_be_bytes([counts[1], counts[2]]));
    let value = (repeats > 0).then(|| frame.repeat(repeats.min(*room_bytes / frame.len().max(1))).into());
    let change = Change { key: cut(&key, KEY_CEILING_BYTES).parse().ok()?, value };
    *room_bytes = room_bytes.checked_sub(1)?.saturating_sub(change.size_bytes());
    Some(change)
}

pub fn run(input: &[u8]) -> bool {
    let mut room_bytes = 2 * MAX_PART_BYTES;
    let Some(changes) = frames(input).map(|frame| change(frame, &mut room_bytes)).collect::<Option<Vec<_>>>()
    else {
        return false;
    };
    let update = Update {
        channel: channel(),
        from: Version::MAX.previous(),
        version: Version::MAX,
        digest: Position::default().digest,
        sig: Signature::from_bytes([7; 64]),
        deleted: false,
        empty_sig: None,
        rolled_back: Default::default(),
        changes: changes.into(),
    };
    let (mut assembler, mut joined) = (Assembler::default(), None);
    write_parts(&update, |json, is_last| {
        assert!(json.len() <= MAX_PART_BYTES, "a part has {} bytes", json.len());
        let Ok(ToEdge::Update(part)) = serde_json::from_slice(json) else { panic!("a part does not parse") };
        joined = assembler.push(part).expect("the parts join");
        assert_eq!(joined.is_some(), is_last);
    })
    .expect("it is in memory");
    assert!(joined == Some(update), "the update changed on its way");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |key: &str, repeats: u16, value: &[u8]| {
        [&[3], &repeats.to_be_bytes()[..], &field(key.as_bytes()), value].concat()
    };
    vec![
        join([frame("a", 1, b"text"), frame("b", 0, b""), frame("c", 1, b""), frame("d", 2, &[0xff])]),
        join([frame("\"规\\", 20_000, "\0\u{1}则\n".as_bytes()), frame("next", 1, b"x")]),
        frame("binary", 50_000, &[0xff, 0, 1, 2]),
    ]
}
