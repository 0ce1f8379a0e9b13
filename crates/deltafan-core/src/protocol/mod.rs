//! The JSON messages between a relay and an edge.

mod from_edge;
mod listing;
mod parts;
mod to_edge;

pub use from_edge::{Answer, FromEdge, Subscribe};
pub use listing::{Place, STRETCH_BYTES, Stretch};
pub use parts::{Assembler, BrokenParts, Part, write_binary_parts, write_parts};
pub use to_edge::{ToEdge, Update, code};
