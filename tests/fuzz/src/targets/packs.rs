//! Any records unpack within the limit or are refused, and any edit of a value comes back from its pack.
//!
//! The first frame is a value that the receiver holds, and the second the records of a pack. They are
//! compressed here, so that the search does not stop at zstd's door. The second also serves as a new value.

use deltafan_core::{
    Blob, Change, Changes, Digest, Manifest, Value, ValueHash,
    pack::{Fetched, Packing, Receiver, Unapplied},
};

use crate::input::{frames, join};

const MAX_BYTES: usize = 1 << 16;

fn holding(value: &[u8]) -> Manifest {
    Manifest::from_changes([Change::put("k".parse().expect("a key"), value.to_vec())])
}

pub fn run(input: &[u8]) -> bool {
    let [old, records] = frames(input).collect::<Vec<_>>()[..] else { return false };
    let base = holding(old);
    for target in [holding(records), holding(&[old, records, old].concat())] {
        let pack = Packing::new(&base, &target).pack(&[], usize::MAX).expect("there is no limit");
        Changes::Packed(pack)
            .apply_names(&base, target.digest(), usize::MAX)
            .expect("a pack leads to its target");
    }

    let pack = zstd::encode_all(records, 1).expect("any bytes compress");
    let forms = [
        Changes::Packed(records.to_vec().into()),
        Changes::InBlob(Value::InMemory(records.to_vec().into())),
        Changes::Packed(pack.into()),
    ];
    let receiver = Receiver { base: &base, held: &[&base], fetched: &Fetched::new(), max_bytes: MAX_BYTES };
    let [_, in_a_blob, packed] =
        forms.map(|changes| !matches!(changes.apply(&receiver, Digest::EMPTY), Err(Unapplied::Bad(_))));
    assert_eq!(in_a_blob, packed);
    packed
}

pub fn seeds() -> Vec<Vec<u8>> {
    let old: Vec<u8> = (0..600_u32).map(|number| (number * number / 7) as u8).collect();
    let similar: Vec<u8> =
        old.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at > 99 && at % 9 == 0)).collect();
    let moved = [&old[300..], b"inserted", &old[..300]].concat();
    let blob = Value::from(Blob { sha256: ValueHash::of(&moved), bytes: 700 });
    let named = Manifest::from_changes([Change { key: "k".parse().expect("a key"), value: Some(blob) }]);
    let targets = [holding(&similar), holding(&moved), holding(b"short"), Manifest::default(), named];
    let seed = |target| {
        let mut records = Vec::new();
        Packing::new(&holding(&old), &target).write_records(&[], &mut records).expect("it is in memory");
        join([old.clone(), records])
    };
    targets.map(seed).into()
}
