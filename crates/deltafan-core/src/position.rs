//! Where in a channel's history someone stands.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Invalid;

/// A channel's version. It stays below 2^53, so that JavaScript reads it exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Version(u64);

const VERSION_RULE: &str = "use a whole number from 0 to 2^53 - 1";

impl Version {
    /// How far a recovery jumps: enough to pass whatever an edge that is still away may hold.
    pub const JUMP: u64 = 1_000_000_000;
    /// Nothing is published, or held.
    pub const ZERO: Self = Self(0);
    /// The highest version.
    pub const MAX: Self = Self((1 << 53) - 1);

    /// `None` above [`Version::MAX`].
    pub const fn new(number: u64) -> Option<Self> {
        if number <= Self::MAX.0 { Some(Self(number)) } else { None }
    }

    /// The number itself.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// Whether this is [`Version::ZERO`].
    pub const fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// The version `steps` higher, if there is one.
    pub fn checked_add(self, steps: u64) -> Option<Self> {
        self.0.checked_add(steps).and_then(Self::new)
    }

    /// The sum modulo 2^53, by which two ends compare many versions at once.
    pub fn sum(versions: impl IntoIterator<Item = Self>) -> Self {
        versions.into_iter().fold(Self::ZERO, |sum, version| Self((sum.0 + version.0) & Self::MAX.0))
    }

    /// The number before this one; zero stays zero.
    pub const fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl From<u32> for Version {
    fn from(number: u32) -> Self {
        Self(number.into())
    }
}

impl TryFrom<u64> for Version {
    type Error = Invalid;

    fn try_from(number: u64) -> Result<Self, Invalid> {
        Self::new(number).ok_or_else(|| Invalid::new("version", &number.to_string(), VERSION_RULE))
    }
}

impl FromStr for Version {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().ok().and_then(Self::new).ok_or_else(|| Invalid::new("version", text, VERSION_RULE))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Defines a fixed number of bytes that are text in JSON and raw in binary formats.
macro_rules! fixed_bytes {
    ($(#[$doc:meta])* $name:ident, $length:literal, $encode:expr, $decode:expr, $what:literal, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name([u8; $length]);

        impl $name {
            /// Wraps the raw bytes.
            pub const fn from_bytes(bytes: [u8; $length]) -> Self {
                Self(bytes)
            }

            /// The raw bytes.
            pub const fn as_bytes(&self) -> &[u8; $length] {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let decode: fn(&str) -> Option<Vec<u8>> = $decode;
                let bytes = decode(text).and_then(|bytes| bytes.try_into().ok());
                bytes.map(Self).ok_or_else(|| $crate::Invalid::new($what, text, $rule))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let encode: fn(&[u8]) -> String = $encode;
                out.pad(&encode(&self.0))
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, out)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serializer.serialize_bytes(&self.0)
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                use serde::de::Error;
                if deserializer.is_human_readable() {
                    return String::deserialize(deserializer)?.parse().map_err(D::Error::custom);
                }
                bytes::Bytes::deserialize(deserializer)?[..].try_into().map(Self).map_err(D::Error::custom)
            }
        }
    };
}
pub(crate) use fixed_bytes;

fixed_bytes!(
    /// The hash of a channel's whole content.
    Digest,
    32,
    |bytes| hex::encode(bytes),
    |text| hex::decode(text).ok(),
    "digest",
    "it has 64 hex digits"
);

impl Digest {
    /// The digest of a channel without keys, which is the SHA-256 of no bytes.
    pub const EMPTY: Self = Self([
        0xe3, 0xb0, 0xc4, 0x42, 0x98, 0xfc, 0x1c, 0x14, 0x9a, 0xfb, 0xf4, 0xc8, 0x99, 0x6f, 0xb9, 0x24, 0x27,
        0xae, 0x41, 0xe4, 0x64, 0x9b, 0x93, 0x4c, 0xa4, 0x95, 0x99, 0x1b, 0x78, 0x52, 0xb8, 0x55,
    ]);
}

/// A version, and the digest of its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub version: Version,
    pub digest: Digest,
}

impl Default for Position {
    /// Version 0, with no keys.
    fn default() -> Self {
        Self { version: Version::ZERO, digest: Digest::EMPTY }
    }
}
