//! What callers ask of the center, and the replies that they get.
//!
//! Each request is defined by one constructor. Its type names the reply, and its body states what the request
//! needs and how it is served.
//!
//! | a request that | is a | defined in |
//! | --- | --- | --- |
//! | asks about one channel | [`Read`] | `queries/` |
//! | asks about many channels, or waits for acks | [`Request`] | `queries/` |
//! | changes one channel through its log | [`Write`] | `write.rs` |
//! | acts on edges, on the ledger or on many channels | [`Request`] | `commands.rs` |
//!
//! The HTTP API gives each call its path and its role, in `api/calls/`.

mod commands;
pub(super) mod inbox;
pub(super) mod paging;
pub(super) mod queries;
mod read;
mod reply;
mod request;
mod scope;
mod write;

pub use self::read::Read;
pub(crate) use self::reply::ShownEdges;
pub use self::reply::{Reply, Response};
pub(crate) use self::request::Quota;
pub use self::request::{AnyRequest, Request, RequestId};
pub use self::scope::Scope;
pub(crate) use self::write::Operation;
pub use self::write::{Idempotency, Write, Writer};
