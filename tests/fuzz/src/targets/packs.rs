//! Any records unpack within the limit or are refused, and any edit of a value comes back from its pack.
//!
//! The first frame is a value that the receiver holds, and the second the records of a pack. They are
//! compressed here, so that the search does not stop at zstd's door. The second also serves as a new value.

use deltafan_core::{Change, Changes, Content};

use crate::input::{frames, join};

const MAX_BYTES: usize = 1 << 16;

fn holding(value: &[u8]) -> Content {
    Content::from_changes([Change::put("k".parse().expect("a key"), value.to_vec())])
}

pub fn run(input: &[u8]) -> bool {
    let [old, records] = frames(input).collect::<Vec<_>>()[..] else { return false };
    let base = holding(old);
    for target in [holding(records), holding(&[old, records, old].concat())] {
        let changes = Changes::packed(&base, &target).unpack(&base, usize::MAX).expect("a pack unpacks");
        assert_eq!(base.apply(changes), target);
    }

    let pack = zstd::encode_all(records, 1).expect("any bytes compress");
    let outcomes = [records.to_vec(), pack].map(|pack| Changes::Packed(pack.into()).unpack(&base, MAX_BYTES));
    for changes in outcomes.iter().flatten() {
        assert!(changes.iter().map(Change::size_bytes).sum::<usize>() <= MAX_BYTES);
    }
    outcomes[1].is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let old: Vec<u8> = (0..600_u32).map(|number| (number * number / 7) as u8).collect();
    let similar: Vec<u8> =
        old.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at > 99 && at % 9 == 0)).collect();
    let moved = [&old[300..], b"inserted", &old[..300]].concat();
    let targets = [holding(&similar), holding(&moved), holding(b"short"), Content::default()];
    let seed = |target| {
        let Changes::Packed(pack) = Changes::packed(&holding(&old), &target) else {
            panic!("it is not packed")
        };
        join([old.clone(), zstd::decode_all(&*pack).expect("a pack is a zstd frame")])
    };
    targets.map(seed).into()
}
