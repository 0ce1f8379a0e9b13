//! Link messages as bytes: MessagePack with named fields, each message under the name of its variant.
//!
//! The link can grow in three ways without a new version:
//! - A field with a default may be added anywhere, because a receiver ignores fields that it does not know.
//! - A message may be added, because a receiver [skips](decode_or_skip) names that it does not know.
//! - Whatever the peer must understand is a named [feature](crate::Features), and is sent only to a peer
//!   that has named it. That covers a request that needs a reply, such as a fetch of part of a value, and a
//!   new variant inside a known message.
//!
//! A message inside a [`Via`](crate::Via) is skipped in the same way. A parent passes on only what it knows.

use std::io;

use serde::{
    Deserializer, Serialize,
    de::{self, DeserializeOwned, Visitor},
};

/// MessagePack's first byte of a map with one entry, which is how a variant with content is written.
const MAP_OF_ONE: u8 = 0x81;
/// Bounds the decoder's recursion, so that a peer cannot overflow the stack.
const MAX_NESTING: usize = 18;

/// Bytes that are not a message of this link version.
#[derive(Debug, thiserror::Error)]
#[error("malformed link message: {0}")]
pub struct Malformed(#[from] pub(crate) rmp_serde::decode::Error);

/// Encodes one message, without a length.
pub fn encode<M: Serialize>(message: &M) -> Vec<u8> {
    rmp_serde::to_vec_named(message).expect("link messages hold nothing that MessagePack lacks")
}

/// As [`encode`], but into `writer`. It fails only if the writer does.
pub fn encode_into<M: Serialize>(writer: &mut impl io::Write, message: &M) -> io::Result<()> {
    rmp_serde::encode::write_named(writer, message).map_err(io::Error::other)
}

/// Decodes one message. Values are copied out, so that none keeps a whole frame alive.
pub fn decode<M: DeserializeOwned>(frame: &[u8]) -> Result<M, Malformed> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(frame);
    decoder.set_max_depth(MAX_NESTING);
    Ok(M::deserialize(&mut decoder)?)
}

/// What a well-formed frame held.
#[derive(Debug, PartialEq)]
pub enum Decoded<M> {
    Known(M),
    /// A message from a later release, by its name.
    Unknown(String),
}

/// As [`decode`], but a message whose name `M` lacks is no error. A malformed known message still is.
pub fn decode_or_skip<M: DeserializeOwned>(frame: &[u8]) -> Result<Decoded<M>, Malformed> {
    let malformed = match decode(frame) {
        Ok(message) => return Ok(Decoded::Known(message)),
        Err(malformed) => malformed,
    };
    // A variant without content is written as its name alone, and one with content as a map from its name.
    let from_name_on = frame.strip_prefix(&[MAP_OF_ONE]).unwrap_or(frame);
    let known_names = variant_names::<M>();
    match decode::<String>(from_name_on) {
        Ok(name) if !known_names.is_empty() && !known_names.contains(&name.as_str()) => {
            Ok(Decoded::Unknown(name))
        }
        _ => Err(malformed),
    }
}

/// The names under which the variants of the enum `M` are encoded. It is empty for any other type.
pub fn variant_names<M: DeserializeOwned>() -> &'static [&'static str] {
    let mut names = [].as_slice();
    // The attempt always fails, once the derived code has handed over its names.
    let _ = M::deserialize(VariantNames(&mut names));
    names
}

/// A deserializer without input. It only notes the variant names that derived code passes to it.
struct VariantNames<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for VariantNames<'_> {
    type Error = de::value::Error;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value to read"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
