//! The deltafan center: where versions are published and kept, and where acks are counted.
//!
//! [`machine`] makes every decision, without I/O. The rest is its shell: [`start`] listens, waits for the
//! lease on the [`store`], loads the machine from it, and feeds it the API's calls and the relays' messages.
//!
//! The center must know nothing of how edges are served. It knows relays only through `deltafan-link`, and edges only
//! through what relays report.
//!
//! | modules, from the top down | what they do |
//! | --- | --- |
//! | `program`, `server`, `config` | Read the flags, listen, and run one term after another. |
//! | `api`, `dashboard` | Turn HTTP calls into requests. |
//! | `active` | Runs the machine during a term, and does its I/O. |
//! | `tokens`, `blobs`, `events`, `webhooks` | Keep what is stored beside the machine's own state. |
//! | `machine` | Decides. |
//! | `rows`, `store`, `postgres` | Encode records as rows, and keep those in SQLite or PostgreSQL. |
//! | `keys`, `new_event` | The root secret, and the description of an event. |

mod active;
mod api;
mod blobs;
mod blocking;
mod config;
mod dashboard;
mod error;
mod events;
pub mod key_ring;
pub mod keys;
mod line;
pub mod machine;
mod metrics;
mod new_event;
mod permits;
pub mod postgres;
mod program;
pub mod restore;
mod rows;
mod server;
pub mod store;
mod tokens;
mod webhooks;

pub use config::{Config, ConfigError};
pub use error::CenterError;
pub use new_event::NewEvent;
pub use program::main;
pub use server::{Running, start};
