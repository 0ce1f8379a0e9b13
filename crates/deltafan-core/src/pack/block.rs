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

/// A block carries about this many bytes that its receiver lacks. zstd's own window is no larger.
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

/// A value with the chunks that it is cut into.
#[derive(Clone, Copy)]
pub struct Chunked<'a> {
    pub value: &'a Value,
    pub chunks: &'a [Chunk],
}

/// Writes the bytes that `block` makes to `out`. They may be at most `room`. If the block is broken, all that comes
/// before the fault is still written.
pub fn read(block: &[u8], base: Option<&Value>, room: u64, out: &mut impl Write) -> Result<(), BadPack> {
    let mut input = decompress(block)?;
    let mut steps = StepReader::new(base, room);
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
    Ok(Block { bytes: compress(&steps)?, is_patch: false })
}

/// The block from `offset` for a receiver that holds `base`. Only the chunks that differ are read.
pub fn patch(target: Chunked, base: Chunked, offset: u64, block_bytes: u64) -> io::Result<Block> {
    let plan = Plan::new(target.chunks, base.chunks, offset, block_bytes);
    let new_ranges = plan.runs.iter().filter(|run| !run.is_shared).map(|run| run.range.clone());
    let new = Joined::read(target.value, new_ranges)?;
    let old = Joined::read(base.value, plan.window)?;
    let mut found = VecDeque::new();
    let Ok(()) = find_steps(&old.bytes, &new.bytes, |step| {
        found.push_back(step);
        Ok::<_, std::convert::Infallible>(())
    });

    let mut out = Vec::new();
    let mut made_bytes = 0;
    let mut inserted_bytes = 0;
    let mut steps = StepWriter::new(&mut out);
    for Run { range, is_shared } in plan.runs {
        let mut left = (range.end - range.start) as usize;
        made_bytes += left;
        if is_shared {
            steps.copy(range.start, left as u64)?;
            continue;
        }
        // The steps were found in joined bytes. Each is split wherever two stretches meet, in the value or in the base.
        while left > 0
            && let Some(step) = found.pop_front()
        {
            let (place, unbroken) = step.from().map_or((0, left), |from| old.locate(from));
            let (step, rest) = step.split(left.min(unbroken));
            if let Some(rest) = rest {
                found.push_front(rest);
            }
            left -= step.len();
            match step {
                Step::Insert(bytes) => steps.insert(bytes).map(|()| inserted_bytes += bytes.len()),
                Step::Copy { len, .. } => steps.copy(place, len as u64),
                Step::Resemble { from, bytes } => steps.add(place, &old.bytes[from..], bytes),
            }?;
        }
    }
    steps.finish()?;
    Ok(Block { bytes: compress(&out)?, is_patch: inserted_bytes <= made_bytes / 2 })
}

fn compress(steps: &[u8]) -> io::Result<Bytes> {
    let bytes = zstd::bulk::compress(steps, zstd::DEFAULT_COMPRESSION_LEVEL)?;
    Ok(bytes.into_boxed_slice().into())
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

/// A chunk, with the bytes of its value that it covers.
struct Placed {
    hash: ValueHash,
    range: Range<u64>,
}

impl Plan {
    /// A block ends where the value's new bytes, counted from its start, pass a multiple of `block_bytes`.
    fn new(chunks: &[Chunk], base_chunks: &[Chunk], offset: u64, block_bytes: u64) -> Self {
        let base: Vec<_> = placed(base_chunks).collect();
        // Reversed, so that the first of several equal chunks stays in the map.
        let by_hash: HashMap<_, _> =
            base.iter().enumerate().map(|(index, chunk)| (chunk.hash, index)).rev().collect();
        let mut runs = Vec::new();
        let mut next_in_base = 0;
        let mut new_bytes = 0;
        let mut new_bytes_before = 0;
        for Placed { hash, range } in placed(chunks) {
            // Of equal chunks, the one that continues the last copy is the cheapest.
            let continues = base.get(next_in_base).is_some_and(|next| next.hash == hash);
            let shared = if continues { Some(next_in_base) } else { by_hash.get(&hash).copied() };
            let block_number = new_bytes / block_bytes;
            match shared {
                Some(index) => next_in_base = index + 1,
                None => new_bytes += range.end - range.start,
            }
            if range.end <= offset {
                new_bytes_before = new_bytes;
                continue;
            }
            let source = shared.map_or(&range, |index| &base[index].range);
            let start = source.start + offset.saturating_sub(range.start);
            runs.push(Run { range: start..source.end, is_shared: shared.is_some() });
            if new_bytes / block_bytes > block_number {
                break;
            }
        }
        if new_bytes == new_bytes_before {
            return Self { runs, window: Vec::new() };
        }

        let new_chunks = chunks.iter().filter(|chunk| !by_hash.contains_key(&chunk.sha256));
        let all_new_bytes: u64 = new_chunks.map(|chunk| u64::from(chunk.len)).sum();
        let middle = (new_bytes_before + new_bytes) as f64 / 2.0;
        Self { runs, window: window(chunks, &base, middle / all_new_bytes.max(1) as f64) }
    }
}

/// The part of the base to search for a block that is `progress` (0 to 1) of the way through the value's new bytes.
///
/// New chunks are usually edits of the chunks that the value has dropped, in the same order. So the window is just as
/// far through the dropped chunks.
fn window(chunks: &[Chunk], base: &[Placed], progress: f64) -> Vec<Range<u64>> {
    let kept: HashSet<_> = chunks.iter().map(|chunk| chunk.sha256).collect();
    let dropped = || base.iter().filter(|chunk| !kept.contains(&chunk.hash)).map(|chunk| chunk.range.clone());
    let dropped_bytes: u64 = dropped().map(|range| range.end - range.start).sum();
    let middle = (progress * dropped_bytes as f64) as u64;
    let start = middle.saturating_sub(WINDOW_BYTES / 2).min(dropped_bytes.saturating_sub(WINDOW_BYTES));

    let mut window = Vec::new();
    let mut passed = 0;
    for range in dropped() {
        passed += range.end - range.start;
        if (start + 1..=start + WINDOW_BYTES).contains(&passed) {
            window.push(range);
        }
    }
    window
}

fn placed(chunks: &[Chunk]) -> impl Iterator<Item = Placed> {
    chunks.iter().scan(0, |end, chunk| {
        let start = std::mem::replace(end, *end + u64::from(chunk.len));
        Some(Placed { hash: chunk.sha256, range: start..*end })
    })
}

/// Some stretches of a value, one after another.
struct Joined {
    bytes: Vec<u8>,
    ends: Vec<StretchEnd>,
}

struct StretchEnd {
    in_joined: usize,
    in_value: u64,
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
            joined.ends.push(StretchEnd { in_joined: joined.bytes.len(), in_value: end });
        }
        Ok(joined)
    }

    /// Where in the value the byte at `index` is, and how many bytes its stretch has from there on.
    fn locate(&self, index: usize) -> (u64, usize) {
        let end = &self.ends[self.ends.partition_point(|end| end.in_joined <= index)];
        let rest = end.in_joined - index;
        (end.in_value - rest as u64, rest)
    }
}
