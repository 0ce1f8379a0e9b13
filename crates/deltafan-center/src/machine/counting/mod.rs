//! From the relays' reports to counts: who must confirm, who has, and whether a rollout may go on.
//!
//! The `ledger` records what each edge has answered. `status` counts from it for a version, `rollout` for a
//! wave, and `gauges` for the whole center. `identity` says whether an edge id is taken, and `lockouts` which
//! edges are being turned away.

pub(super) mod counts;
pub(super) mod gauges;
pub(super) mod identity;
pub(super) mod ledger;
pub(super) mod lockouts;
pub(super) mod rollout;
pub(super) mod status;
