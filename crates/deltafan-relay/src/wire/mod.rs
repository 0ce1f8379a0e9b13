//! The edge protocol as bytes, for each transport.

mod body;
pub(crate) mod deflate;
mod encodings;
mod feedback;
pub(crate) mod sse;
pub mod websocket;

use std::io;

use body::Checksum;
pub(crate) use body::Compression;
use bytes::Bytes;
use deltafan_blobs::BlobStores;
use deltafan_core::{
    Changes, Value,
    protocol::{Place, Stretch, ToEdge, Update, write_binary_parts, write_parts},
};
pub(crate) use encodings::{Encoding, Encodings};
pub(crate) use feedback::{Feedback, parse_json};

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

/// Where in an update a stretch starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Start(Place, Checksum);

/// An update, or one stretch of a long one, as bytes. A body has one part.
#[derive(Debug)]
pub(crate) struct Encoded {
    pub(crate) parts: Box<[Bytes]>,
    pub(crate) is_binary: bool,
    /// The blob that the update names as its pack, which is kept for as long as this is.
    pack: Option<Value>,
    pub(crate) rest: Option<Box<Rest>>,
}

/// What is left of a long update.
#[derive(Clone, Debug)]
pub(crate) struct Rest(Difference, Format, Start);

impl Encoded {
    pub(crate) fn ends_update(&self) -> bool {
        self.rest.is_none()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }
}

impl Format {
    fn is_packed(self) -> bool {
        matches!(self, Self::Stream(_, Shrinking::Packs) | Self::PackedBody)
    }

    /// This reads blobs, and may write one.
    fn encode(
        self,
        difference: &Difference,
        start: Start,
        stretch_bytes: usize,
        stores: &BlobStores,
    ) -> io::Result<Encoded> {
        if self.is_packed() {
            return self.encode_packed(&difference.to_packed(stores, self != Self::PackedBody));
        }
        let Start(place, mut checksum) = start;
        let stretch = Stretch::at(place, &difference.base(), &difference.to.content, stretch_bytes)?;
        let (header, mut parts) = (difference.with_changes(Changes::default()), Vec::new());
        if let Self::Body(compression) = self {
            let body =
                compression.apply(stretch.write_whole(&header), &mut checksum, stretch.next().is_none())?;
            parts.push(body.into_boxed_slice().into());
        } else {
            stretch.write_parts(&header, |json, is_last| {
                parts.push(self.message(json, is_last.then_some(&header)))
            });
        }
        let rest =
            stretch.next().map(|place| Box::new(Rest(difference.clone(), self, Start(place, checksum))));
        Ok(Encoded { parts: parts.into(), is_binary: false, pack: None, rest })
    }

    fn encode_packed(self, update: &Update) -> io::Result<Encoded> {
        let mut parts = Vec::new();
        match (self, &update.changes) {
            (Self::PackedBody, Changes::Packed(pack)) => {
                write_binary_parts(update, pack, true, |body| parts.push(body.into()));
            }
            (Self::Stream(Framing::WebSocket, _), Changes::Packed(pack)) => {
                write_binary_parts(update, pack, false, |part| parts.push(websocket::binary(&part)));
            }
            _ => write_parts(update, |json, is_last| {
                parts.push(self.message(json, is_last.then_some(update)))
            })?,
        }
        let pack = if let Changes::InBlob(pack) = &update.changes { Some(pack.clone()) } else { None };
        Ok(Encoded {
            parts: parts.into(),
            is_binary: matches!(update.changes, Changes::Packed(_)),
            pack,
            rest: None,
        })
    }

    fn message(self, json: &[u8], completes: Option<&Update>) -> Bytes {
        match self {
            Self::Stream(_, Shrinking::Deflate) => websocket::deflated(json),
            Self::Stream(framing, _) => framing.message(json, completes),
            Self::Body(_) | Self::PackedBody => Bytes::copy_from_slice(json),
        }
    }
}
