//! What edges send up over HTTP: answers and other feedback.

use std::time::Duration;

use deltafan_core::{ChannelName, protocol::code};
use deltafan_server::HttpError;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use serde_json::{Map, Value};
use tokio::{sync::oneshot, time::timeout};

use super::{Frontend, Response, reply};
use crate::{
    fanout::Identity,
    state::draining,
    wire::{ChannelFeedback, parse_json},
    worker::{Command, HttpFeedback},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) async fn take(
    body: Incoming,
    channel: ChannelName,
    identity: Identity,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    let limits = &frontend.state.config.limits;
    if identity.edge.is_none() {
        return Err(HttpError::bad_request("bad_query", "an answer needs ?edge=ID"));
    }
    let body = read_body(body, limits.max_edge_message).await?;
    let ChannelFeedback { channel, mut feedback } = parse(&body, &channel)?;
    feedback.fit(limits).map_err(reply::refusal)?;

    let (reply, replied) = oneshot::channel();
    let worker = frontend.workers.of(&identity);
    let posted = Box::new(HttpFeedback { identity, channel, feedback, reply });
    worker.send(Command::Feedback(posted)).await.map_err(|_| draining())?;
    let taken = replied.await.map_err(|_| draining())?;
    taken.map_err(reply::refusal)?;
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

/// The body is a message as on a stream, except that it may leave out the channel, which the path gives.
fn parse(body: &[u8], channel: &ChannelName) -> Result<ChannelFeedback, HttpError> {
    let bad = |cause: &dyn std::fmt::Display| HttpError::bad_request(code::BAD_MESSAGE, cause.to_string());
    let json = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let mut fields: Map<String, Value> = parse_json(json).map_err(|cause| bad(&cause))?;
    let named_in_body = fields.insert("channel".into(), channel.as_str().into());
    if named_in_body.is_some_and(|named| named != channel.as_str()) {
        return Err(bad(&"the body names another channel than the path"));
    }
    let message = serde_json::from_value(fields.into()).map_err(|cause| bad(&cause))?;
    ChannelFeedback::of(message)
        .ok_or_else(|| bad(&"\"type\" must be ack, nack, results, report, receiving or goodbye"))
}

pub(super) async fn read_body(body: Incoming, limit_bytes: usize) -> Result<bytes::Bytes, HttpError> {
    let too_large = || {
        HttpError::too_large(
            "message_too_large",
            format!("a message from an edge may have at most {limit_bytes} bytes"),
        )
    };
    if body.size_hint().lower() > limit_bytes as u64 {
        return Err(too_large());
    }
    match timeout(BODY_TIMEOUT, Limited::new(body, limit_bytes).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => {
            Err(HttpError::bad_request(code::BAD_MESSAGE, format!("the body broke off: {cause}")))
        }
        Err(_) => Err(HttpError::new(
            StatusCode::REQUEST_TIMEOUT,
            "request_timeout",
            "the body did not arrive in time",
        )),
    }
}
