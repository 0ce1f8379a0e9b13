//! Requests for a WebSocket or an event stream.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use deltafan_core::protocol::{Subscribe, ToEdge};
use deltafan_server::{HttpError, token::Claims};
use http::{HeaderName, StatusCode, Version, header, request::Parts};

use super::{Response, query::Query, reply};
use crate::{
    fanout::{EdgeError, Identity},
    state::RelayState,
    wire::{Framing, Shrinking, deflate, sse, websocket},
    worker::Opening,
};

/// What the refusal of a handshake says that this path takes.
pub(super) const UPGRADE_OFFER: [(HeaderName, &str); 3] =
    [(header::UPGRADE, "websocket"), (header::CONNECTION, "upgrade"), (header::SEC_WEBSOCKET_VERSION, "13")];

/// What a request's query asks of its stream.
pub(super) struct Wishes {
    shrinking: Shrinking,
    heartbeat_seconds: u16,
    /// The relay has lost the center, and the edge wants to hear that before any content.
    says_stale_first: bool,
}

impl Wishes {
    pub(super) fn of(query: &Query, state: &RelayState) -> Result<Self, HttpError> {
        let shrinking = if query.takes_packs()? { Shrinking::Packs } else { Shrinking::None };
        Ok(Self {
            shrinking,
            heartbeat_seconds: query.heartbeat_seconds(&state.config)?,
            says_stale_first: query.wants_stale_first()? && state.stale.get(),
        })
    }

    /// What the stream begins with.
    fn opening(&self, head: Bytes, framing: Framing) -> Bytes {
        if !self.says_stale_first {
            return head;
        }
        let (code, message) = (EdgeError::Stale.code().into(), EdgeError::Stale.to_string());
        [head, framing.notice(&ToEdge::Error { channel: None, code, message })].concat().into()
    }
}

pub(super) fn websocket(
    request: &Parts,
    wishes: Wishes,
    identity: Identity,
    claims: Arc<Claims>,
) -> Result<Box<Opening>, HttpError> {
    let has = |name, wanted: &str| {
        reply::list(&request.headers, name).any(|item| item.eq_ignore_ascii_case(wanted))
    };
    if request.version != Version::HTTP_11 || !UPGRADE_OFFER.into_iter().all(|(name, value)| has(name, value))
    {
        let message = "this path needs a WebSocket handshake of version 13, in HTTP/1.1; \
                       a proxy must pass on Upgrade and Connection";
        return Err(HttpError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message));
    }
    let only = |name| {
        let mut values = request.headers.get_all(name).into_iter();
        values.next().filter(|_| values.next().is_none())
    };
    let key = only(header::SEC_WEBSOCKET_KEY)
        .filter(|key| BASE64_STANDARD.decode(key).is_ok_and(|nonce| nonce.len() == 16));
    let (Some(key), Some(_)) = (key, only(header::HOST)) else {
        let message = "a handshake needs one Host, and one Sec-WebSocket-Key of 16 bytes in base64";
        return Err(HttpError::bad_request("bad_handshake", message));
    };
    // A pack is compressed already.
    let offers = reply::list(&request.headers, header::SEC_WEBSOCKET_EXTENSIONS);
    let deflate = offers.filter(|_| wishes.shrinking == Shrinking::None).find_map(deflate::accept);
    Ok(Box::new(Opening {
        identity,
        claims,
        framing: Framing::WebSocket,
        shrinking: deflate.map_or(wishes.shrinking, |_| Shrinking::Deflate),
        heartbeat_seconds: wishes.heartbeat_seconds,
        head: wishes.opening(websocket::head(key.as_bytes(), deflate), Framing::WebSocket),
        subscribe: None,
    }))
}

pub(super) fn events(
    request: &Parts,
    wishes: Wishes,
    asked: Subscribe,
    identity: Identity,
    claims: Arc<Claims>,
) -> Box<Opening> {
    let subscribe = match request.headers.get("last-event-id").filter(|id| !id.is_empty()) {
        None => asked,
        // An id that makes no sense says nothing of what the client holds, and a refusal would be final.
        Some(id) => sse::resume_from(asked.channel.clone(), id.to_str().unwrap_or_default())
            .unwrap_or(Subscribe { version: Default::default(), digest: None, sig: None, ..asked }),
    };
    let chunked = request.version == Version::HTTP_11;
    let (framing, head) = (Framing::Sse { chunked }, sse::head(chunked));
    Box::new(Opening {
        identity,
        claims,
        framing,
        shrinking: wishes.shrinking,
        heartbeat_seconds: wishes.heartbeat_seconds,
        head: wishes.opening(head, framing),
        subscribe: Some(subscribe),
    })
}

/// An event stream that ends at once.
pub(super) fn come_back_later(refusal: &HttpError) -> Response {
    let mut response =
        reply::with_body("text/event-stream", format!(": {refusal}\n{}", sse::retry(Duration::from_secs(1))));
    response.headers_mut().insert(header::CONNECTION, header::HeaderValue::from_static("close"));
    response
}
