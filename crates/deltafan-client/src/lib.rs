//! The deltafan library for applications: an edge that follows channels through relays, and a
//! publisher that writes to the center.
//!
//! It owns connections, failover, the edge's token and what an edge keeps on disk. It must not know how the servers
//! work inside: it speaks only the edge protocol and the center's HTTP API.
//!
//! The edge's decisions are in [`machine`], which does no I/O. `shell` carries them out, with `transport` for the
//! network and `disk` for files. [`Client`], [`Subscription`] and [`Messages`] are the application's side.
//!
//! ```no_run
//! use deltafan_client::{Client, Config, TokenSource};
//!
//! # async fn follow() -> Result<(), Box<dyn std::error::Error>> {
//! let mut config = Config::new(["https://relay.example.com"], TokenSource::File("edge.token".into()));
//! config.edge = Some("web-1".parse()?);
//! let client = Client::start(config)?;
//!
//! let mut flags = client.subscribe("flags".parse()?)?;
//! loop {
//!     let update = flags.next().await?;
//!     match update.content.get("checkout") {
//!         Some(_) => flags.ack(&update).await?,
//!         None => flags.nack(&update, "the flag `checkout` is missing"),
//!     }
//! }
//! # }
//! ```

mod client;
mod config;
mod disk;
mod error;
mod holding;
mod http_clients;
pub mod machine;
mod mailbox;
mod messages;
pub mod publisher;
mod shell;
mod status;
mod subscription;
mod token;
mod token_source;
mod transport;
mod uptime;

pub use client::Client;
pub use config::{Config, Transport};
pub use deltafan_core::cursor::Due;
pub use deltafan_core::replica::Received;
pub use deltafan_core::{
    Change, ChannelName, Content, Digest, EdgeId, Key, Labels, Manifest, RolledBack, Value, Version,
};
pub use disk::LocalCopy;
#[doc(hidden)]
pub use disk::RecordFile;
pub use error::{Error, Fault};
pub use holding::Holding;
pub use machine::{MessageOptions, Occasion, StartAt, Transfer};
pub use messages::Messages;
pub use status::{ChannelStatus, Status};
pub use subscription::{Audit, Event, News, Subscription, Update};
pub use token_source::TokenSource;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guides/rust-client.md")]
struct ManualCompiles;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/rust-client.md")]
struct ReferenceCompiles;
