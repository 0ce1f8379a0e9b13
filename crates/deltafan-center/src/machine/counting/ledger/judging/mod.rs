//! Reading the ledger: how each edge stands with a version or a message, and the counts that follow from
//! that.
//!
//! Nothing here changes an entry.

pub(super) mod groups;
pub(super) mod judgement;
pub(super) mod reason_key;
pub(super) mod selection;
pub(super) mod snapshot;
pub(super) mod target;
