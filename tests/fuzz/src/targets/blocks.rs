//! No block makes more than its blob lacks, and any edit of a blob comes back from its blocks, from any offset.
//!
//! The first frame is a value that the receiver holds, and the second the steps of a block. They are compressed
//! here, so that the search does not stop at zstd's door. The second also serves as part of a new value.

use deltafan_core::{Value, ValueHash, chunk::Chunk, pack::block};

use crate::input::{frames, join};

const ROOM_BYTES: u64 = 1 << 16;
const BLOCK_BYTES: u64 = 200;

/// Cuts after each line feed, so that a short input has many chunks.
fn chunked(bytes: Vec<u8>) -> (Value, Vec<Chunk>) {
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let chunks = lines.map(|line| Chunk { sha256: ValueHash::of(line), len: line.len() as u32 }).collect();
    (Value::InMemory(bytes.into()), chunks)
}

pub fn run(input: &[u8]) -> bool {
    let [old, steps] = frames(input).collect::<Vec<_>>()[..] else { return false };
    let (front, back) = old.split_at(old.len() / 3);
    let (new, base) = ([back, steps, front].concat(), chunked(old.to_vec()));
    let (value, mut made) = (chunked(new.clone()), new[..steps.len() / 2].to_vec());
    while made.len() < new.len() {
        let offset = made.len() as u64;
        let block = block::patch(
            block::Chunked { value: &value.0, chunks: &value.1 },
            block::Chunked { value: &base.0, chunks: &base.1 },
            offset,
            BLOCK_BYTES,
        )
        .expect("it is in memory");
        block::read(&block.bytes, Some(&base.0), value.0.len() - offset, &mut made)
            .expect("a block continues its blob");
    }
    assert!(made == new, "the value changed on its way");

    let blocks = [steps.to_vec(), zstd::encode_all(steps, 1).expect("any bytes compress")];
    let [_, is_valid] = blocks.map(|block| {
        let mut made = Vec::new();
        let outcome = block::read(&block, Some(&base.0), ROOM_BYTES, &mut made);
        assert!(made.len() as u64 <= ROOM_BYTES);
        outcome.is_ok()
    });
    is_valid
}

pub fn seeds() -> Vec<Vec<u8>> {
    let old: Vec<u8> =
        (0..100).flat_map(|number| format!("host-{}\n", number * number).into_bytes()).collect();
    let similar = old.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at > 99 && at % 9 == 0)).collect();
    let base = chunked(old.clone());
    let seed = |new| {
        let (value, chunks) = chunked(new);
        let block = block::patch(
            block::Chunked { value: &value, chunks: &chunks },
            block::Chunked { value: &base.0, chunks: &base.1 },
            0,
            ROOM_BYTES,
        )
        .expect("it is in memory");
        join([old.clone(), zstd::decode_all(&*block.bytes).expect("a block is a zstd frame")])
    };
    [similar, [&old[300..], b"inserted", &old[..300]].concat(), b"short".to_vec()].map(seed).into()
}
