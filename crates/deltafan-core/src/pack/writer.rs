//! Making a pack.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};

use bytes::Bytes;

use super::patch::{Step, find_steps};
use super::{record, step};
use crate::{Change, Content, Key};

/// A shorter value is not worth a search.
const MIN_PATCHED_BYTES: usize = 128;
/// Nor is a base of this many times the value's size, since a search reads all of it.
const MAX_BASE_RATIO: usize = 64;

/// `changes` lead from `base` to `target`. `None` if the pack would have more than `max_bytes`.
pub(super) fn pack(base: &Content, target: &Content, changes: &[Change], max_bytes: usize) -> Option<Bytes> {
    let encoder =
        zstd::Encoder::new(Limited { bytes: Vec::new(), max_bytes }, zstd::DEFAULT_COMPRESSION_LEVEL);
    let (mut records, bases) = (Records(BufWriter::new(encoder.ok()?)), Bases::new(base, changes));
    for Change { key, value } in changes {
        let patched = value.as_ref().and_then(|_| bases.for_value(key, target));
        records.write(key, value.as_deref(), patched).ok()?;
    }
    Some(records.0.into_inner().ok()?.finish().ok()?.bytes.into_boxed_slice().into())
}

/// The receiver's values that the changes replace or delete. A file that was moved is among those.
struct Bases<'a> {
    content: &'a Content,
    by_hash: HashMap<&'a [u8; 32], &'a Key>,
    deleted_by_len: BTreeMap<usize, &'a Key>,
}

impl<'a> Bases<'a> {
    fn new(content: &'a Content, changes: &'a [Change]) -> Self {
        let mut bases = Self { content, by_hash: HashMap::new(), deleted_by_len: BTreeMap::new() };
        for Change { key, value } in changes.iter().filter(|_| !content.is_empty()) {
            let old = content.get_hashed(key.as_str()).filter(|(old, _)| old.len() >= MIN_PATCHED_BYTES);
            if let Some((old, hash)) = old {
                bases.by_hash.insert(hash, key);
                bases.deleted_by_len.extend(value.is_none().then_some((old.len(), key)));
            }
        }
        bases
    }

    /// An equal value, or else the key's own, or else the deleted one that is nearest in size.
    fn for_value(&self, key: &'a Key, target: &Content) -> Option<(&'a Key, &'a [u8])> {
        if self.by_hash.is_empty() {
            return None;
        }
        let (value, hash) = target.get_hashed(key.as_str())?;
        let len = Some(value.len()).filter(|len| *len >= MIN_PATCHED_BYTES)?;
        let nearest = || {
            let (below, above) =
                (self.deleted_by_len.range(len / 2..len), self.deleted_by_len.range(len..2 * len));
            let neighbours = below.rev().take(1).chain(above.take(1));
            neighbours.min_by_key(|(own, _)| own.abs_diff(len)).map(|(_, key)| *key)
        };
        let own = || self.content.get(key.as_str()).map(|_| key);
        let base = self.by_hash.get(hash).copied().or_else(own).or_else(nearest)?;
        Some((base, self.content.get(base.as_str()).filter(|base| base.len() / MAX_BASE_RATIO <= len)?))
    }
}

struct Records<Out>(Out);

impl<Out: Write> Records<Out> {
    fn write(&mut self, key: &Key, value: Option<&[u8]>, base: Option<(&Key, &[u8])>) -> io::Result<()> {
        self.sized(key.as_str().as_bytes())?;
        match (value, base) {
            (None, _) => self.number(record::DELETED),
            (Some(value), None) => self.number(record::VALUE).and_then(|()| self.sized(value)),
            (Some(value), Some((base_key, base))) => {
                self.number(record::PATCHED)?;
                self.sized(base_key.as_str().as_bytes())?;
                self.number(value.len() as u64)?;
                self.patch(base, value)
            }
        }
    }

    fn patch(&mut self, base: &[u8], value: &[u8]) -> io::Result<()> {
        let mut cursor = 0;
        find_steps(base, value, |found| match found {
            Step::Insert(bytes) => {
                self.head(step::INSERT, bytes.len()).and_then(|()| self.0.write_all(bytes))
            }
            Step::Copy { from, len } => {
                self.head(step::COPY, len)?;
                self.seek(std::mem::replace(&mut cursor, from + len), from)
            }
            Step::Resemble { from, bytes } => {
                self.head(step::ADD, bytes.len())?;
                self.seek(std::mem::replace(&mut cursor, from + bytes.len()), from)?;
                let differences = bytes.iter().zip(&base[from..]).map(|(new, old)| new.wrapping_sub(*old));
                self.0.write_all(&differences.collect::<Vec<u8>>())
            }
        })
    }

    fn head(&mut self, kind: u64, len: usize) -> io::Result<()> {
        self.number((len as u64) << step::BITS | kind)
    }

    fn seek(&mut self, cursor: usize, to: usize) -> io::Result<()> {
        self.number((cursor.abs_diff(to) as u64) << 1 | u64::from(to < cursor))
    }

    fn sized(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.number(bytes.len() as u64).and_then(|()| self.0.write_all(bytes))
    }

    fn number(&mut self, number: u64) -> io::Result<()> {
        leb128::write::unsigned(&mut self.0, number).map(drop)
    }
}

struct Limited {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.max_bytes - self.bytes.len() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
