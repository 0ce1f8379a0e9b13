//! What edges send up over HTTP: answers and other feedback.

use std::time::Duration;

use deltafan_core::{ChannelName, protocol::code};
use deltafan_server::HttpError;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use serde_json::{Map, Value};
use tokio::{sync::oneshot, time::timeout};

use super::{Front, Response, reply};
use crate::{
    fanout::Identity,
    state::draining,
    wire::{Feedback, parse_json},
    worker::Command,
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) async fn take(
    body: Incoming,
    channel: ChannelName,
    identity: Identity,
    front: &Front,
) -> Result<Response, HttpError> {
    let limits = &front.state.config.limits;
    if identity.edge.is_none() {
        return Err(HttpError::bad_request("bad_query", "an answer needs ?edge=ID"));
    }
    let json = read(body, limits.max_edge_message).await?;
    let bad = |cause: &dyn std::fmt::Display| HttpError::bad_request(code::BAD_MESSAGE, cause.to_string());

    let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&json);
    let mut fields: Map<String, Value> = parse_json(json).map_err(|cause| bad(&cause))?;
    if fields.insert("channel".into(), channel.as_str().into()).is_some_and(|named| named != channel.as_str())
    {
        return Err(bad(&"the body names another channel than the path"));
    }
    let message = serde_json::from_value(fields.into()).map_err(|cause| bad(&cause))?;
    let (channel, feedback) = Feedback::within(limits, message)
        .map_err(|(_, error)| reply::refusal(error))?
        .ok_or_else(|| bad(&"\"type\" must be ack, nack, results, report, receiving or goodbye"))?;

    let (reply, heard) = oneshot::channel();
    let worker = front.workers.of(&identity);
    worker
        .send(Command::Feedback(Box::new((identity, channel, feedback)), reply))
        .await
        .map_err(|_| draining())?;
    let heard = heard.await.map_err(|_| draining())?;
    heard.map_err(reply::refusal)?;
    Ok(reply::empty(StatusCode::NO_CONTENT))
}

pub(super) async fn read(body: Incoming, limit_bytes: usize) -> Result<bytes::Bytes, HttpError> {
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
