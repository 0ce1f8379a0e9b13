//! The link between a center and a relay: what they say to each other, and its QUIC transport.
//!
//! This is all that the two know of each other. It knows neither the center's store nor the
//! relay's edges.

pub mod codec;
mod messages;
pub mod quic;

pub use messages::{
    Acked, Audited, Candidate, ChannelReport, Down, Follow, Hello, Joined, Recall, Recalled, Recollection,
    Rejected, Renewal, Report, Slots, Transfer, Trust, Up, Withdrawn,
};
