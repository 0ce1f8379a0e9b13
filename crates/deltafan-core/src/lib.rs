//! The types that all of deltafan shares: names, positions, content and its digest, the messages of the
//! edge protocol, and the rules that every edge and every ledger must share.
//!
//! Nothing here opens a file or a socket, reads a clock or knows of servers.

mod admission;
mod answers;
mod change;
pub mod chunk;
mod content;
mod credentials;
pub mod cursor;
pub mod executable;
mod key;
mod labels;
pub mod limits;
mod manifest;
mod name;
pub mod pack;
pub mod patience;
mod position;
mod presence;
mod profile;
pub mod protocol;
pub mod replica;
pub mod results;
mod rolled_back;
mod scope;
mod signature;
pub mod token;
mod value;

pub use admission::Admission;
pub use answers::Answers;
pub use change::Change;
pub use content::{Content, HasBlobs};
pub use credentials::quotable;
pub use key::Key;
pub use labels::Labels;
pub use manifest::Manifest;
pub use name::{ChannelName, EdgeId, Region, RelayName, Release, TokenId};
pub use pack::{BadPack, Changes};
pub use position::{Digest, Position, Version};
pub use presence::Presence;
pub use profile::{Profile, ProfileExtras};
pub use replica::Replica;
pub use rolled_back::{RolledBack, VersionRange};
pub use scope::{ACCESS_KEYS_CHANNEL, ChannelPattern, Role};
pub use signature::{Signature, SignedPosition, SigningKey, UpdateKey};
pub use value::{Blob, HeldBlob, Source, Value, ValueHash};

/// Input that is not what it should be. The text names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    /// Quotes at most the start of `text`, since it comes from outside and may be huge.
    pub(crate) fn new(what: &str, text: &str, rule: &str) -> Self {
        let start = &text[..text.floor_char_boundary(60)];
        let cut = if start.len() < text.len() { "…" } else { "" };
        Self(format!("{start:?}{cut} is not a valid {what}: {rule}"))
    }
}

/// For fields that are left out of an encoding while they say nothing.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
