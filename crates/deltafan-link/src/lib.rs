//! The link between a center and a relay: what they say to each other, and its QUIC transport.
//!
//! This is all that the two know of each other. It knows neither the center's store nor the
//! relay's edges.

pub mod codec;
pub mod feed;
mod messages;
mod proof;
pub mod quic;
mod seal;

pub use messages::{
    Acked, Announcement, Audited, BlockRequest, Candidate, ChannelLimit, ChannelReport, ChildId, Down,
    Fallback, Features, Follow, GaveResults, Hello, Joining, Lookup, LookupOutcome, MAX_SLOTS_PER_SHARD,
    MAX_TIERS, ParentKey, Place, Rejected, Renewal, Report, Route, Slots, Trade, Transfer, Trust, TurnedAway,
    Unaudited, Unchecked, Up, Via, Withdrawn, check_tier,
};
pub use proof::{Proof, random_bytes};
pub use seal::{Seals, TrustDigest};
