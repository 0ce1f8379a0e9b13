//! The disk cache, from which a relay serves after a restart while the center is away.
//!
//! It is written in the background, so the fan-out never waits for the disk. It holds only stable versions, because a
//! relay that is cut off sends a candidate to nobody.

mod database;
mod writer;

pub use database::{CacheError, Database, Stored};
pub(crate) use writer::Writer;
