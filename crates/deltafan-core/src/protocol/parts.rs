//! Splitting an update into messages of bounded size, and joining them again.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::{Update, is_false};
use crate::{
    Change, Changes, ChannelName, Digest, Invalid, Key, Signature, Version,
    change::escaped_len,
    limits::{MAX_PART_BYTES, MAX_UPDATE_BYTES},
};

/// Room for what a transport wraps around a part, such as an SSE event's id.
const TRANSPORT_ROOM_BYTES: usize = 512;
const LAST_ENDING: &[u8] = b"]}";
const MORE_ENDING: &[u8] = b"],\"more\":true}";
/// A piece's punctuation and field names, generously.
const PIECE_SYNTAX_BYTES: usize = 48;
/// What a part has of a pack. The rest is room for the header.
const PACK_STRETCH_BYTES: usize = MAX_PART_BYTES - 2048;
/// A value is not split to fill less room than this.
const SMALLEST_SPLIT_BYTES: usize = 1024;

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
    /// Another part follows.
    #[serde(default)]
    pub more: bool,
    #[serde(default)]
    changes: Vec<Piece<Key, String>>,
    /// A stretch of a pack, in base64.
    pack: Option<String>,
    /// The size of the stretch of a pack that follows the JSON and a line feed.
    pack_bytes: Option<usize>,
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
struct Piece<K, Text> {
    key: K,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<Text>,
    #[serde(default, skip_serializing_if = "is_false")]
    deleted: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    append: bool,
}

/// Calls `emit` with the JSON of each part of `update`, and whether it is the last.
pub fn write_parts(update: &Update, mut emit: impl FnMut(&[u8], bool)) {
    let changes = match &update.changes {
        Changes::Listed(changes) => changes,
        Changes::Packed(pack) => {
            return split_pack(update, pack, PACK_STRETCH_BYTES / 4 * 3, |header, stretch, last| {
                emit(format!("{header},\"pack\":\"{}\"}}", STANDARD.encode(stretch)).as_bytes(), last);
            });
        }
    };
    let header = Update { changes: Changes::default(), channel: update.channel.clone(), ..*update };
    let mut json = serde_json::to_vec(&header).expect("an update is plain JSON");
    json.truncate(json.len() - LAST_ENDING.len());
    let mut writer = PartWriter { header_bytes: json.len(), json, emit };
    changes.iter().for_each(|change| writer.write(change));
    writer.finish_part(true);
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
    let (mut stretches, with_more) =
        (pack.chunks(stretch_bytes).peekable(), format!("{header},\"more\":true"));
    while let Some(stretch) = stretches.next() {
        let last = stretches.peek().is_none();
        emit(if last { &header } else { &with_more }, stretch, last);
    }
}

struct PartWriter<Emit> {
    json: Vec<u8>,
    header_bytes: usize,
    emit: Emit,
}

impl<Emit: FnMut(&[u8], bool)> PartWriter<Emit> {
    fn write(&mut self, change: &Change) {
        let key = change.key.as_str();
        let bytes = change.value.as_deref().unwrap_or_default();
        let text = str::from_utf8(bytes).ok();
        let mut written = 0;
        loop {
            let room = self.room_for_value(key);
            let mut piece = Piece {
                key,
                value: None,
                base64: None,
                deleted: change.value.is_none(),
                append: written > 0,
            };
            let encoded;
            if let Some(text) = text {
                let stretch = fit_escaped(&text[written..], room);
                written += stretch.len();
                piece.value = (!piece.deleted).then_some(stretch);
            } else {
                let stretch = &bytes[written..bytes.len().min(written + room / 4 * 3)];
                written += stretch.len();
                encoded = STANDARD.encode(stretch);
                piece.base64 = Some(&encoded);
            }
            if self.json.len() > self.header_bytes {
                self.json.push(b',');
            }
            serde_json::to_writer(&mut self.json, &piece).expect("a piece is plain JSON");
            if written == bytes.len() {
                return;
            }
            self.finish_part(false);
        }
    }

    /// Starts a new part if this one is nearly full.
    fn room_for_value(&mut self, key: &str) -> usize {
        // Keys hold no control characters, so escaping at most doubles them.
        let around_value = TRANSPORT_ROOM_BYTES + MORE_ENDING.len() + PIECE_SYNTAX_BYTES + 2 * key.len();
        if self.json.len() + around_value + SMALLEST_SPLIT_BYTES > MAX_PART_BYTES {
            self.finish_part(false);
        }
        MAX_PART_BYTES - around_value - self.json.len()
    }

    fn finish_part(&mut self, last: bool) {
        self.json.extend_from_slice(if last { LAST_ENDING } else { MORE_ENDING });
        (self.emit)(&self.json, last);
        self.json.truncate(self.header_bytes);
    }
}

/// The longest start of `text` that takes at most `room` bytes inside a JSON string.
fn fit_escaped(text: &str, room: usize) -> &str {
    const LONGEST_ESCAPE: usize = escaped_len(0);
    if text.len() <= room / LONGEST_ESCAPE {
        return text;
    }
    let mut used = 0;
    let overflow = text.bytes().position(|byte| {
        used += escaped_len(byte);
        used > room
    });
    overflow.map_or(text, |end| &text[..text.floor_char_boundary(end)])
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
    unfinished: Option<(Update, usize)>,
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
        let (earlier, stretch) = (self.unfinished.take(), part.take_pack()?);
        let Part { channel, from, version, digest, sig, deleted, empty_sig, more, changes: pieces, .. } =
            part;
        let mut update =
            Update { channel, from, version, digest, sig, deleted, empty_sig, changes: Changes::default() };
        let (mut changes, mut size_bytes) =
            (stretch.as_ref().map_or_else(Changes::default, |_| Changes::Packed(Bytes::new())), 0);
        if let Some((mut earlier, earlier_bytes)) = earlier {
            (changes, size_bytes) = (std::mem::take(&mut earlier.changes), earlier_bytes);
            if earlier != update {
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
                    if append { continue_value(changes.last_mut(), change)? } else { changes.push(change) }
                }
            }
            _ => return Err(BrokenParts::Pack),
        }
        update.changes = changes;
        if more {
            self.unfinished = Some((update, size_bytes));
            return Ok(None);
        }
        Ok(Some(update))
    }
}

fn continue_value(start: Option<&mut Change>, rest: Change) -> Result<(), BrokenParts> {
    let start = start.filter(|start| start.key == rest.key).and_then(|start| start.value.as_mut());
    let (Some(start), Some(rest)) = (start, rest.value) else { return Err(BrokenParts::StrayAppend) };
    extend(start, rest);
    Ok(())
}

fn extend(start: &mut Bytes, rest: Bytes) {
    if start.is_empty() {
        return *start = rest;
    }
    // The bytes have no other owner yet, so they grow in place.
    let mut joined = BytesMut::from(std::mem::take(start));
    joined.extend_from_slice(&rest);
    *start = joined.freeze();
}
