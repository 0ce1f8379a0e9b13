//! The requests and responses of the center's HTTP API, shared by the center and its clients.
//!
//! Each type names its route. Requests refuse unknown fields, so that a typo cannot be mistaken for a
//! default; responses accept them, so that an older client can read a newer center. This crate also owns the
//! grammar of rollout plans. It knows nothing of HTTP libraries, of the store, or of how a response is made.
//!
//! The doc comments of its types and their fields become the descriptions in `/openapi.json`.

mod audit;
mod bookmark;
mod channel;
mod edge;
mod error;
mod event;
mod fleet;
mod history;
mod plan;
mod publish;
mod results;
mod rollout;
pub mod schema;
mod selection;
mod status;
mod timestamp;
mod token;

pub use audit::*;
pub use bookmark::*;
pub use channel::*;
pub use edge::*;
pub use error::*;
pub use event::*;
pub use fleet::*;
pub use history::*;
pub use plan::*;
pub use publish::*;
pub use results::*;
pub use rollout::*;
pub use selection::*;
pub use status::*;
pub use timestamp::Timestamp;
pub use token::*;

/// The header that makes a write safe to repeat.
pub const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";

/// The rows in a page when the query gives no `limit`.
pub const DEFAULT_PAGE_ROWS: usize = 100;

/// The most rows in a page; a larger `limit` is cut to this.
pub const MAX_PAGE_ROWS: usize = 10_000;

/// The rows to put in a page, given the `limit` of its query.
pub fn page_rows(limit: Option<u32>) -> usize {
    limit.map_or(DEFAULT_PAGE_ROWS, |limit| (limit as usize).clamp(1, MAX_PAGE_ROWS))
}
