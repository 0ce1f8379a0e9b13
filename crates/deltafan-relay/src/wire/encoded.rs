//! Turns an update into bytes. A long update is encoded one *stretch* at a time, so that it is never in
//! memory as a whole.

use std::io;

use bytes::Bytes;
use deltafan_blobs::BlobStores;
use deltafan_core::{
    Changes, Value,
    protocol::{Place, Stretch, Update, write_binary_parts, write_parts},
};

use super::{
    body::Checksum,
    format::{Format, Framing},
    websocket,
};
use crate::fanout::Difference;

/// Where in an update a stretch starts. The default is the start of the update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Start {
    place: Place,
    /// The checksum of the stretches before this one.
    checksum: Checksum,
}

/// An update, or one stretch of a long one, as bytes.
#[derive(Debug)]
pub(crate) struct Encoded {
    /// The messages to write to a stream. The body of a response has exactly one part.
    pub(crate) parts: Box<[Bytes]>,
    pub(crate) is_binary: bool,
    /// The blob that the update names as its pack. Holding it here keeps it on disk for the edges to fetch.
    pub(super) pack: Option<Value>,
    pub(crate) rest: Option<Box<Rest>>,
}

/// What is left of a long update.
#[derive(Clone, Debug)]
pub(crate) struct Rest {
    pub(super) difference: Difference,
    pub(super) format: Format,
    pub(super) start: Start,
}

impl Encoded {
    /// Encodes the stretch at `start`. This may block, since it reads blobs and may write one.
    pub(super) fn new(
        difference: &Difference,
        format: Format,
        start: Start,
        stretch_bytes: usize,
        stores: &BlobStores,
    ) -> io::Result<Self> {
        if format.is_packed() {
            let may_list = format != Format::PackedBody;
            return Self::packed(&difference.to_packed(stores, may_list), format);
        }
        let Start { place, mut checksum } = start;
        let stretch = Stretch::at(place, &difference.base(), &difference.to.content, stretch_bytes)?;
        let header = difference.with_changes(Changes::default());
        let mut parts = Vec::new();
        if let Format::Body(compression) = format {
            let is_last = stretch.next().is_none();
            let body = compression.apply(stretch.write_whole(&header), &mut checksum, is_last)?;
            parts.push(body.into_boxed_slice().into());
        } else {
            stretch.write_parts(&header, |json, is_last| {
                parts.push(format.message(json, is_last.then_some(&header)))
            });
        }
        let next_start = stretch.next().map(|place| Start { place, checksum });
        let rest = next_start.map(|start| Box::new(Rest { difference: difference.clone(), format, start }));
        Ok(Self { parts: parts.into(), is_binary: false, pack: None, rest })
    }

    /// An update with a pack is always one stretch, because a large pack travels as a blob.
    fn packed(update: &Update, format: Format) -> io::Result<Self> {
        let mut parts = Vec::new();
        let is_one_part = format == Format::PackedBody;
        match (format, &update.changes) {
            (Format::PackedBody, Changes::Packed(pack)) => {
                write_binary_parts(update, pack, is_one_part, |body| parts.push(body.into()));
            }
            (Format::Stream(Framing::WebSocket, _), Changes::Packed(pack)) => {
                write_binary_parts(update, pack, is_one_part, |part| parts.push(websocket::binary(&part)));
            }
            _ => write_parts(update, |json, is_last| {
                parts.push(format.message(json, is_last.then_some(update)))
            })?,
        }
        let pack = if let Changes::InBlob(pack) = &update.changes { Some(pack.clone()) } else { None };
        let is_binary = matches!(update.changes, Changes::Packed(_));
        Ok(Self { parts: parts.into(), is_binary, pack, rest: None })
    }

    pub(crate) fn ends_update(&self) -> bool {
        self.rest.is_none()
    }

    /// The bytes, if there is only one part and no stretch follows it.
    pub(crate) fn as_single_part(&self) -> Option<&Bytes> {
        match &*self.parts {
            [only] if self.ends_update() => Some(only),
            _ => None,
        }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }
}
