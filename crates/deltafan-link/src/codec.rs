//! Link messages as bytes: MessagePack with named fields, so that either side may add a field
//! without a new link version.

use std::io;

use serde::{Serialize, de::DeserializeOwned};

const MAX_NESTING: usize = 16;

/// Bytes that are not a message of this link version.
#[derive(Debug, thiserror::Error)]
#[error("malformed link message: {0}")]
pub struct Malformed(#[from] pub(crate) rmp_serde::decode::Error);

/// Encodes one message, without a length.
pub fn encode<M: Serialize>(message: &M) -> Vec<u8> {
    rmp_serde::to_vec_named(message).expect("link messages hold nothing that MessagePack lacks")
}

/// As [`encode`], but into `writer`, whose failure is the only one there can be.
pub fn encode_into<M: Serialize>(writer: &mut impl io::Write, message: &M) -> io::Result<()> {
    rmp_serde::encode::write_named(writer, message).map_err(io::Error::other)
}

/// Decodes one message. Values are copied out, so that none keeps a whole frame alive.
pub fn decode<M: DeserializeOwned>(frame: &[u8]) -> Result<M, Malformed> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(frame);
    decoder.set_max_depth(MAX_NESTING);
    Ok(M::deserialize(&mut decoder)?)
}
