//! Blocks: how a blob travels. Each is one zstd frame of steps that continue the blob from some offset.
//!
//! A block depends on no other, so a download can go on from any byte and at any server. Blocks end at fixed
//! places, so that all who fetch the same ask for the same.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, BufRead, Write};
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::BadPack;
use super::patch::{Step, find_steps};
use super::steps::{StepReader, StepWriter, decompress};
use crate::chunk::Chunk;
use crate::{Value, ValueHash};

/// A block tells of about this many bytes that its receiver lacks. zstd's own window is no larger.
pub const BLOCK_BYTES: u64 = 2 << 20;
/// No block is larger.
pub const MAX_BLOCK_BYTES: usize = 4 << 20;
/// The most of a base that is searched for one block.
const WINDOW_BYTES: u64 = 8 << 20;

/// Which block is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockName {
    pub blob: ValueHash,
    /// A value that the receiver holds. The sender need not use it.
    pub base: Option<ValueHash>,
    /// The bytes of the blob that the receiver has.
    pub offset: u64,
}

/// One block, as its sender has it.
#[derive(Clone, Debug)]
pub struct Block {
    pub bytes: Bytes,
    /// Whether at least half of what it makes comes from the base.
    pub is_patch: bool,
}

/// Adds what `block` makes to `out`, which lacks `room` bytes. All that comes before a fault is written.
pub fn read(block: &[u8], base: Option<&Value>, room: u64, out: &mut impl Write) -> Result<(), BadPack> {
    let (mut input, mut steps) = (decompress(block)?, StepReader::new(base, room));
    loop {
        steps.step(&mut input, out)?;
        if input.fill_buf()?.is_empty() {
            return Ok(());
        }
    }
}

/// The block from `offset` to the next multiple of `block_bytes`, for a receiver without a base.
pub fn plain(value: &Value, offset: u64, block_bytes: u64) -> io::Result<Block> {
    let end = (offset / block_bytes).saturating_add(1).saturating_mul(block_bytes).min(value.len());
    let mut steps = Vec::new();
    StepWriter::new(&mut steps).insert(&value.read(offset..end)?)?;
    compress(&steps, false)
}

/// The block from `offset` for a receiver that holds `base`. Only the chunks that differ are read.
pub fn patch(
    (value, chunks): (&Value, &[Chunk]),
    (base, base_chunks): (&Value, &[Chunk]),
    offset: u64,
    block_bytes: u64,
) -> io::Result<Block> {
    let plan = Plan::new(chunks, base_chunks, offset, block_bytes);
    let new_ranges = plan.runs.iter().filter(|run| !run.is_shared).map(|run| run.range.clone());
    let (new, old) = (Joined::read(value, new_ranges)?, Joined::read(base, plan.window)?);
    let mut found = VecDeque::new();
    let Ok(()) = find_steps(&old.bytes, &new.bytes, |step| {
        found.push_back(step);
        Ok::<_, std::convert::Infallible>(())
    });

    let (mut out, mut made_bytes, mut inserted_bytes) = (Vec::new(), 0, 0);
    let mut steps = StepWriter::new(&mut out);
    for Run { range, is_shared } in plan.runs {
        let mut left = (range.end - range.start) as usize;
        made_bytes += left;
        if is_shared {
            steps.copy(range.start, left as u64)?;
            continue;
        }
        // A step that was found in the joined bytes is cut at the seams of both sides.
        while left > 0
            && let Some(step) = found.pop_front()
        {
            let (place, unbroken) = step.from().map_or((0, left), |from| old.locate(from));
            let (step, rest) = step.split(left.min(unbroken));
            rest.into_iter().for_each(|rest| found.push_front(rest));
            left -= step.len();
            match step {
                Step::Insert(bytes) => steps.insert(bytes).map(|()| inserted_bytes += bytes.len()),
                Step::Copy { len, .. } => steps.copy(place, len as u64),
                Step::Resemble { from, bytes } => steps.add(place, &old.bytes[from..], bytes),
            }?;
        }
    }
    steps.finish()?;
    compress(&out, inserted_bytes <= made_bytes / 2)
}

fn compress(steps: &[u8], is_patch: bool) -> io::Result<Block> {
    let bytes = zstd::bulk::compress(steps, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    Ok(Block { bytes: bytes.into_boxed_slice().into(), is_patch })
}

/// What a block is made of, as far as the lists of chunks tell.
struct Plan {
    runs: Vec<Run>,
    /// The stretches of the base in which to look for what is not shared.
    window: Vec<Range<u64>>,
}

/// The next bytes of the value: a range of the base if they are shared, and else of the value.
struct Run {
    range: Range<u64>,
    is_shared: bool,
}

impl Plan {
    fn new(chunks: &[Chunk], base_chunks: &[Chunk], offset: u64, block_bytes: u64) -> Self {
        let base: Vec<_> = placed(base_chunks).collect();
        let by_hash: HashMap<_, _> = base.iter().enumerate().map(|(index, it)| (it.0, index)).rev().collect();
        let (mut runs, mut next_in_base) = (Vec::new(), 0);
        let (mut new_bytes, mut new_bytes_before) = (0, 0);
        for (hash, range) in placed(chunks) {
            // Of equal chunks, the one that continues the last copy is the cheapest.
            let continuing = Some(next_in_base).filter(|next| base.get(*next).is_some_and(|it| it.0 == hash));
            let shared = continuing.or_else(|| by_hash.get(&hash).copied());
            next_in_base = shared.map_or(next_in_base, |index| index + 1);
            let block_number = new_bytes / block_bytes;
            new_bytes += if shared.is_none() { range.end - range.start } else { 0 };
            if range.end <= offset {
                new_bytes_before = new_bytes;
                continue;
            }
            let source = shared.map_or(&range, |index| &base[index].1);
            let start = source.start + offset.saturating_sub(range.start);
            runs.push(Run { range: start..source.end, is_shared: shared.is_some() });
            if new_bytes / block_bytes > block_number {
                break;
            }
        }

        // New chunks are made of those that the value has dropped, and mostly in their order.
        let kept: HashSet<_> = chunks.iter().map(|chunk| chunk.sha256).collect();
        let dropped = || base.iter().filter(|it| !kept.contains(&it.0)).map(|it| it.1.clone());
        let all_new =
            chunks.iter().filter(|it| !by_hash.contains_key(&it.sha256)).map(|it| u64::from(it.len));
        let dropped_bytes: u64 = dropped().map(|range| range.end - range.start).sum();
        let progress = (new_bytes_before + new_bytes) as f64 / 2.0 / all_new.sum::<u64>().max(1) as f64;
        let start = ((progress * dropped_bytes as f64) as u64).saturating_sub(WINDOW_BYTES / 2);
        let (start, mut passed) = (start.min(dropped_bytes.saturating_sub(WINDOW_BYTES)), 0);
        let is_near = |range: &Range<u64>| {
            passed += range.end - range.start;
            new_bytes > new_bytes_before && (start + 1..=start + WINDOW_BYTES).contains(&passed)
        };
        Self { runs, window: dropped().filter(is_near).collect() }
    }
}

fn placed(chunks: &[Chunk]) -> impl Iterator<Item = (ValueHash, Range<u64>)> {
    chunks.iter().scan(0, |end, chunk| {
        let start = std::mem::replace(end, *end + u64::from(chunk.len));
        Some((chunk.sha256, start..*end))
    })
}

/// Some stretches of a value, one after another.
struct Joined {
    bytes: Vec<u8>,
    /// Where each stretch ends: in `bytes`, and in the value.
    ends: Vec<(usize, u64)>,
}

impl Joined {
    fn read(value: &Value, ranges: impl IntoIterator<Item = Range<u64>>) -> io::Result<Self> {
        let ranges: Vec<_> = ranges.into_iter().collect();
        let size = ranges.iter().map(|range| (range.end - range.start) as usize).sum();
        let mut joined = Self { bytes: Vec::with_capacity(size), ends: Vec::new() };
        for touching in ranges.chunk_by(|before, after| before.end == after.start) {
            let end = touching[touching.len() - 1].end;
            for piece in value.pieces(touching[0].start..end) {
                joined.bytes.extend_from_slice(&piece?);
            }
            joined.ends.push((joined.bytes.len(), end));
        }
        Ok(joined)
    }

    /// Where in the value the byte at `index` is, and how many follow it there without a seam.
    fn locate(&self, index: usize) -> (u64, usize) {
        let (end, end_in_value) = self.ends[self.ends.partition_point(|(end, _)| *end <= index)];
        (end_in_value - (end - index) as u64, end - index)
    }
}
