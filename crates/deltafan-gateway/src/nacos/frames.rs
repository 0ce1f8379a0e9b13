//! The bytes of Nacos's gRPC messages. Every call carries the same envelope, with a JSON body:
//!
//! | message | fields |
//! | --- | --- |
//! | payload | 2: metadata; 3: a message whose field 2 is the JSON |
//! | metadata | 3: the name of the JSON's type; 7: a header, repeated; 8: the client's address |
//! | header | 1: name; 2: value |

use bytes::Bytes;
use deltafan_server::HttpError;

use crate::body::malformed;

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
const LENGTH_DELIMITED: u64 = 2;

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
        let is_plain = frame_bytes(frame) == Some(frame.len()) && frame[0] == 0;
        let payload = is_plain.then(|| Self::from_fields(&frame[PREFIX_BYTES..])).flatten();
        payload.ok_or_else(|| malformed("this is not one uncompressed payload of Nacos"))
    }

    fn from_fields(message: &'a [u8]) -> Option<Self> {
        let text = |message, number| std::str::from_utf8(field(message, number)?).ok();
        let (metadata, mut access_token) = (field(message, 2)?, "");
        for header in fields(metadata).flatten().filter(|(number, _)| *number == 7) {
            if text(header.1, 1)?.eq_ignore_ascii_case("accessToken") {
                access_token = text(header.1, 2)?;
            }
        }
        let json = field(field(message, 3)?, 2)?;
        Some(Self { kind: text(metadata, 3)?, client_ip: text(metadata, 8)?, access_token, json })
    }
}

/// The field's bytes, which are empty if it is left out. `None` if the message is malformed.
fn field(message: &[u8], wanted: u64) -> Option<&[u8]> {
    fields(message).try_fold(&[][..], |found, next| {
        next.map(|(number, bytes)| if number == wanted { bytes } else { found })
    })
}

/// Each field's number and bytes. It ends with `None` if the message is malformed.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = Option<(u64, &[u8])>> {
    fn take<'a>(rest: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
        let tag = leb128::read::unsigned(rest).ok()?;
        let length = match tag & 7 {
            0 => leb128::read::unsigned(rest).ok().map(|_| 0)?,
            1 => 8,
            LENGTH_DELIMITED => leb128::read::unsigned(rest).ok()?,
            5 => 4,
            _ => return None,
        };
        Some((tag >> 3, rest.split_off(..usize::try_from(length).ok()?)?))
    }
    std::iter::from_fn(move || {
        let next = (!rest.is_empty()).then(|| take(&mut rest))?;
        rest = if next.is_some() { rest } else { &[] };
        Some(next)
    })
}

/// A frame whose JSON is `json` and then `tail_bytes` more, which the caller sends after it.
pub(super) fn encode(kind: &str, json: &str, tail_bytes: usize) -> Bytes {
    let size = |length: usize| 1 + (length | 1).ilog2() as usize / 7 + 1 + length;
    let json_bytes = json.len() + tail_bytes;
    let (metadata_bytes, body_bytes) = (size(kind.len()), size(json_bytes));
    let mut frame = Vec::with_capacity(32 + kind.len() + json.len());
    frame.push(0);
    frame.extend(((size(metadata_bytes) + size(body_bytes)) as u32).to_be_bytes());
    for (number, length, bytes) in
        [(2, metadata_bytes, ""), (3, kind.len(), kind), (3, body_bytes, ""), (2, json_bytes, json)]
    {
        frame.push(number << 3 | LENGTH_DELIMITED as u8);
        leb128::write::unsigned(&mut frame, length as u64).expect("a vector takes any write");
        frame.extend(bytes.as_bytes());
    }
    frame.into()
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
