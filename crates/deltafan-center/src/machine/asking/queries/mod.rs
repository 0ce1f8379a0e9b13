//! Callers' questions. None of them changes what the center stores.
//!
//! A question about one channel is a [`Read`](super::Read), which becomes work on snapshots of the channel's
//! log and ledger. One that spans channels is a [`Listing`], which reads a slice at a time.

mod channel_list;
mod content;
mod diff;
mod directory;
mod edges;
mod history;
mod info;
mod listing;
pub(crate) mod private_keys;
mod results;
mod search;
mod status;
mod why;

pub(in crate::machine) use self::listing::{Catalog, Listing};
