//! From a durable version to the relays and their edges, and asking again when an answer is missing.

pub(super) mod audit;
pub(super) mod channel_sweeps;
pub(super) mod crossed_answers;
pub(super) mod feed;
pub(super) mod link;
pub(super) mod redelivery;
pub(super) mod relays;
pub(super) mod retry;
pub(super) mod version_ages;
