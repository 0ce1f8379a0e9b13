//! Finding what a value has in common with its base.
//!
//! zstd can make patches too, but its decoders for JavaScript cannot apply them, and it reads every byte of
//! both values through its match finder. This compares memory until the values differ, and searches only there.

use std::cell::OnceCell;

/// The base is indexed by blocks of this size.
const BLOCK_BYTES: usize = 16;
/// A larger base has only some of its blocks indexed.
const MAX_INDEXED_BLOCKS: usize = 1 << 22;
/// A shorter match saves less than the compression of the bytes around it loses.
const MIN_MATCH_BYTES: usize = 32;
/// A similar stretch ends where this many bytes in a row are equal, since a copy is then cheaper.
const LONG_RUN_BYTES: usize = 256;
/// A stretch is similar if its equal bytes lead the others by this many. It ends where they have lost this much of
/// their best lead.
const SIMILARITY_MARGIN: isize = 16;
/// After each try, the search skips one byte for this many that it has gone without a match. So values that have
/// nothing in common cost little.
const SKIP_FRACTION: usize = 256;
const MAX_SKIP_BYTES: usize = 4096;

/// The next stretch of a value.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step<'a> {
    Insert(&'a [u8]),
    Copy {
        from: usize,
        len: usize,
    },
    /// These bytes mostly equal those of the base at `from`, as where a program's addresses have moved.
    Resemble {
        from: usize,
        bytes: &'a [u8],
    },
}

impl Step<'_> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Insert(bytes) | Self::Resemble { bytes, .. } => bytes.len(),
            Self::Copy { len, .. } => *len,
        }
    }

    /// Where it reads the base, if it does.
    pub(super) fn from(&self) -> Option<usize> {
        if let Self::Copy { from, .. } | Self::Resemble { from, .. } = self { Some(*from) } else { None }
    }

    /// A step of at most `at` bytes, and the rest of this one.
    pub(super) fn split(self, at: usize) -> (Self, Option<Self>) {
        let part = |start, end| match self {
            Self::Insert(bytes) => Self::Insert(&bytes[start..end]),
            Self::Copy { from, .. } => Self::Copy { from: from + start, len: end - start },
            Self::Resemble { from, bytes } => {
                Self::Resemble { from: from + start, bytes: &bytes[start..end] }
            }
        };
        (part(0, at.min(self.len())), (at < self.len()).then(|| part(at, self.len())))
    }
}

/// Calls `emit` with steps that make `value`, none of them empty.
pub(super) fn find_steps<'a, Fault>(
    base: &[u8],
    value: &'a [u8],
    mut emit: impl FnMut(Step<'a>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let search = Search { base, index: OnceCell::new() };
    let mut place = Place { at: 0, from: 0 };
    while place.at < value.len() {
        // Long matches are found first. Lines of the same width resemble each other wherever they stand. So after an
        // inserted line, a search for the next similar bytes would compare the wrong lines to the very end.
        let long = search.next_match(value, place, LONG_RUN_BYTES);
        let before_long = &value[..long.as_ref().map_or(value.len(), |long| long.start.at)];
        loop {
            let Place { at, from } = place;
            let len = similar_len(&base[from..], &before_long[at..]);
            if len > 0 {
                emit(Step::Resemble { from, bytes: &value[at..at + len] })?;
                place = place.after(len);
            }
            let Some(short) = search.next_match(before_long, place, MIN_MATCH_BYTES) else { break };
            place = short.emit(&value[place.at..short.start.at], &mut emit)?;
        }
        let unmatched = &before_long[place.at..];
        match long {
            Some(long) => place = long.emit(unmatched, &mut emit)?,
            None if unmatched.is_empty() => break,
            None => return emit(Step::Insert(unmatched)),
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Place {
    /// An offset in the value.
    at: usize,
    /// An offset in the base.
    from: usize,
}

impl Place {
    fn after(self, len: usize) -> Self {
        Self { at: self.at + len, from: self.from + len }
    }
}

/// The value equals the base from `start` on, for `len` bytes.
struct Match {
    start: Place,
    len: usize,
}

impl Match {
    /// Emits the `unmatched` bytes before it, and then itself. Returns its end.
    fn emit<'a, Fault>(
        &self,
        unmatched: &'a [u8],
        emit: &mut impl FnMut(Step<'a>) -> Result<(), Fault>,
    ) -> Result<Place, Fault> {
        if !unmatched.is_empty() {
            emit(Step::Insert(unmatched))?;
        }
        emit(Step::Copy { from: self.start.from, len: self.len })?;
        Ok(self.start.after(self.len))
    }
}

struct Search<'a> {
    base: &'a [u8],
    index: OnceCell<Index>,
}

impl Search<'_> {
    /// The first match of at least `least_len` bytes past `done`, where the last step ended.
    fn next_match(&self, value: &[u8], done: Place, least_len: usize) -> Option<Match> {
        let stride = Index::stride(self.base);
        let mut at = done.at;
        loop {
            // One of this many places in a row lines up with an indexed block.
            for at in at..at + stride {
                let block = value.get(at..)?.first_chunk()?;
                let match_with = |from| {
                    self.match_at(value, done.at, Place { at, from }).filter(|found| found.len >= least_len)
                };
                // In a base that repeats itself, the places after a replacement or an insertion are the best guesses.
                let guesses = [done.from + (at - done.at), done.from].map(match_with);
                let best = guesses.into_iter().flatten().max_by_key(|found| found.len);
                if best.as_ref().is_some_and(|found| found.len >= LONG_RUN_BYTES) {
                    return best;
                }
                let indexed = match_with(self.index.get_or_init(|| Index::of(self.base)).find(block));
                if let Some(found) = indexed.into_iter().chain(best).max_by_key(|found| found.len) {
                    return Some(found);
                }
            }
            at += stride + ((at - done.at) / SKIP_FRACTION).min(MAX_SKIP_BYTES);
        }
    }

    /// The match around `place`, which reaches back no further than `earliest` in the value.
    fn match_at(&self, value: &[u8], earliest: usize, place: Place) -> Option<Match> {
        let Place { at, from } = place;
        let (base_before, base_after) = self.base.split_at_checked(from)?;
        if base_after.first_chunk::<BLOCK_BYTES>()? != value[at..].first_chunk()? {
            return None;
        }
        let pairs = base_before.iter().rev().zip(value[earliest..at].iter().rev());
        let before = pairs.take_while(|(old, new)| old == new).count();
        let len = before + equal_len(base_after, &value[at..]);
        Some(Match { start: Place { at: at - before, from: from - before }, len })
    }
}

/// Where in the base a block may be. Of blocks with one hash, the first is kept.
struct Index {
    blocks: Vec<u32>,
    stride: usize,
}

impl Index {
    fn stride(base: &[u8]) -> usize {
        base.len().div_ceil(MAX_INDEXED_BLOCKS).max(BLOCK_BYTES)
    }

    fn of(base: &[u8]) -> Self {
        let stride = Self::stride(base);
        let mut index = Self { blocks: vec![0; 2 * (base.len() / stride) + 1], stride };
        for (number, chunk) in base.chunks(stride).enumerate().rev() {
            if let Some(block) = chunk.first_chunk() {
                let place = index.place_of(block);
                index.blocks[place] = number as u32;
            }
        }
        index
    }

    fn find(&self, block: &[u8; BLOCK_BYTES]) -> usize {
        self.blocks[self.place_of(block)] as usize * self.stride
    }

    fn place_of(&self, block: &[u8; BLOCK_BYTES]) -> usize {
        const ODD_MIX: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        let hash = u128::from_le_bytes(*block).wrapping_mul(ODD_MIX) >> 96;
        ((hash as u64 * self.blocks.len() as u64) >> 32) as usize
    }
}

/// The length of the start that the two have in common.
fn equal_len(old: &[u8], new: &[u8]) -> usize {
    const CHUNK_BYTES: usize = 64;
    let (old_chunks, _) = old.as_chunks::<CHUNK_BYTES>();
    let (new_chunks, _) = new.as_chunks::<CHUNK_BYTES>();
    let chunks = old_chunks.iter().zip(new_chunks);
    let whole = CHUNK_BYTES * chunks.take_while(|(old, new)| old == new).count();
    whole + old[whole..].iter().zip(&new[whole..]).take_while(|(old, new)| old == new).count()
}

/// The length of the start in which the two are mostly equal, up to the next long run of equal bytes.
fn similar_len(old: &[u8], new: &[u8]) -> usize {
    // The number of equal bytes so far, minus that of the others.
    let mut lead = 0;
    let mut best_lead = 0;
    let mut best_len = 0;
    // The number of equal bytes in a row.
    let mut run = 0;
    for (len, (old, new)) in (1..).zip(old.iter().zip(new)) {
        if old == new {
            lead += 1;
            run += 1;
        } else {
            lead -= 1;
            run = 0;
        }
        if run == LONG_RUN_BYTES {
            return len - run;
        } else if lead > best_lead {
            best_lead = lead;
            best_len = len;
        } else if lead < best_lead - SIMILARITY_MARGIN || len - best_len > LONG_RUN_BYTES {
            // Without the second test, values in which every other byte agrees would be compared to their ends,
            // again after every short match.
            break;
        }
    }
    if best_lead >= SIMILARITY_MARGIN { best_len } else { 0 }
}
