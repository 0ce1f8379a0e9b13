//! The edge protocol as bytes, for each transport.

mod body;
pub(crate) mod deflate;
mod encoded;
mod encodings;
mod feedback;
mod format;
pub(crate) mod sse;
pub mod websocket;

pub(crate) use body::Compression;
pub(crate) use encoded::{Encoded, Rest};
pub(crate) use encodings::{Encoding, Encodings, Progress};
pub(crate) use feedback::{ChannelFeedback, Feedback, parse_json};
pub(crate) use format::{Format, Framing, Shrinking, StreamStyle};
