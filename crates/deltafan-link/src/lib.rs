//! The link between a center and a relay: what they say to each other, and its QUIC transport.
//!
//! This is all that the two know of each other. It knows neither the center's store nor the
//! relay's edges.

pub mod codec;
mod messages;
pub mod quic;

pub use messages::{
    Accounted, Acked, Announcement, Audited, BlockRequest, Candidate, ChannelReport, Down, Fallback,
    Features, Follow, Hello, Lookup, LookupOutcome, MAX_SLOTS_PER_SHARD, Rejected, Renewal, Report, Slots,
    Trade, Transfer, Trust, TurnedAway, Up, Withdrawn,
};
