//! Unpacking. Time and memory are bounded by the caller's limit, whatever the pack claims.

use std::io::{self, BufRead, BufReader, Read};

use bytes::Bytes;

use super::{record, step};
use crate::limits::KEY_CEILING_BYTES;
use crate::{Change, Content, Invalid, Key};

/// The most history that a frame may ask the decoder to keep: 8 MiB.
const MAX_WINDOW_LOG: u32 = 23;
/// What a change takes in memory besides its key and value, so that many empty ones count too.
const CHANGE_OVERHEAD_BYTES: usize = 64;

/// A pack that gives no changes.
#[derive(Debug, thiserror::Error)]
pub enum BadPack {
    #[error("a pack patches a value that is not held here")]
    WrongBase,
    #[error("a pack unpacks to more than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("a pack is malformed: {0}")]
    Malformed(String),
}

impl From<io::Error> for BadPack {
    fn from(error: io::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

pub(super) fn unpack(pack: &[u8], base: &Content, max_bytes: usize) -> Result<Vec<Change>, BadPack> {
    let mut decoder = zstd::Decoder::with_buffer(pack)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    let (mut records, mut changes) =
        (Records { input: BufReader::new(decoder), max_bytes, used_bytes: 0 }, Vec::new());
    while !records.input.fill_buf()?.is_empty() {
        changes.push(records.change(base)?);
    }
    Ok(changes)
}

struct Records<Input> {
    input: Input,
    max_bytes: usize,
    used_bytes: usize,
}

impl<Input: Read> Records<Input> {
    fn change(&mut self, content: &Content) -> Result<Change, BadPack> {
        let key = self.key()?;
        self.charge(CHANGE_OVERHEAD_BYTES)?;
        let value = match self.number()? {
            record::DELETED => None,
            record::VALUE => {
                let len = self.size()?;
                let mut value = Vec::with_capacity(len);
                self.append(len, &mut value)?;
                Some(value.into())
            }
            record::PATCHED => {
                let base = content.get(self.key()?.as_str()).ok_or(BadPack::WrongBase)?;
                Some(self.patched(base)?)
            }
            _ => return Err(malformed("a record is of no known kind")),
        };
        Ok(Change { key, value })
    }

    fn patched(&mut self, base: &Bytes) -> Result<Bytes, BadPack> {
        let size = self.size()?;
        let (mut value, mut cursor) = (Vec::with_capacity(size), 0);
        while value.len() < size {
            let head = self.number()?;
            let len =
                usize::try_from(head >> step::BITS).ok().filter(|len| (1..=size - value.len()).contains(len));
            let len = len.ok_or_else(|| malformed("a step is empty, or passes the end of its value"))?;
            match head & ((1 << step::BITS) - 1) {
                step::INSERT => self.append(len, &mut value)?,
                step::COPY => match self.stretch(base, &mut cursor, len)? {
                    // A value that was only moved keeps its memory.
                    whole if whole.len() == size && size == base.len() => return Ok(base.clone()),
                    stretch => value.extend_from_slice(stretch),
                },
                step::ADD => {
                    let (stretch, start) = (self.stretch(base, &mut cursor, len)?, value.len());
                    self.append(len, &mut value)?;
                    value[start..]
                        .iter_mut()
                        .zip(stretch)
                        .for_each(|(new, old)| *new = new.wrapping_add(*old));
                }
                _ => return Err(malformed("a step is of no known kind")),
            }
        }
        Ok(value.into())
    }

    /// Reads a move of the cursor, and then takes `len` bytes of the base from there.
    fn stretch<'a>(&mut self, base: &'a [u8], cursor: &mut usize, len: usize) -> Result<&'a [u8], BadPack> {
        let seek = self.number()?;
        let distance = usize::try_from(seek >> 1).unwrap_or(usize::MAX);
        let from = if seek & 1 == 0 { cursor.checked_add(distance) } else { cursor.checked_sub(distance) };
        let (from, stretch) =
            from.and_then(|from| Some((from, base.get(from..)?.get(..len)?))).ok_or(BadPack::WrongBase)?;
        *cursor = from + len;
        Ok(stretch)
    }

    fn key(&mut self) -> Result<Key, BadPack> {
        let (len, mut bytes) = (self.size()?, Vec::new());
        if len > KEY_CEILING_BYTES {
            return Err(malformed("a key is too long"));
        }
        self.append(len, &mut bytes)?;
        let text = str::from_utf8(&bytes).map_err(|_| malformed("a key is not UTF-8"))?;
        text.parse().map_err(|error: Invalid| malformed(&error.to_string()))
    }

    /// Memory that is reserved for a claimed size is touched only as its bytes arrive.
    fn append(&mut self, len: usize, bytes: &mut Vec<u8>) -> Result<(), BadPack> {
        let arrived = self.input.by_ref().take(len as u64).read_to_end(bytes)?;
        if arrived == len { Ok(()) } else { Err(malformed("it ends in the middle of a record")) }
    }

    /// Reads the size of a key or a value, and counts it against the limit.
    fn size(&mut self) -> Result<usize, BadPack> {
        let size = usize::try_from(self.number()?).unwrap_or(usize::MAX);
        self.charge(size).map(|()| size)
    }

    fn charge(&mut self, bytes: usize) -> Result<(), BadPack> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.max_bytes { Err(BadPack::TooLarge(self.max_bytes)) } else { Ok(()) }
    }

    fn number(&mut self) -> Result<u64, BadPack> {
        leb128::read::unsigned(&mut self.input).map_err(|error| malformed(&error.to_string()))
    }
}

fn malformed(cause: &str) -> BadPack {
    BadPack::Malformed(cause.to_owned())
}
