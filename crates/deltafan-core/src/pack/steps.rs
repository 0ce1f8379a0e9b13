//! The steps that make a value from its base, as bytes. Packs and blocks both hold them.

use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;

use super::BadPack;
use crate::Value;

/// The most history that a frame may ask the decoder to keep: 8 MiB.
const MAX_WINDOW_LOG: u32 = 23;
/// The low bits of a step's first number are its kind. The others are its length.
const KIND_BITS: u32 = 2;
const INSERT: u64 = 0;
const COPY: u64 = 1;
const ADD: u64 = 2;

pub(super) fn decompress(frame: &[u8]) -> io::Result<impl BufRead> {
    let mut decoder = zstd::Decoder::with_buffer(frame)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    Ok(BufReader::with_capacity(zstd::Decoder::<&[u8]>::recommended_output_size(), decoder))
}

pub(super) fn write_number(out: &mut impl Write, number: u64) -> io::Result<()> {
    leb128::write::unsigned(out, number).map(drop)
}

pub(super) fn read_number(input: &mut impl BufRead) -> Result<u64, BadPack> {
    leb128::read::unsigned(input).map_err(BadPack::malformed)
}

/// Writes the steps of one value. Call [`StepWriter::finish`] after the last.
pub(super) struct StepWriter<'a, Out> {
    out: &'a mut Out,
    /// Where in the base the last step ended. The next step gives its start relative to this.
    base_offset: u64,
    /// A copy waits here, since the next step may continue it.
    copy: Range<u64>,
}

impl<'a, Out: Write> StepWriter<'a, Out> {
    pub(super) fn new(out: &'a mut Out) -> Self {
        Self { out, base_offset: 0, copy: 0..0 }
    }

    pub(super) fn insert(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.finish()?;
        write_number(self.out, (bytes.len() as u64) << KIND_BITS | INSERT)?;
        self.out.write_all(bytes)
    }

    pub(super) fn copy(&mut self, from: u64, len: u64) -> io::Result<()> {
        if from != self.copy.end {
            self.finish()?;
            self.copy = from..from;
        }
        self.copy.end += len;
        Ok(())
    }

    /// Writes `new` as its differences from `old`, which stands at `from` in the base.
    pub(super) fn add(&mut self, from: u64, old: &[u8], new: &[u8]) -> io::Result<()> {
        self.finish()?;
        self.head(ADD, from..from + new.len() as u64)?;
        self.out.write_all(&new.iter().zip(old).map(|(new, old)| new.wrapping_sub(*old)).collect::<Vec<u8>>())
    }

    pub(super) fn finish(&mut self) -> io::Result<()> {
        let copy = std::mem::take(&mut self.copy);
        if copy.is_empty() { Ok(()) } else { self.head(COPY, copy) }
    }

    fn head(&mut self, kind: u64, in_base: Range<u64>) -> io::Result<()> {
        let Range { start, end } = in_base;
        let base_offset = std::mem::replace(&mut self.base_offset, end);
        write_number(self.out, (end - start) << KIND_BITS | kind)?;
        write_number(self.out, base_offset.abs_diff(start) << 1 | u64::from(start < base_offset))
    }
}

/// Reads the steps of one value, and gives the bytes that they make as soon as they are known.
pub(super) struct StepReader<'a> {
    base: Option<&'a Value>,
    base_offset: u64,
    /// The bytes that the value still lacks.
    room: u64,
}

impl<'a> StepReader<'a> {
    pub(super) fn new(base: Option<&'a Value>, room: u64) -> Self {
        Self { base, base_offset: 0, room }
    }

    pub(super) fn is_full(&self) -> bool {
        self.room == 0
    }

    pub(super) fn step(&mut self, input: &mut impl BufRead, out: &mut impl Write) -> Result<(), BadPack> {
        let head = read_number(input)?;
        let kind = head & ((1 << KIND_BITS) - 1);
        let mut len = head >> KIND_BITS;
        if !(1..=self.room).contains(&len) || kind > ADD {
            return Err(BadPack::malformed(
                "a step is empty, of no known kind, or passes the end of its value",
            ));
        }
        self.room -= len;
        let stretch = if kind == INSERT { None } else { Some(self.take_stretch(input, len)?) };
        if let (COPY, Some((base, from))) = (kind, stretch) {
            for piece in base.pieces(from..from + len) {
                out.write_all(&piece.map_err(|_| BadPack::WrongBase)?).map_err(BadPack::Unwritten)?;
            }
            return Ok(());
        }
        while len > 0 {
            let arrived = input.fill_buf()?;
            let arrived = &arrived[..(arrived.len() as u64).min(len) as usize];
            let written = match stretch {
                _ if arrived.is_empty() => return Err(BadPack::malformed("it ends in the middle of a step")),
                None => out.write_all(arrived),
                Some((base, _)) => {
                    let from = self.base_offset - len;
                    let old = base.read(from..from + arrived.len() as u64).map_err(|_| BadPack::WrongBase)?;
                    out.write_all(
                        &arrived.iter().zip(old).map(|(new, old)| new.wrapping_add(old)).collect::<Vec<u8>>(),
                    )
                }
            };
            written.map_err(BadPack::Unwritten)?;
            let taken = arrived.len();
            input.consume(taken);
            len -= taken as u64;
        }
        Ok(())
    }

    /// Reads where in the base a step of `len` bytes starts. Returns the base and that offset.
    fn take_stretch(&mut self, input: &mut impl BufRead, len: u64) -> Result<(&'a Value, u64), BadPack> {
        // The lowest bit is the direction, and the others are the distance.
        let seek = read_number(input)?;
        let base = self.base.ok_or(BadPack::WrongBase)?;
        let from = if seek & 1 == 0 {
            self.base_offset.checked_add(seek >> 1)
        } else {
            self.base_offset.checked_sub(seek >> 1)
        };
        let from = from.filter(|from| from.saturating_add(len) <= base.len()).ok_or(BadPack::WrongBase)?;
        self.base_offset = from + len;
        Ok((base, from))
    }
}
