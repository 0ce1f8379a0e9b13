//! An update as the response to a pull, or to a request for a public snapshot.

use std::{io, sync::Arc, time::Instant};

use bytes::Bytes;
use deltafan_core::protocol::code;
use deltafan_server::HttpError;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, header};
use http_body_util::{Either, StreamBody};
use hyper::body::Frame;

use super::{Response, reply};
use crate::{
    fanout::Difference,
    shared::Shared,
    wire::{Compression, Encoding, Format, Rest},
};

/// One whole update, from bytes that every request for it shares. Without `packs`, it is compressed as `headers` allow.
pub(super) async fn respond(
    shared: &Arc<Shared>,
    difference: &Difference,
    packs: bool,
    headers: &HeaderMap,
) -> Result<Response, HttpError> {
    let start = async |compression| {
        let format = if packs { Format::PackedBody } else { Format::Body(compression) };
        let encoding = shared.encodings.of(difference, format, Instant::now());
        let shape = encoding.finished().await.map(|encoded| (encoded.ends_update(), encoded.is_binary));
        let unreadable = || HttpError::unavailable(code::UNAVAILABLE, "this relay cannot read a large value");
        shape.map(|shape| (encoding, shape, compression)).ok_or_else(unreadable)
    };
    let mut accepted =
        [Compression::Zstd, Compression::Gzip].into_iter().filter(|it| !packs && accepts(headers, *it));
    let mut started = start(accepted.next().unwrap_or(Compression::None)).await?;
    // A long body in zstd has several frames, of which some clients read only the first.
    if let ((_, (false, _), _), Some(gzip)) = (&started, accepted.next()) {
        drop(started);
        started = start(gzip).await?;
    }
    let (encoding, (is_whole, is_binary), compression) = started;

    shared.metrics.updates_sent.inc();
    let content_type = if is_binary { "application/octet-stream" } else { "application/json" };
    let mut response = reply::with_body(content_type, Bytes::new()).map(|_| {
        if is_whole {
            Either::Left(count_as_sent(encoding, shared).into())
        } else {
            Either::Right(StreamBody::new(
                stream::try_unfold(Some(Next::First(encoding)), {
                    let shared = Arc::clone(shared);
                    move |next| next_stretch(next, Arc::clone(&shared))
                })
                .boxed(),
            ))
        }
    });
    if !packs {
        let headers = response.headers_mut();
        headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
        headers.extend(
            compression.name().map(|name| (header::CONTENT_ENCODING, HeaderValue::from_static(name))),
        );
    }
    Ok(response)
}

/// A stretch is made only once the one before has been taken, so that a slow reader holds one at a time.
enum Next {
    First(Arc<Encoding>),
    Rest(Rest),
}

async fn next_stretch(
    next: Option<Next>,
    shared: Arc<Shared>,
) -> io::Result<Option<(Frame<Bytes>, Option<Next>)>> {
    let encoding = match next {
        None => return Ok(None),
        Some(Next::First(encoding)) => encoding,
        Some(Next::Rest(rest)) => shared.encodings.of_rest(&rest, Instant::now()),
    };
    let rest = encoding.finished().await.ok_or(io::ErrorKind::NotFound)?.rest.as_deref().cloned();
    Ok(Some((Frame::data(count_as_sent(encoding, &shared)), rest.map(Next::Rest))))
}

fn count_as_sent(encoding: Arc<Encoding>, shared: &Shared) -> Bytes {
    let body = encoding.into_body();
    shared.metrics.sent_bytes.inc_by(body.len() as u64);
    body
}

fn accepts(headers: &HeaderMap, compression: Compression) -> bool {
    reply::list(headers, header::ACCEPT_ENCODING).any(|coding| {
        let (coding, weight) = coding.split_once(';').unwrap_or((coding, ""));
        let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse::<f32>().ok());
        compression.name().is_some_and(|name| coding.trim().eq_ignore_ascii_case(name)) && weight != Some(0.0)
    })
}
