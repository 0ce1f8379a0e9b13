//! The bytes of Nacos's gRPC messages. Every call carries the same envelope, with a JSON body:
//!
//! | message | fields |
//! | --- | --- |
//! | payload | 2: metadata; 3: a message whose field 2 is the JSON |
//! | metadata | 3: the name of the JSON's type; 7: a header, repeated; 8: the client's address |
//! | header | 1: name; 2: value |

use bytes::Bytes;
use deltafan_server::HttpError;

use crate::refusal::malformed;

/// A frame begins with one byte that tells of compression, and four that give the length.
const PREFIX_BYTES: usize = 5;
const UNCOMPRESSED: u8 = 0;
/// This is room enough for the prefix, and for the tags and lengths of a frame.
const ENVELOPE_BYTES: usize = 32;

// A protobuf field begins with a tag. Its low bits are one of these wire types, and the rest is the field's number.
const WIRE_TYPE_BITS: u32 = 3;
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

// These are the numbers of the fields in the table above.
const PAYLOAD_METADATA: u64 = 2;
const PAYLOAD_BODY: u64 = 3;
const BODY_JSON: u64 = 2;
const METADATA_KIND: u64 = 3;
const METADATA_HEADER: u64 = 7;
const METADATA_CLIENT_IP: u64 = 8;
const HEADER_NAME: u64 = 1;
const HEADER_VALUE: u64 = 2;

/// What the gateway reads of a payload.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Payload<'a> {
    pub(super) kind: &'a str,
    pub(super) client_ip: &'a str,
    pub(super) access_token: &'a str,
    pub(super) json: &'a [u8],
}

/// The size of the frame that `bytes` begin with, once its prefix is there.
pub(super) fn frame_bytes(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *bytes.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES.saturating_add(u32::from_be_bytes(length) as usize))
}

impl<'a> Payload<'a> {
    /// Reads one whole frame.
    pub(super) fn decode(frame: &'a [u8]) -> Result<Self, HttpError> {
        let is_plain = frame_bytes(frame) == Some(frame.len()) && frame[0] == UNCOMPRESSED;
        let payload = is_plain.then(|| Self::from_fields(&frame[PREFIX_BYTES..])).flatten();
        payload.ok_or_else(|| malformed("this is not one uncompressed payload of Nacos"))
    }

    fn from_fields(message: &'a [u8]) -> Option<Self> {
        let text = |message, number| std::str::from_utf8(field(message, number)?).ok();
        let metadata = field(message, PAYLOAD_METADATA)?;
        let mut access_token = "";
        for header in fields(metadata).flatten().filter(|field| field.number == METADATA_HEADER) {
            if text(header.bytes, HEADER_NAME)?.eq_ignore_ascii_case("accessToken") {
                access_token = text(header.bytes, HEADER_VALUE)?;
            }
        }
        Some(Self {
            kind: text(metadata, METADATA_KIND)?,
            client_ip: text(metadata, METADATA_CLIENT_IP)?,
            access_token,
            json: field(field(message, PAYLOAD_BODY)?, BODY_JSON)?,
        })
    }
}

struct Field<'a> {
    number: u64,
    /// This is empty for a varint, since the gateway reads none.
    bytes: &'a [u8],
}

/// The bytes of the last field with this number, which are empty if there is none. `None` means that the message
/// is malformed.
fn field(message: &[u8], wanted: u64) -> Option<&[u8]> {
    let mut found = &[][..];
    for field in fields(message) {
        let Field { number, bytes } = field?;
        if number == wanted {
            found = bytes;
        }
    }
    Some(found)
}

/// The fields of a message. The last item is `None` if the message is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<Field<'_>>> {
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let next = take_field(&mut rest);
        if next.is_none() {
            rest = &[];
        }
        Some(next)
    })
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<Field<'a>> {
    let tag = leb128::read::unsigned(rest).ok()?;
    let length = match tag % (1 << WIRE_TYPE_BITS) {
        VARINT => leb128::read::unsigned(rest).ok().map(|_| 0)?,
        FIXED_64 => 8,
        LENGTH_DELIMITED => leb128::read::unsigned(rest).ok()?,
        FIXED_32 => 4,
        _ => return None,
    };
    Some(Field { number: tag >> WIRE_TYPE_BITS, bytes: rest.split_off(..usize::try_from(length).ok()?)? })
}

/// Encodes a frame whose JSON is `json` and then `tail_bytes` more, which the caller sends after it.
pub(super) fn encode(kind: &str, json: &str, tail_bytes: usize) -> Bytes {
    let json_bytes = json.len() + tail_bytes;
    let metadata_bytes = field_bytes(kind.len());
    let body_bytes = field_bytes(json_bytes);
    let payload_bytes = field_bytes(metadata_bytes) + field_bytes(body_bytes);

    let mut frame = Vec::with_capacity(ENVELOPE_BYTES + kind.len() + json.len());
    frame.push(UNCOMPRESSED);
    frame.extend((payload_bytes as u32).to_be_bytes());
    begin_field(&mut frame, PAYLOAD_METADATA, metadata_bytes);
    begin_field(&mut frame, METADATA_KIND, kind.len());
    frame.extend(kind.as_bytes());
    begin_field(&mut frame, PAYLOAD_BODY, body_bytes);
    begin_field(&mut frame, BODY_JSON, json_bytes);
    frame.extend(json.as_bytes());
    frame.into()
}

/// The size of a field with `length` bytes of content: one byte of tag, the length at seven bits a byte, and the
/// content.
fn field_bytes(length: usize) -> usize {
    let length_bytes = length.max(1).ilog2() as usize / 7 + 1;
    1 + length_bytes + length
}

/// Writes the tag and the length of a field, whose content must follow.
fn begin_field(frame: &mut Vec<u8>, number: u64, length: usize) {
    frame.push((number << WIRE_TYPE_BITS | LENGTH_DELIMITED) as u8);
    leb128::write::unsigned(frame, length as u64).expect("a vector takes any write");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_reads_back_at_each_length_where_a_varint_grows() {
        for length in [0, 1, 124, 125, 126, 127, 128, 16_380, 16_383, 16_384] {
            let json = "x".repeat(length);
            let (head, tail) = json.split_at(length / 2);
            let frame = [&encode("Kind", head, tail.len())[..], tail.as_bytes()].concat();
            let expected = Payload { kind: "Kind", json: json.as_bytes(), ..Payload::default() };
            assert_eq!(Payload::decode(&frame), Ok(expected));
        }
    }

    #[test]
    fn a_cut_or_compressed_frame_is_refused_and_no_damage_panics() {
        let frame = encode("Kind", "{}", 0).to_vec();
        for place in 0..frame.len() {
            assert!(Payload::decode(&frame[..place]).is_err());
            for byte in 0..=u8::MAX {
                let mut damaged = frame.clone();
                damaged[place] = byte;
                let is_refused = Payload::decode(&damaged).is_err();
                assert!(is_refused || place >= PREFIX_BYTES || damaged == frame);
            }
        }
    }
}
