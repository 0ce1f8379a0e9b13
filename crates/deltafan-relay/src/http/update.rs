//! An update as the response to a pull, or to a request for a public snapshot.

use std::{io, sync::Arc, time::Instant};

use bytes::Bytes;
use deltafan_core::protocol::code;
use deltafan_server::HttpError;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::{Either, StreamBody};
use hyper::body::Frame;

use super::{Response, codings, query::Query, reply};
use crate::{
    fanout::Difference,
    state::RelayState,
    wire::{Compression, Encoding, Format, Rest},
};

/// The form in which a request wants its update.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BodyForm {
    /// JSON, compressed as the request's headers ask.
    Json,
    Pack,
}

impl BodyForm {
    pub(super) fn asked_by(query: &Query) -> Result<Self, HttpError> {
        Ok(if query.takes_packs()? { Self::Pack } else { Self::Json })
    }
}

pub(super) async fn respond(
    state: &Arc<RelayState>,
    difference: &Difference,
    form: BodyForm,
    headers: &HeaderMap,
) -> Result<Response, HttpError> {
    Ok(Update::encode(state, difference, form, headers).await?.into_response(state))
}

/// One whole update, from bytes that every request for it shares.
pub(super) struct Update {
    /// The first stretch of the update.
    first: Arc<Encoding>,
    /// The first stretch is the only one.
    is_whole: bool,
    is_binary: bool,
    /// This is `None` for a pack, which is compressed already.
    compression: Option<Compression>,
}

impl Update {
    /// Waits until the first stretch is encoded.
    pub(super) async fn encode(
        state: &RelayState,
        difference: &Difference,
        form: BodyForm,
        headers: &HeaderMap,
    ) -> Result<Self, HttpError> {
        let start = async |compression: Option<Compression>| {
            let format = compression.map_or(Format::PackedBody, Format::Body);
            let first = state.encodings.of(difference, format, Instant::now());
            let Some(encoded) = first.finished().await else {
                return Err(HttpError::unavailable(
                    code::UNAVAILABLE,
                    "this relay cannot read a large value",
                ));
            };
            Ok(Self { is_whole: encoded.ends_update(), is_binary: encoded.is_binary, first, compression })
        };
        if form == BodyForm::Pack {
            return start(None).await;
        }
        let mut accepted = codings::accepted(headers);
        let best = accepted.next().ok_or_else(|| {
            let message = "Accept-Encoding allows none of zstd, gzip and identity";
            HttpError::new(StatusCode::NOT_ACCEPTABLE, "not_acceptable", message)
        })?;
        let update = start(Some(best)).await?;
        // A long body in zstd has several frames, of which some clients read only the first.
        if best == Compression::Zstd && !update.is_whole && accepted.any(|next| next == Compression::Gzip) {
            drop(update);
            return start(Some(Compression::Gzip)).await;
        }
        Ok(update)
    }

    pub(super) fn compression(&self) -> Compression {
        self.compression.unwrap_or(Compression::None)
    }

    pub(super) fn into_response(self, state: &Arc<RelayState>) -> Response {
        state.metrics.updates_sent.inc();
        let content_type = if self.is_binary { "application/octet-stream" } else { "application/json" };
        let body = if self.is_whole {
            Either::Left(count_as_sent(self.first, state).into())
        } else {
            let state = Arc::clone(state);
            let next = move |next| next_stretch(next, Arc::clone(&state));
            Either::Right(StreamBody::new(stream::try_unfold(Some(Next::First(self.first)), next).boxed()))
        };
        let mut response = reply::with_body(content_type, Bytes::new()).map(|_| body);
        if let Some(compression) = self.compression {
            let headers = response.headers_mut();
            headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
            if let Some(name) = compression.name() {
                headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(name));
            }
        }
        response
    }
}

/// A stretch is made only once the one before has been taken, so that a slow reader holds one at a time.
enum Next {
    First(Arc<Encoding>),
    Rest(Rest),
}

async fn next_stretch(
    next: Option<Next>,
    state: Arc<RelayState>,
) -> io::Result<Option<(Frame<Bytes>, Option<Next>)>> {
    let encoding = match next {
        None => return Ok(None),
        Some(Next::First(encoding)) => encoding,
        Some(Next::Rest(rest)) => state.encodings.of_rest(&rest, Instant::now()),
    };
    let encoded = encoding.finished().await.ok_or(io::ErrorKind::NotFound)?;
    let rest = encoded.rest.as_deref().cloned();
    Ok(Some((Frame::data(count_as_sent(encoding, &state)), rest.map(Next::Rest))))
}

fn count_as_sent(encoding: Arc<Encoding>, state: &RelayState) -> Bytes {
    let body = encoding.into_body();
    state.metrics.sent_bytes.inc_by(body.len() as u64);
    body
}
