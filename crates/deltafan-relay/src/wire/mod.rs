//! The edge protocol as bytes, for each transport.

pub(crate) mod deflate;
mod encodings;
mod feedback;
pub(crate) mod sse;
pub mod websocket;

use std::io::Write;

use bytes::Bytes;
use deltafan_core::{
    Changes,
    protocol::{ToEdge, Update, write_binary_parts, write_parts},
};
pub(crate) use encodings::{Encoding, Encodings};
pub(crate) use feedback::Feedback;

use crate::fanout::Difference;

const IN_MEMORY: &str = "writing JSON to memory cannot fail";

/// How messages are wrapped on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Framing {
    WebSocket,
    /// Not chunked for HTTP/1.0, which is what nginx speaks to its upstreams by default.
    Sse {
        chunked: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

/// How a stream's large updates are made smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shrinking {
    None,
    /// WebSocket's `permessage-deflate`, which stock clients ask for.
    Deflate,
    Packs,
}

/// One way to write an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    /// In parts.
    Stream(Framing, Shrinking),
    /// Whole, as the body of a response.
    Body(Compression),
    /// The same, as a pack.
    PackedBody,
}

impl Framing {
    pub(crate) fn notice(self, notice: &ToEdge) -> Bytes {
        self.message(&serde_json::to_vec(notice).expect(IN_MEMORY), None)
    }

    pub(crate) fn heartbeat(self) -> Bytes {
        match self {
            Self::WebSocket => Bytes::from_static(websocket::PING),
            Self::Sse { chunked } => sse::comment(chunked),
        }
    }

    fn message(self, json: &[u8], completes: Option<&Update>) -> Bytes {
        match self {
            Self::WebSocket => websocket::text(json),
            Self::Sse { chunked } => sse::event(json, completes, chunked),
        }
    }
}

impl Format {
    fn encode(self, difference: &Difference) -> Box<[Bytes]> {
        let update = &match self {
            Self::Stream(_, Shrinking::Packs) => {
                difference.to_update_with(|old, new| Changes::between(old, new, usize::MAX))
            }
            Self::PackedBody => difference.to_update_with(Changes::packed),
            _ => difference.to_update(),
        };
        let mut parts = Vec::new();
        match (self, &update.changes) {
            (Self::Stream(Framing::WebSocket, _), Changes::Packed(pack)) => {
                write_binary_parts(update, pack, false, |part| parts.push(websocket::binary(&part)));
            }
            (Self::Stream(_, Shrinking::Deflate), _) => {
                write_parts(update, |json, _| parts.push(websocket::deflated(json)))
            }
            (Self::Stream(framing, _), _) => {
                write_parts(update, |json, last| parts.push(framing.message(json, last.then_some(update))));
            }
            (_, Changes::Packed(pack)) => {
                write_binary_parts(update, pack, true, |body| parts.push(body.into()))
            }
            (_, Changes::Listed(_)) => {
                let compression =
                    if let Self::Body(compression) = self { compression } else { Compression::None };
                let body = compression.apply(serde_json::to_vec(update).expect(IN_MEMORY)).expect(IN_MEMORY);
                parts.push(body.into_boxed_slice().into());
            }
        }
        parts.into()
    }
}

impl Compression {
    /// Its name in `Accept-Encoding` and `Content-Encoding`.
    pub(crate) fn name(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Gzip => Some("gzip"),
            Self::Zstd => Some("zstd"),
        }
    }

    fn apply(self, json: Vec<u8>) -> std::io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(json),
            Self::Zstd => zstd::bulk::compress(&json, zstd::DEFAULT_COMPRESSION_LEVEL),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(&json)?;
                encoder.finish()
            }
        }
    }
}
