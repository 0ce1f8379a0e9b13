//! The state machine, driven by hand: rows in a map, relays in memory, and time that moves when told.

mod audits;
mod bench;
mod bounds;
mod feed;
mod forgetting;
mod gates;
mod history;
mod isolation;
mod ledger;
mod lists;
mod messages;
mod presence;
mod properties;
mod publishing;
mod recovery;
mod relay;
mod restarts;
mod restores;
mod results;
mod rollouts;
