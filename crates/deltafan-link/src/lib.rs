//! The link between a relay and the center, or between a relay and its parent.
//!
//! This crate owns the messages that the two ends exchange ([`Up`] and [`Down`]), their encoding ([`codec`]), their
//! transport ([`quic`]), the rules by which a sender keeps a relay up to date ([`feed`]), and the proofs and seals that
//! keep a parent from posing as a child or as the center.
//!
//! It is all that the center and the relay know of each other. It must not know the center's store or the relay's
//! edges.

pub mod codec;
pub mod feed;
mod messages;
mod proof;
pub mod quic;
mod seal;

pub use messages::{
    Acked, Announcement, Audited, BlockRequest, Candidate, ChannelLimit, ChannelReport, ChildId, Down,
    Fallback, Features, Follow, GaveResults, Hello, Joining, Lookup, LookupOutcome, MAX_SLOTS_PER_SHARD,
    MAX_TIERS, Place, Rejected, Renewal, Report, Route, Slots, Trade, Transfer, Trust, TurnedAway, Unaudited,
    Unchecked, Up, Via, Withdrawn, check_tier,
};
pub use proof::{ParentKey, Proof, random_bytes};
pub use seal::{Seals, TrustDigest};
