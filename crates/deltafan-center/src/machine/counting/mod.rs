//! From the relays' reports to counts: who must confirm, who has, and whether a rollout may go on.

pub(super) mod counts;
pub(super) mod gauges;
pub(super) mod identity;
pub(super) mod ledger;
pub(super) mod lockouts;
pub(super) mod rollout;
pub(super) mod status;
