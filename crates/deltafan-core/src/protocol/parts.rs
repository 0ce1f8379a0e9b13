//! Splitting an update into messages of bounded size, and joining them again.

use std::{io, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::{Stretch, Update};
use crate::{
    Blob, Change, Changes, ChannelName, Digest, Invalid, Key, RolledBack, Signature, Value, Version,
    is_default,
    limits::{MAX_PART_BYTES, MAX_UPDATE_BYTES},
};

/// The most bytes of a pack in one part. The rest of the part is room for the header.
const PACK_STRETCH_BYTES: usize = MAX_PART_BYTES - 2048;

/// One message of an update.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Part {
    pub channel: ChannelName,
    pub from: Version,
    pub version: Version,
    pub digest: Digest,
    pub sig: Signature,
    #[serde(default)]
    pub deleted: bool,
    #[serde(default)]
    pub empty_sig: Option<Signature>,
    #[serde(default)]
    pub rolled_back: RolledBack,
    /// Another part follows.
    #[serde(default)]
    pub more: bool,
    #[serde(default)]
    changes: Vec<Piece<Key, String>>,
    /// A stretch of a pack, in base64.
    pack: Option<String>,
    /// The size of the stretch of a pack that follows the JSON and a line feed.
    pack_bytes: Option<usize>,
    pack_blob: Option<Blob>,
    #[serde(skip)]
    tail: Bytes,
}

impl Part {
    /// Takes what followed the JSON.
    pub(super) fn set_tail(&mut self, tail: &[u8]) {
        if self.pack_bytes.is_some() {
            self.tail = Bytes::copy_from_slice(tail.strip_prefix(b"\n").unwrap_or_default());
        }
    }

    fn take_pack(&mut self) -> Result<Option<Bytes>, BrokenParts> {
        match (self.pack.take(), self.pack_bytes) {
            (None, None) => Ok(None),
            (Some(text), None) => Ok(Some(STANDARD.decode(text).map_err(|_| BrokenParts::Pack)?.into())),
            (None, Some(size)) if size == self.tail.len() => Ok(Some(std::mem::take(&mut self.tail))),
            _ => Err(BrokenParts::Pack),
        }
    }
}

/// A change, or a stretch of its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Piece<K, Text> {
    pub(super) key: K,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) value: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) base64: Option<Text>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) deleted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) append: bool,
}

/// Calls `emit` with the JSON of each part of `update`, and whether it is the last. It reads any listed blob.
pub fn write_parts(update: &Update, mut emit: impl FnMut(&[u8], bool)) -> io::Result<()> {
    match &update.changes {
        Changes::Listed(changes) => Stretch::whole(changes)?.write_parts(update, emit),
        Changes::Packed(pack) => {
            split_pack(update, pack, PACK_STRETCH_BYTES / 4 * 3, |header, stretch, last| {
                emit(format!("{header},\"pack\":\"{}\"}}", STANDARD.encode(stretch)).as_bytes(), last);
            })
        }
        Changes::InBlob(_) => emit(&serde_json::to_vec(update)?, true),
    }
    Ok(())
}

/// As [`write_parts`], with the raw bytes of the update's `pack` after each part's JSON. If `whole`, there is one part.
pub fn write_binary_parts(update: &Update, pack: &[u8], whole: bool, mut emit: impl FnMut(Vec<u8>)) {
    split_pack(update, pack, if whole { usize::MAX } else { PACK_STRETCH_BYTES }, |header, stretch, _| {
        emit([format!("{header},\"pack_bytes\":{}}}\n", stretch.len()).as_bytes(), stretch].concat());
    });
}

/// Calls `emit` with each part's JSON, which lacks its closing brace, with its stretch, and whether it is the last.
fn split_pack(update: &Update, pack: &[u8], stretch_bytes: usize, mut emit: impl FnMut(&str, &[u8], bool)) {
    let mut header = serde_json::to_string(update).expect("an update is plain JSON");
    header.pop();
    let with_more = format!("{header},\"more\":true");
    let mut stretches = pack.chunks(stretch_bytes).peekable();
    while let Some(stretch) = stretches.next() {
        let last = stretches.peek().is_none();
        emit(if last { &header } else { &with_more }, stretch, last);
    }
}

/// Parts that do not make an update. What was collected is dropped.
#[derive(Debug, thiserror::Error)]
pub enum BrokenParts {
    #[error("an update's parts have different headers")]
    Interrupted,
    #[error("a change continues a value that did not come just before it")]
    StrayAppend,
    #[error("an update is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("a part's stretch of a pack is damaged, or stands beside listed changes")]
    Pack,
    #[error(transparent)]
    Change(#[from] Invalid),
}

/// Collects the parts of updates, which a relay never interleaves. Use a new one per connection.
#[derive(Debug)]
pub struct Assembler {
    max_bytes: usize,
    unfinished: Option<Unfinished>,
}

/// An update of which more parts are to come.
#[derive(Debug)]
struct Unfinished {
    update: Update,
    size_bytes: usize,
}

impl Default for Assembler {
    fn default() -> Self {
        Self::new(MAX_UPDATE_BYTES)
    }
}

impl Assembler {
    /// An assembler that refuses updates of more than `max_bytes` in keys and values.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, unfinished: None }
    }

    /// Takes the next part, and gives the update once it is whole.
    pub fn push(&mut self, mut part: Part) -> Result<Option<Update>, BrokenParts> {
        let earlier = self.unfinished.take();
        let stretch = part.take_pack()?;
        let Part { more, changes: pieces, .. } = part;
        let mut update = Update {
            channel: part.channel,
            from: part.from,
            version: part.version,
            digest: part.digest,
            sig: part.sig,
            deleted: part.deleted,
            empty_sig: part.empty_sig,
            rolled_back: part.rolled_back,
            changes: Changes::default(),
        };
        if let Some(blob) = part.pack_blob {
            let is_alone = earlier.is_none() && stretch.is_none() && pieces.is_empty() && !more;
            update.changes = Changes::InBlob(blob.into());
            return if is_alone { Ok(Some(update)) } else { Err(BrokenParts::Pack) };
        }
        let mut changes = if stretch.is_some() { Changes::Packed(Bytes::new()) } else { Changes::default() };
        let mut size_bytes = 0;
        if let Some(mut earlier) = earlier {
            changes = std::mem::take(&mut earlier.update.changes);
            size_bytes = earlier.size_bytes;
            // Neither has changes now, so this compares their headers.
            if earlier.update != update {
                return Err(BrokenParts::Interrupted);
            }
        }
        let mut count = |bytes| {
            size_bytes += bytes;
            if size_bytes > self.max_bytes { Err(BrokenParts::TooLarge(self.max_bytes)) } else { Ok(()) }
        };
        match (&mut changes, stretch) {
            (Changes::Packed(pack), Some(stretch)) if pieces.is_empty() => {
                count(stretch.len())?;
                extend(pack, stretch);
            }
            (Changes::Listed(changes), None) => {
                let changes = Arc::make_mut(changes);
                for Piece { key, value, base64, deleted, append } in pieces {
                    let change = Change::from_json_fields(key, value, base64, deleted)?;
                    count(change.size_bytes())?;
                    if append {
                        continue_value(changes.last_mut(), change)?
                    } else {
                        changes.push(change.into_general())
                    }
                }
            }
            _ => return Err(BrokenParts::Pack),
        }
        update.changes = changes;
        if more {
            self.unfinished = Some(Unfinished { update, size_bytes });
            return Ok(None);
        }
        Ok(Some(update))
    }
}

fn continue_value(start: Option<&mut Change<Value>>, rest: Change) -> Result<(), BrokenParts> {
    let start = start.filter(|start| start.key == rest.key).and_then(|start| start.value.as_mut());
    let (Some(Value::InMemory(start)), Some(rest)) = (start, rest.value) else {
        return Err(BrokenParts::StrayAppend);
    };
    extend(start, rest);
    Ok(())
}

fn extend(start: &mut Bytes, rest: Bytes) {
    if start.is_empty() {
        *start = rest;
        return;
    }
    // The bytes have no other owner yet, so they grow in place.
    let mut joined = BytesMut::from(std::mem::take(start));
    joined.extend_from_slice(&rest);
    *start = joined.freeze();
}
