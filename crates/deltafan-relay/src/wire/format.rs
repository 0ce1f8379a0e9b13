//! The ways in which messages and updates are written for an edge.

use bytes::Bytes;
use deltafan_core::protocol::{ToEdge, Update};

use super::{
    body::Compression,
    sse::{self, Chunking},
    websocket,
};

/// How messages are wrapped on a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Framing {
    WebSocket,
    Sse(Chunking),
}

/// How a stream's large updates are made smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shrinking {
    None,
    /// WebSocket's `permessage-deflate`, which stock clients ask for.
    Deflate,
    Packs,
}

/// How the relay writes to one stream, as the stream's request asked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamStyle {
    pub(crate) framing: Framing,
    pub(crate) shrinking: Shrinking,
    /// The time that the edge wants between heartbeats, or 0 to leave that to the relay.
    pub(crate) heartbeat_seconds: u16,
}

/// One way to write an update. Subscribers with the same format share the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    /// Messages on a stream, one for each part of the update.
    Stream(Framing, Shrinking),
    /// The body of a response, with the whole update as JSON.
    Body(Compression),
    /// The body of a response, with the whole update as a pack.
    PackedBody,
}

impl Framing {
    pub(crate) fn notice(self, notice: &ToEdge) -> Bytes {
        self.message(&serde_json::to_vec(notice).expect("writing JSON to memory cannot fail"), None)
    }

    pub(crate) fn heartbeat(self) -> Bytes {
        match self {
            Self::WebSocket => Bytes::from_static(websocket::PING),
            Self::Sse(chunking) => sse::comment(chunking),
        }
    }

    fn message(self, json: &[u8], completes: Option<&Update>) -> Bytes {
        match self {
            Self::WebSocket => websocket::text(json),
            Self::Sse(chunking) => sse::event(json, completes, chunking),
        }
    }
}

impl Format {
    pub(super) fn is_packed(self) -> bool {
        matches!(self, Self::Stream(_, Shrinking::Packs) | Self::PackedBody)
    }

    /// Wraps one part of an update. For the last part, `completes` is that update.
    pub(super) fn message(self, json: &[u8], completes: Option<&Update>) -> Bytes {
        match self {
            Self::Stream(_, Shrinking::Deflate) => websocket::deflated(json),
            Self::Stream(framing, _) => framing.message(json, completes),
            Self::Body(_) | Self::PackedBody => Bytes::copy_from_slice(json),
        }
    }
}
