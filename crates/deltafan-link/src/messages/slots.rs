//! Sets of slots, and their shortest encoding.
//!
//! Edges that answer in the order in which they were sent an update give a few long runs of slots, which a roaring
//! bitmap writes in a few bytes. It would write scattered slots at two bytes each, and one bit for every slot of the
//! shard is then shorter.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// A set of slots. A slot is a small number that stands for one edge, within one channel of one
/// shard. Slots are dense from 0 and are reused after they have left.
pub type Slots = roaring::RoaringBitmap;

/// Every slot's number is below this. A set with a higher one is malformed, since a few kilobytes of runs
/// could otherwise name billions of slots.
pub const MAX_SLOTS_PER_SHARD: u32 = 1 << 24;
const MAX_BITS_BYTES: usize = (MAX_SLOTS_PER_SHARD / 8) as usize;

#[derive(Serialize, Deserialize)]
enum Packed {
    Runs(Slots),
    /// Slot 0 is the lowest bit of the first byte.
    Bits(Bytes),
}

pub(super) fn serialize<S: Serializer>(slots: &Slots, serializer: S) -> Result<S::Ok, S::Error> {
    let mut runs = slots.clone();
    runs.optimize();
    let bits_bytes = slots.max().map_or(0, |max| max as usize / 8 + 1);
    if runs.serialized_size() <= bits_bytes {
        return Packed::Runs(runs).serialize(serializer);
    }
    let mut bits = vec![0; bits_bytes];
    for slot in slots {
        bits[slot as usize / 8] |= 1 << (slot % 8);
    }
    Packed::Bits(bits.into()).serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Slots, D::Error> {
    match Packed::deserialize(deserializer)? {
        Packed::Runs(slots) if slots.max() < Some(MAX_SLOTS_PER_SHARD) => Ok(slots),
        Packed::Bits(bits) if bits.len() <= MAX_BITS_BYTES => Ok(Slots::from_lsb0_bytes(0, &bits)),
        _ => Err(D::Error::custom(format_args!("slots are numbered below {MAX_SLOTS_PER_SHARD}"))),
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::Version;

    use crate::{Withdrawn, codec};

    #[test]
    fn any_set_arrives_whole_in_at_most_a_bit_a_slot() {
        let sets: [(Vec<u32>, usize); 6] = [
            (vec![], 40),
            (vec![0, 7, 8], 40),
            (vec![super::MAX_SLOTS_PER_SHARD - 1], 60),
            ((0..70_000).collect(), 60),
            ((0..4000).step_by(3).collect(), 540),
            ((0..140_000).step_by(2).collect(), 17_540),
        ];
        for (slots, most_bytes) in sets {
            let sent = Withdrawn { keep: Version::ZERO, slots: slots.into_iter().collect() };
            let frame = codec::encode(&sent);
            assert!(frame.len() <= most_bytes, "{} bytes for {} slots", frame.len(), sent.slots.len());
            assert!(codec::decode::<Withdrawn>(&frame).unwrap().slots.iter().eq(&sent.slots));
        }
    }
}
