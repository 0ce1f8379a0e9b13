//! The disk cache, from which a relay serves after a restart while the center is away.
//!
//! It is written behind the fan-out, and holds stable versions only: a relay that is cut off sends
//! a rolling-out version to nobody, so it has no use for one.

mod database;
mod writer;

pub use database::{CacheError, Database, Stored};
pub(crate) use writer::Writer;
