//! Listing changes as JSON, for clients that take no packs.
//!
//! An update may be far larger than memory, so it is listed a *stretch* at a time. Any stretch can be made again
//! from its place alone, so a slow reader holds on to nothing else.

use std::io;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;

use super::Update;
use super::parts::Piece;
use crate::change::escaped_len;
use crate::limits::MAX_PART_BYTES;
use crate::{Change, Changes, Key, Manifest, Value};

/// A stretch usually holds about this much of keys and values.
pub const STRETCH_BYTES: usize = 1 << 20;
/// Room for what a transport wraps around a part, such as an SSE event's id.
const TRANSPORT_ROOM_BYTES: usize = 512;
const LAST_ENDING: &[u8] = b"]}";
const PIECE_ENDING: &[u8] = b"\"}";
const MORE_ENDING: &[u8] = b"],\"more\":true}";
/// A piece's punctuation and field names, generously.
const PIECE_SYNTAX_BYTES: usize = 48;
/// A value is not split to fill less room than this.
const SMALLEST_SPLIT_BYTES: usize = 1024;
const PLAIN_JSON: &str = "strings and flags are plain JSON";

/// Where a stretch starts. The default is the start of an update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    change: ChangeId,
    /// How many bytes of the change's value earlier stretches had.
    offset: u64,
    /// Whether they had those bytes as text, and not in base64.
    is_text: bool,
}

/// Names one change of an update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct ChangeId {
    /// The first byte of its key's hash.
    group: u8,
    /// Its place among the changes of that group.
    index: usize,
}

/// Some of an update's changes.
#[derive(Debug)]
pub struct Stretch {
    slices: Vec<Slice>,
    is_first: bool,
    next: Option<Place>,
}

/// A change, or as much of its value as lies in one stretch.
#[derive(Debug)]
struct Slice {
    key: Key,
    bytes: Option<Bytes>,
    is_text: bool,
    /// The value began in an earlier stretch.
    continues: bool,
    /// The value goes on in the next stretch.
    is_cut: bool,
}

impl Stretch {
    /// The stretch at `place` of the changes from `base` to `target`, with about `size_bytes` of them. This reads blobs.
    pub fn at(place: Place, base: &Manifest, target: &Manifest, size_bytes: usize) -> io::Result<Self> {
        let groups = (place.change.group..=u8::MAX).flat_map(|group| {
            base.diff_group(target, group)
                .into_iter()
                .enumerate()
                .map(move |(index, change)| (ChangeId { group, index }, change))
        });
        let mut stretch =
            Self::of(place, groups.skip(place.change.index), size_bytes.max(SMALLEST_SPLIT_BYTES))?;
        if stretch.is_first && stretch.next.is_none() {
            stretch.slices.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        }
        Ok(stretch)
    }

    /// All of `changes`, in their order. This reads blobs.
    pub fn whole(changes: &[Change<Value>]) -> io::Result<Self> {
        Self::of(
            Place::default(),
            changes.iter().cloned().enumerate().map(|(index, change)| (ChangeId { group: 0, index }, change)),
            usize::MAX,
        )
    }

    fn of(
        start: Place,
        changes: impl Iterator<Item = (ChangeId, Change<Value>)>,
        mut room: usize,
    ) -> io::Result<Self> {
        let mut stretch = Self { slices: Vec::new(), is_first: start == Place::default(), next: None };
        for (change, Change { key, value }) in changes {
            let mut place = if change == start.change { start } else { Place { change, ..Place::default() } };
            if room < SMALLEST_SPLIT_BYTES {
                return Ok(Self { next: Some(place), ..stretch });
            }
            let continues = place.offset > 0;
            let mut bytes = None;
            let mut is_cut = false;
            if let Some(value) = value {
                place.is_text = if continues { place.is_text } else { suits_text(&value)? };
                // Three bytes make a whole group of base64.
                let end = value.len().min(place.offset.saturating_add((room / 3 * 3) as u64));
                let mut read = value.read(place.offset..end)?;
                if place.is_text {
                    read.truncate(whole_characters(&read).len());
                }
                place.offset += read.len() as u64;
                is_cut = place.offset < value.len();
                bytes = Some(read);
            }
            let size = PIECE_SYNTAX_BYTES + key.as_str().len() + bytes.as_ref().map_or(0, Bytes::len);
            room = room.saturating_sub(size);
            stretch.slices.push(Slice { key, bytes, is_text: place.is_text, continues, is_cut });
            if is_cut {
                return Ok(Self { next: Some(place), ..stretch });
            }
        }
        Ok(stretch)
    }

    /// Where the next stretch starts, unless this is the last.
    pub fn next(&self) -> Option<Place> {
        self.next
    }

    /// Calls `emit` with the JSON of each part, and whether it ends the update. The changes of `header` are ignored.
    pub fn write_parts(&self, header: &Update, emit: impl FnMut(&[u8], bool)) {
        let json = opening(header);
        let mut writer = PartWriter { header_bytes: json.len(), json, emit };
        for slice in &self.slices {
            writer.write(slice);
        }
        writer.finish_part(if self.next.is_none() { Follows::Nothing } else { Follows::More });
    }

    /// This stretch's share of the update as one JSON object.
    pub fn write_whole(&self, header: &Update) -> Vec<u8> {
        let mut json = if self.is_first { opening(header) } else { Vec::new() };
        for (index, slice) in self.slices.iter().enumerate() {
            let json_of = |room| {
                let (piece, _) = slice.piece(0, room);
                serde_json::to_vec(&Piece { append: false, ..piece }).expect(PLAIN_JSON)
            };
            let piece = json_of(usize::MAX);
            // A value that spans stretches is one string, which opens in the first and closes in the last.
            let start = if slice.continues { json_of(0).len() - PIECE_ENDING.len() } else { 0 };
            let end = if slice.is_cut { piece.len() - PIECE_ENDING.len() } else { piece.len() };
            if !slice.continues && (index > 0 || !self.is_first) {
                json.push(b',');
            }
            json.extend_from_slice(&piece[start..end]);
        }
        json.extend_from_slice(if self.next.is_none() { LAST_ENDING } else { b"" });
        json
    }
}

/// An update's JSON, up to its first change.
fn opening(header: &Update) -> Vec<u8> {
    let header = Update {
        changes: Changes::default(),
        channel: header.channel.clone(),
        rolled_back: header.rolled_back.clone(),
        ..*header
    };
    let mut json = serde_json::to_vec(&header).expect(PLAIN_JSON);
    json.truncate(json.len() - LAST_ENDING.len());
    json
}

/// Whether a value is UTF-8 that control characters do not inflate by over a third. A file of zeros would grow sixfold.
///
/// Quotes and line breaks do not count, since clients expect a document to come as text.
fn suits_text(value: &Value) -> io::Result<bool> {
    let len = value.len();
    let mut allowance = len / 3 + SMALLEST_SPLIT_BYTES as u64;
    let mut offset = 0;
    while offset < len {
        let bytes = value.read(offset..len.min(offset + STRETCH_BYTES as u64))?;
        let valid = match str::from_utf8(&bytes) {
            Ok(text) => text.len(),
            Err(cut) if cut.error_len().is_none() && cut.valid_up_to() > 0 => cut.valid_up_to(),
            Err(_) => return Ok(false),
        };
        let escapes: usize =
            bytes[..valid].iter().map(|byte| escaped_len(*byte) - 1).filter(|more| *more > 1).sum();
        let Some(left) = allowance.checked_sub(escapes as u64) else { return Ok(false) };
        allowance = left;
        offset += valid as u64;
    }
    Ok(true)
}

impl Slice {
    /// The piece from `start` whose value takes at most `room` in JSON, and where it ends.
    fn piece(&self, start: usize, room: usize) -> (Piece<&str, String>, usize) {
        let key = self.key.as_str();
        let append = self.continues || start > 0;
        let mut piece = Piece { key, value: None, base64: None, deleted: self.bytes.is_none(), append };
        let Some(rest) = self.bytes.as_deref().map(|bytes| &bytes[start..]) else { return (piece, 0) };
        let len = if self.is_text {
            let text = fit_escaped(whole_characters(&rest[..rest.len().min(room)]), room);
            piece.value = Some(text.to_owned());
            text.len()
        } else {
            let bytes = &rest[..rest.len().min(room / 4 * 3)];
            piece.base64 = Some(STANDARD.encode(bytes));
            bytes.len()
        };
        (piece, start + len)
    }
}

/// What comes after a part, in its update.
#[derive(PartialEq, Eq)]
enum Follows {
    More,
    Nothing,
}

struct PartWriter<Emit> {
    json: Vec<u8>,
    header_bytes: usize,
    emit: Emit,
}

impl<Emit: FnMut(&[u8], bool)> PartWriter<Emit> {
    fn write(&mut self, slice: &Slice) {
        let mut written = 0;
        loop {
            let (piece, end) = slice.piece(written, self.room_for_value(slice.key.as_str()));
            written = end;
            if self.json.len() > self.header_bytes {
                self.json.push(b',');
            }
            serde_json::to_writer(&mut self.json, &piece).expect(PLAIN_JSON);
            if written == slice.bytes.as_ref().map_or(0, Bytes::len) {
                return;
            }
            self.finish_part(Follows::More);
        }
    }

    /// Starts a new part if this one is nearly full.
    fn room_for_value(&mut self, key: &str) -> usize {
        // Keys hold no control characters, so escaping at most doubles them.
        let around_value = TRANSPORT_ROOM_BYTES + MORE_ENDING.len() + PIECE_SYNTAX_BYTES + 2 * key.len();
        if self.json.len() + around_value + SMALLEST_SPLIT_BYTES > MAX_PART_BYTES {
            self.finish_part(Follows::More);
        }
        MAX_PART_BYTES - around_value - self.json.len()
    }

    fn finish_part(&mut self, follows: Follows) {
        let is_last = follows == Follows::Nothing;
        self.json.extend_from_slice(if is_last { LAST_ENDING } else { MORE_ENDING });
        (self.emit)(&self.json, is_last);
        self.json.truncate(self.header_bytes);
    }
}

/// Text without the character that was cut at its end, if any.
fn whole_characters(text: &[u8]) -> &str {
    str::from_utf8(text).or_else(|cut| str::from_utf8(&text[..cut.valid_up_to()])).unwrap_or_default()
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
