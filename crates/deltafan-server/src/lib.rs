//! This crate owns what the center and the relay both need to be a server: settings, logging, listening, TLS,
//! tokens, quotas, error responses, metrics, signals, memory and private files.
//!
//! It must know nothing of either server's state, nor of the link between them.

pub mod files;
mod flags;
mod half_close;
pub mod heap;
mod http_error;
mod listener;
mod logging;
pub mod metrics;
mod process;
pub mod quota;
mod serve;
pub mod settings;
mod tls;
pub mod token;

pub use flags::ServerFlags;
pub use half_close::Watched;
pub use http_error::{HttpError, require_plain_body};
pub use listener::{ListenError, Listener};
pub use logging::{LogLevel, init_logging};
pub use process::{raise_open_file_limit, termination};
pub use serve::{ServeLimits, serve, serve_also};
pub use tls::{TlsError, reloading_tls_config};
