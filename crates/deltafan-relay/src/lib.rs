//! The relay. It follows channels at the center, serves them to thousands of edges, and reports their answers back in
//! aggregate. It must know nothing of the center but the link's messages.
//!
//! Two state machines without I/O make the decisions: [`replication`] keeps the channels equal to the center's, and
//! [`fanout`] serves the edges of one shard. The other modules do their I/O:
//!
//! - `upstream` holds the link to the center or a parent, and `downstream` holds the links to children.
//! - [`cache`] and `blobs` keep content on the disk.
//! - `http` accepts the edges' connections, and hands each stream to the `worker` thread of its shard.
//! - `server` starts all of these, and `state` holds what they read in common.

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
mod name;
mod program;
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
pub use program::main;
pub use server::{Relay, StartError, start};
pub use upstream::TokenFileError;
