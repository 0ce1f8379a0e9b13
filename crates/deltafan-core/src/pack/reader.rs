//! Unpacking. Time and memory are bounded by the caller's limit, whatever the pack claims.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

use bytes::{Buf, Bytes};

use super::steps::{StepReader, decompress, read_number};
use super::{Changes, record};
use crate::limits::KEY_CEILING_BYTES;
use crate::{Blob, Change, Key, Manifest, Value, ValueHash};

/// What a change takes in memory besides its key and value, so that many empty ones count too.
const CHANGE_OVERHEAD_BYTES: usize = 64;

/// A pack that gives no changes, or a block that does not continue its blob.
#[derive(Debug, thiserror::Error)]
pub enum BadPack {
    #[error("a pack patches a value that is not held here")]
    WrongBase,
    #[error("a pack unpacks to more than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("a pack is malformed: {0}")]
    Malformed(String),
    /// The pack may be good, but this machine could not write what it makes.
    #[error(transparent)]
    Unwritten(io::Error),
}

impl BadPack {
    pub(super) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }
}

impl From<io::Error> for BadPack {
    fn from(error: io::Error) -> Self {
        Self::malformed(error)
    }
}

#[derive(Default)]
pub(super) struct Unpacked {
    pub(super) changes: Vec<Change<Value>>,
    /// The bases that the pack names for blobs, by the index of the blob's change.
    pub(super) bases: HashMap<usize, NamedBase>,
}

/// A value of the receiver's that resembles a blob.
pub(super) struct NamedBase {
    pub(super) key: Key,
    /// The blob's first block, as a patch of that value. It may be empty.
    pub(super) first_block: Bytes,
}

pub(super) fn unpack(changes: &Changes, base: &Manifest, max_bytes: usize) -> Result<Unpacked, BadPack> {
    match changes {
        Changes::Listed(changes) => Ok(Unpacked { changes: changes.to_vec(), ..Unpacked::default() }),
        Changes::Packed(pack) => Records { input: decompress(pack)?, max_bytes, used_bytes: 0 }.read(base),
        Changes::InBlob(records) => {
            let input = Pieces { rest: records.pieces(0..records.len()), piece: Bytes::new() };
            Records { input, max_bytes, used_bytes: 0 }.read(base)
        }
    }
}

struct Records<Input> {
    input: Input,
    max_bytes: usize,
    used_bytes: usize,
}

impl<Input: BufRead> Records<Input> {
    fn read(mut self, content: &Manifest) -> Result<Unpacked, BadPack> {
        let mut unpacked = Unpacked::default();
        while !self.input.fill_buf()?.is_empty() {
            let key = self.key()?.ok_or_else(|| BadPack::malformed("a key is empty"))?;
            self.charge(CHANGE_OVERHEAD_BYTES)?;
            let value = match read_number(&mut self.input)? {
                record::DELETED => None,
                record::VALUE => Some(self.string(usize::MAX)?.into()),
                record::PATCHED => {
                    let base = self.key()?.and_then(|key| content.get(key.as_str()));
                    Some(self.patched(base.ok_or(BadPack::WrongBase)?)?.into())
                }
                record::BLOB => {
                    let blob = self.blob()?;
                    let base_key = self.key()?;
                    let first_block = self.string(usize::MAX)?;
                    if let Some(key) = base_key {
                        unpacked.bases.insert(unpacked.changes.len(), NamedBase { key, first_block });
                    }
                    Some(blob.into())
                }
                _ => return Err(BadPack::malformed("a record is of no known kind")),
            };
            unpacked.changes.push(Change { key, value });
        }
        Ok(unpacked)
    }

    fn patched(&mut self, base: &Value) -> Result<Bytes, BadPack> {
        let size = self.size()?;
        let mut value = Vec::with_capacity(size);
        let mut steps = StepReader::new(Some(base), size as u64);
        while !steps.is_full() {
            steps.step(&mut self.input, &mut value)?;
        }
        // A value that was only moved to another key shares its memory with the old one.
        Ok(base.in_memory().filter(|base| **base == value).cloned().unwrap_or_else(|| value.into()))
    }

    fn blob(&mut self) -> Result<Blob, BadPack> {
        let mut hash = [0; 32];
        self.input.read_exact(&mut hash)?;
        self.charge(hash.len())?;
        let blob = Blob::new(ValueHash::from_bytes(hash), read_number(&mut self.input)?);
        blob.ok_or_else(|| BadPack::malformed("a blob is empty, or larger than any value may be"))
    }

    /// `None` for an empty string.
    fn key(&mut self) -> Result<Option<Key>, BadPack> {
        let bytes = self.string(KEY_CEILING_BYTES)?;
        let text = str::from_utf8(&bytes).map_err(|_| BadPack::malformed("a key is not UTF-8"))?;
        (!text.is_empty()).then(|| text.parse().map_err(BadPack::malformed)).transpose()
    }

    /// Memory that is reserved for a claimed size is touched only as its bytes arrive.
    fn string(&mut self, max_len: usize) -> Result<Bytes, BadPack> {
        let len = Some(self.size()?).filter(|len| *len <= max_len);
        let len = len.ok_or_else(|| BadPack::malformed("a key is too long"))?;
        let mut bytes = Vec::with_capacity(len);
        let arrived = self.input.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        if arrived == len {
            Ok(bytes.into())
        } else {
            Err(BadPack::malformed("it ends in the middle of a record"))
        }
    }

    /// Reads the size of a key or a value, and counts it against the limit.
    fn size(&mut self) -> Result<usize, BadPack> {
        let size = usize::try_from(read_number(&mut self.input)?).unwrap_or(usize::MAX);
        self.charge(size).map(|()| size)
    }

    fn charge(&mut self, bytes: usize) -> Result<(), BadPack> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.max_bytes { Err(BadPack::TooLarge(self.max_bytes)) } else { Ok(()) }
    }
}

/// Reads a value's pieces as one stream.
struct Pieces<Rest> {
    piece: Bytes,
    rest: Rest,
}

impl<Rest: Iterator<Item = io::Result<Bytes>>> BufRead for Pieces<Rest> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.piece.is_empty() {
            self.piece = self.rest.next().transpose()?.unwrap_or_default();
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, len: usize) {
        self.piece.advance(len);
    }
}

impl<Rest: Iterator<Item = io::Result<Bytes>>> Read for Pieces<Rest> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Read::read(&mut self.fill_buf()?, buffer).inspect(|len| self.consume(*len))
    }
}
