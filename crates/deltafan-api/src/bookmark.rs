//! Bookmarks: numbers that a writer stores together with a version, to say how far it has read its own source.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// The most bookmarks that one channel keeps.
pub const MAX_BOOKMARKS: usize = 1024;

/// The bookmark that a restore or a recovery leaves on a message channel. The channel's other bookmarks may then be
/// behind what the edges have run, so none of them can be moved until a write removes this one.
pub const RESTORED_BOOKMARK: &str = "restored";

/// Moves a bookmark. If it is not at `from`, the whole write is refused, so nothing can be written twice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BookmarkMove {
    /// Up to 300 bytes.
    pub name: String,
    /// Where it must be now; null if it must be new.
    #[serde(default, deserialize_with = "exact_in_json")]
    #[schema(maximum = 9007199254740991_u64)]
    pub from: Option<u64>,
    /// Where it goes; null removes it.
    #[serde(default, deserialize_with = "exact_in_json")]
    #[schema(maximum = 9007199254740991_u64)]
    pub to: Option<u64>,
}

/// Refuses a number of 2^53 or more, which many readers of JSON would round.
fn exact_in_json<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    match Option::deserialize(deserializer)? {
        Some(number) if number >= 1 << 53 => Err(D::Error::custom("a bookmark must be under 2^53")),
        number => Ok(number),
    }
}

/// The response to `GET /v1/channels/{channel}/bookmarks`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Bookmarks {
    /// By name.
    pub bookmarks: BTreeMap<String, u64>,
}
