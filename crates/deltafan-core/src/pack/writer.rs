//! Making a pack.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};

use bytes::Bytes;

use super::block::BlockName;
use super::patch::{Step, find_steps};
use super::record;
use super::steps::{StepWriter, write_number};
use crate::{Change, Key, Manifest, Value, ValueHash};

/// A shorter value is not worth a search.
const MIN_PATCHED_BYTES: u64 = 128;
/// A base that is more than this many times the value's size is not searched, since a search reads all of it.
const MAX_BASE_RATIO: u64 = 64;

/// The net changes from one content to another, ready to be written as records.
pub struct Packing<'a> {
    base: &'a Manifest,
    target: &'a Manifest,
    changes: Vec<Change<Value>>,
}

impl<'a> Packing<'a> {
    /// Finds the changes. It reads no value.
    pub fn new(base: &'a Manifest, target: &'a Manifest) -> Self {
        Self { base, target, changes: base.diff(target) }
    }

    /// As [`Packing::new`], for a receiver that will never serve `target` and only makes patches against it. Most
    /// values are therefore sent as a hash alone. Only short ones, and those that are cheap to patch, are sent whole.
    pub fn for_a_base(base: &'a Manifest, target: &'a Manifest) -> Self {
        let mut packing = Self::new(base, target);
        for Change { key, value } in &mut packing.changes {
            let Some(new) = value.as_ref().and_then(Value::in_memory) else { continue };
            let old = base.get(key.as_str()).and_then(Value::in_memory).map_or(&[][..], |old| old);
            let mut room = (new.len() / 4).max(MIN_PATCHED_BYTES as usize);
            let fits = find_steps(old, new, |step| {
                room = room
                    .checked_sub(if matches!(step, Step::Insert(_)) { step.len() } else { 0 })
                    .ok_or(())?;
                Ok::<_, ()>(())
            });
            if fits.is_err() {
                *value = Some(crate::Blob { sha256: ValueHash::of(new), bytes: new.len() as u64 }.into());
            }
        }
        packing
    }

    /// The changes, sorted by key.
    pub fn changes(&self) -> &[Change<Value>] {
        &self.changes
    }

    /// As [`Self::changes`].
    pub fn into_changes(self) -> Vec<Change<Value>> {
        self.changes
    }

    /// The pack, with those of `blocks` that fit its blobs. `None` if it would have more than `max_bytes`.
    pub fn pack(&self, blocks: &[(BlockName, Bytes)], max_bytes: usize) -> Option<Bytes> {
        let limited = Limited { bytes: Vec::new(), max_bytes };
        let mut encoder = zstd::Encoder::new(limited, zstd::DEFAULT_COMPRESSION_LEVEL).ok()?;
        self.write_records(blocks, &mut encoder).ok()?;
        Some(encoder.finish().ok()?.bytes.into_boxed_slice().into())
    }

    /// Writes the records, not compressed.
    pub fn write_records(&self, blocks: &[(BlockName, Bytes)], out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        let bases = Bases::new(self.base, &self.changes);
        for Change { key, value } in &self.changes {
            write_string(&mut out, key.as_str().as_bytes())?;
            match value {
                None => write_number(&mut out, record::DELETED)?,
                Some(value) => write_value(&mut out, value, bases.for_value(key, self.target), blocks)?,
            }
        }
        // Flushing would end a compressor's block.
        out.into_inner().map(drop).map_err(io::IntoInnerError::into_error)
    }
}

/// The receiver's value from which a new one is patched.
#[derive(Clone, Copy)]
struct Base<'a> {
    key: &'a Key,
    value: &'a Value,
    hash: ValueHash,
}

/// The receiver's values that the changes replace or delete. A file that was moved is among those.
struct Bases<'a> {
    content: &'a Manifest,
    by_hash: HashMap<ValueHash, &'a Key>,
    deleted_by_len: BTreeMap<u64, &'a Key>,
}

impl<'a> Bases<'a> {
    fn new(content: &'a Manifest, changes: &'a [Change<Value>]) -> Self {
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

    /// The best base for the new value of `key`: an equal value, or else the key's old value, or else the deleted value
    /// that is nearest in size.
    fn for_value(&self, key: &'a Key, target: &Manifest) -> Option<Base<'a>> {
        if self.by_hash.is_empty() {
            return None;
        }
        let (value, hash) = target.get_hashed(key.as_str())?;
        let len = Some(value.len()).filter(|len| *len >= MIN_PATCHED_BYTES)?;
        let nearest = || {
            let below = self.deleted_by_len.range(len / 2..len);
            let above = self.deleted_by_len.range(len..2 * len);
            let neighbours = below.rev().take(1).chain(above.take(1));
            neighbours.min_by_key(|(own, _)| own.abs_diff(len)).map(|(_, key)| *key)
        };
        let own = || self.content.get(key.as_str()).map(|_| key);
        let key = self.by_hash.get(&hash).copied().or_else(own).or_else(nearest)?;
        let (value, hash) = self.content.get_hashed(key.as_str())?;
        (value.len() / MAX_BASE_RATIO <= len).then_some(Base { key, value, hash })
    }
}

fn write_value(
    out: &mut impl Write,
    value: &Value,
    base: Option<Base>,
    blocks: &[(BlockName, Bytes)],
) -> io::Result<()> {
    let base_key = base.map_or("", |base| base.key.as_str()).as_bytes();
    match (value, base.and_then(|base| base.value.in_memory())) {
        (Value::Blob(_), _) => {
            let name = BlockName { blob: value.hash(), base: base.map(|base| base.hash), offset: 0 };
            write_number(out, record::BLOB)?;
            out.write_all(name.blob.as_bytes())?;
            write_number(out, value.len())?;
            write_string(out, base_key)?;
            write_string(out, blocks.iter().find(|(own, _)| *own == name).map_or(&[], |(_, block)| block))
        }
        (Value::InMemory(new), None) => {
            write_number(out, record::VALUE).and_then(|()| write_string(out, new))
        }
        (Value::InMemory(new), Some(old)) => {
            write_number(out, record::PATCHED)?;
            write_string(out, base_key)?;
            write_number(out, value.len())?;
            let mut steps = StepWriter::new(out);
            find_steps(old, new, |found| match found {
                Step::Insert(bytes) => steps.insert(bytes),
                Step::Copy { from, len } => steps.copy(from as u64, len as u64),
                Step::Resemble { from, bytes } => steps.add(from as u64, &old[from..], bytes),
            })?;
            steps.finish()
        }
    }
}

fn write_string(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    write_number(out, bytes.len() as u64).and_then(|()| out.write_all(bytes))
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
