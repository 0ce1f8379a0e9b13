//! The state machine, driven by hand: rows in a map, relays in memory, and time that moves when told.

mod audits;
mod bench;
mod history;
mod ledger;
mod messages;
mod properties;
mod publishing;
mod recovery;
mod relay;
mod replication;
mod rollouts;
