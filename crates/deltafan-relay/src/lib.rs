//! The relay: it follows channels at the center, serves them to thousands of edges, and reports
//! their answers back in aggregate.
//!
//! [`replication`] and [`fanout`] are the protocol, as state machines without I/O. Around them,
//! `upstream` holds the link, `downstream` those of relays below, [`cache`] and `blobs` the disk, `http` the listener, and each `worker` the
//! sockets of one shard. The relay knows nothing of the center but the link's messages.

mod blobs;
pub mod cache;
mod clock;
mod config;
mod connections;
mod downstream;
mod fallbacks;
pub mod fanout;
mod flag;
mod gateways;
mod http;
mod metrics;
mod reclaim;
pub mod replication;
mod server;
mod state;
mod turned_away;
mod upstream;
pub mod wire;
mod worker;

pub use config::{Config, Limits};
pub use deltafan_server::quota::Limit;
pub use server::{Relay, StartError, main, start};
pub use upstream::TokenFileError;
