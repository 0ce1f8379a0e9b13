//! A key's value: its bytes, or a blob that stands for them.

use std::fmt::{self, Debug};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::limits::VALUE_CEILING_BYTES;
use crate::position::fixed_bytes;

/// A blob is read this much at a time.
const PIECE_BYTES: u64 = 1 << 20;

fixed_bytes!(
    /// The SHA-256 of a value, or of a chunk of one.
    ValueHash,
    32,
    |bytes| hex::encode(bytes),
    |text| hex::decode(text).ok(),
    "SHA-256",
    "it has 64 hex digits"
);

impl ValueHash {
    /// Hashes `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl From<Sha256> for ValueHash {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

/// Names bytes that are kept and sent apart from the content that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub sha256: ValueHash,
    #[serde(deserialize_with = "possible_size")]
    pub bytes: u64,
}

impl Blob {
    /// `None` if no blob can have that size.
    pub fn new(sha256: ValueHash, bytes: u64) -> Option<Self> {
        (1..=VALUE_CEILING_BYTES).contains(&bytes).then_some(Self { sha256, bytes })
    }
}

fn possible_size<'de, D: Deserializer<'de>>(field: D) -> Result<u64, D::Error> {
    let size = Some(u64::deserialize(field)?).filter(|size| (1..=VALUE_CEILING_BYTES).contains(size));
    size.ok_or_else(|| de::Error::custom("a blob is empty, or larger than any value may be"))
}

/// Where a blob's bytes are. It is the only I/O that this crate can cause, and its caller provides it.
pub trait Source: Debug + Send + Sync {
    /// Exactly those bytes. This may block.
    fn read(&self, range: Range<u64>) -> io::Result<Bytes>;

    /// False once a read has found its bytes damaged.
    fn is_intact(&self) -> bool {
        true
    }
}

/// A value as one holder has it. Two holders may have the same value in different forms.
#[derive(Clone, Debug)]
pub enum Value {
    InMemory(Bytes),
    Blob(Arc<HeldBlob>),
}

/// A blob's name, and where to read it.
#[derive(Debug)]
pub struct HeldBlob {
    blob: Blob,
    /// Without a source the value is only named. That is enough for a digest, and for a difference.
    source: Option<Arc<dyn Source>>,
}

impl Value {
    /// A blob that can be read from `source`.
    pub fn stored(blob: Blob, source: Arc<dyn Source>) -> Self {
        Self::Blob(Arc::new(HeldBlob { blob, source: Some(source) }))
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        match self {
            Self::InMemory(bytes) => bytes.len() as u64,
            Self::Blob(held) => held.blob.bytes,
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its bytes, unless it is a blob.
    pub fn in_memory(&self) -> Option<&Bytes> {
        if let Self::InMemory(bytes) = self { Some(bytes) } else { None }
    }

    /// Its name, if it is a blob.
    pub fn blob(&self) -> Option<Blob> {
        if let Self::Blob(held) = self { Some(held.blob) } else { None }
    }

    /// Whether its bytes are at hand.
    pub fn is_readable(&self) -> bool {
        match self {
            Self::InMemory(_) => true,
            Self::Blob(held) => held.source.as_ref().is_some_and(|source| source.is_intact()),
        }
    }

    /// Its SHA-256, which is computed unless it is a blob.
    pub fn hash(&self) -> ValueHash {
        match self {
            Self::InMemory(bytes) => ValueHash::of(bytes),
            Self::Blob(held) => held.blob.sha256,
        }
    }

    /// Some of its bytes. This may block.
    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.start > range.end || range.end > self.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a read passes the end of its value"));
        }
        match self {
            Self::InMemory(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Self::Blob(held) => held.source.as_ref().ok_or(io::ErrorKind::NotFound)?.read(range),
        }
    }

    /// All its bytes at once. This may block.
    pub fn load(&self) -> io::Result<Bytes> {
        self.read(0..self.len())
    }

    /// The bytes of `range`, a piece at a time.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = io::Result<Bytes>> + Send + use<> {
        let value = self.clone();
        let end = range.end;
        range.step_by(PIECE_BYTES as usize).map(move |start| value.read(start..end.min(start + PIECE_BYTES)))
    }
}

impl From<Bytes> for Value {
    fn from(bytes: Bytes) -> Self {
        Self::InMemory(bytes)
    }
}

impl From<Blob> for Value {
    fn from(blob: Blob) -> Self {
        Self::Blob(Arc::new(HeldBlob { blob, source: None }))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::InMemory(own), Self::InMemory(other)) => own == other,
            _ => self.hash() == other.hash(),
        }
    }
}

impl Eq for Value {}

/// For binary formats: the bytes, or the pair of a blob's hash and size.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::InMemory(bytes) => bytes.serialize(serializer),
            Self::Blob(held) => (held.blob.sha256, held.blob.bytes).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Forms;

        impl<'de> Visitor<'de> for Forms {
            type Value = Value;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("bytes, or a blob")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Value, E> {
                Ok(Bytes::copy_from_slice(bytes).into())
            }

            fn visit_seq<Pair: SeqAccess<'de>>(self, pair: Pair) -> Result<Value, Pair::Error> {
                Blob::deserialize(de::value::SeqAccessDeserializer::new(pair)).map(Value::from)
            }
        }

        deserializer.deserialize_any(Forms)
    }
}
