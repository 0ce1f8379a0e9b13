//! Requests for a WebSocket or an event stream.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use deltafan_core::protocol::{Subscribe, ToEdge};
use deltafan_server::{HttpError, token::Claims};
use http::{HeaderName, StatusCode, Version, header, request::Parts};

use super::{Response, headers, query::Query, reply};
use crate::{
    fanout::{EdgeError, Identity},
    state::RelayState,
    wire::{
        Framing, Shrinking, StreamStyle, deflate,
        sse::{self, Chunking},
        websocket,
    },
    worker::Opening,
};

/// The headers that a WebSocket handshake must have. The refusal of a handshake carries them too, to say what
/// this path takes.
pub(super) const UPGRADE_HEADERS: [(HeaderName, &str); 3] =
    [(header::UPGRADE, "websocket"), (header::CONNECTION, "upgrade"), (header::SEC_WEBSOCKET_VERSION, "13")];

const WEBSOCKET_KEY_BYTES: usize = 16;

/// What a request's query asks of its stream.
pub(super) struct StreamOptions {
    shrinking: Shrinking,
    heartbeat_seconds: u16,
    /// The relay has lost the center, and the edge wants to hear that before any content.
    says_stale_first: bool,
}

impl StreamOptions {
    pub(super) fn of(query: &Query, state: &RelayState) -> Result<Self, HttpError> {
        let shrinking = if query.takes_packs()? { Shrinking::Packs } else { Shrinking::None };
        Ok(Self {
            shrinking,
            heartbeat_seconds: query.heartbeat_seconds(&state.config)?,
            says_stale_first: query.wants_stale_first()? && state.stale.get(),
        })
    }

    /// The response's head, followed by the notice that the relay is stale if the edge wants that first.
    fn first_bytes(&self, head: Bytes, framing: Framing) -> Bytes {
        if !self.says_stale_first {
            return head;
        }
        let code = EdgeError::Stale.code().into();
        let message = EdgeError::Stale.to_string();
        [head, framing.notice(&ToEdge::Error { channel: None, code, message })].concat().into()
    }
}

pub(super) fn websocket(
    request: &Parts,
    options: StreamOptions,
    identity: Identity,
    claims: Arc<Claims>,
) -> Result<Box<Opening>, HttpError> {
    let has = |name, wanted: &str| {
        headers::items(&request.headers, name).any(|item| item.eq_ignore_ascii_case(wanted))
    };
    if request.version != Version::HTTP_11
        || !UPGRADE_HEADERS.into_iter().all(|(name, value)| has(name, value))
    {
        let message = "this path needs a WebSocket handshake of version 13, in HTTP/1.1; \
                       a proxy must pass on Upgrade and Connection";
        return Err(HttpError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message));
    }
    let key = headers::only(&request.headers, header::SEC_WEBSOCKET_KEY)
        .filter(|key| BASE64_STANDARD.decode(key).is_ok_and(|nonce| nonce.len() == WEBSOCKET_KEY_BYTES));
    let (Some(key), Some(_)) = (key, headers::only(&request.headers, header::HOST)) else {
        let message = "a handshake needs one Host, and one Sec-WebSocket-Key of 16 bytes in base64";
        return Err(HttpError::bad_request("bad_handshake", message));
    };
    // A stream that takes packs is not deflated, because a pack is compressed already.
    let offers = headers::items(&request.headers, header::SEC_WEBSOCKET_EXTENSIONS);
    let deflate = offers.filter(|_| options.shrinking == Shrinking::None).find_map(deflate::accept);
    Ok(Box::new(Opening {
        identity,
        claims,
        style: StreamStyle {
            framing: Framing::WebSocket,
            shrinking: if deflate.is_some() { Shrinking::Deflate } else { options.shrinking },
            heartbeat_seconds: options.heartbeat_seconds,
        },
        head: options.first_bytes(websocket::head(key.as_bytes(), deflate), Framing::WebSocket),
        subscribe: None,
    }))
}

pub(super) fn events(
    request: &Parts,
    options: StreamOptions,
    asked: Subscribe,
    identity: Identity,
    claims: Arc<Claims>,
) -> Box<Opening> {
    let subscribe = match request.headers.get("last-event-id").filter(|id| !id.is_empty()) {
        None => asked,
        // After an id that cannot be parsed, the stream starts from nothing. Such an id does not tell what
        // the client holds, and a browser would never retry after a refusal.
        Some(id) => sse::resume_from(asked.channel.clone(), id.to_str().unwrap_or_default())
            .unwrap_or(Subscribe { version: Default::default(), digest: None, sig: None, ..asked }),
    };
    let chunking = if request.version == Version::HTTP_11 { Chunking::Chunked } else { Chunking::None };
    let framing = Framing::Sse(chunking);
    Box::new(Opening {
        identity,
        claims,
        style: StreamStyle {
            framing,
            shrinking: options.shrinking,
            heartbeat_seconds: options.heartbeat_seconds,
        },
        head: options.first_bytes(sse::head(chunking), framing),
        subscribe: Some(subscribe),
    })
}

/// An event stream that ends at once. It takes the place of a refusal, which a browser would never retry.
pub(super) fn come_back_later(refusal: &HttpError) -> Response {
    let mut response =
        reply::with_body("text/event-stream", format!(": {refusal}\n{}", sse::retry(Duration::from_secs(1))));
    reply::close_after(&mut response);
    response
}
