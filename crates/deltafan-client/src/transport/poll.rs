//! Pull and long poll.

use std::time::Duration;

use deltafan_core::ChannelName;
use deltafan_core::protocol::{Joiner, Subscribe, ToEdge, code};
use reqwest::{Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::http::about_channel;
use super::{Endpoint, Inbox, Incoming, decode};
use crate::Fault;

const STALE_HEADER: &str = "deltafan-stale";
/// Below the minute after which proxies cut an idle request.
const LONGEST_WAIT: Duration = Duration::from_secs(50);
/// A channel of the default largest size, in base64, with room to spare.
const MAX_BODY_BYTES: usize = i32::MAX as usize;
/// The least time between polls that bring no update.
const EMPTY_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A pull that does not wait, up to the end of its headers.
pub(super) async fn start(endpoint: &Endpoint, from: &Subscribe) -> Result<Response, Fault> {
    // No headers come until the relay has encoded the update, which takes a while for a large one.
    Ok(timeout(endpoint.silence_timeout, endpoint.follow("updates", from).send()).await??)
}

/// Delivers the answer to a poll, and asks for the next.
pub(super) async fn finish(
    endpoint: Endpoint,
    channel: ChannelName,
    response: Response,
    inbox: Inbox,
) -> Result<(), Fault> {
    deliver(&endpoint, &channel, response, &inbox).await?;
    inbox.deliver(Incoming::PollEnded(channel)).await;
    Ok(())
}

/// One long poll.
pub(super) async fn wait(endpoint: Endpoint, from: Subscribe, inbox: Inbox) -> Result<(), Fault> {
    let started = Instant::now();
    let wait = (endpoint.silence_timeout * 3 / 4).clamp(EMPTY_POLL_INTERVAL, LONGEST_WAIT);
    let request = endpoint
        .follow("updates", &from)
        .query(&[("wait", wait.as_secs())])
        .query(&[("audits", true)])
        .send();
    let response = timeout(wait + endpoint.connect_timeout * 2, request).await??;
    let pause = match response.status() {
        StatusCode::OK => Duration::ZERO,
        StatusCode::FORBIDDEN => LONGEST_WAIT,
        _ => EMPTY_POLL_INTERVAL,
    };
    deliver(&endpoint, &from.channel, response, &inbox).await?;
    if let Some(rest) = pause.checked_sub(started.elapsed()) {
        sleep(rest).await;
    }
    inbox.deliver(Incoming::PollEnded(from.channel)).await;
    Ok(())
}

/// A pull on the side of a stream.
pub(crate) async fn pull(endpoint: &Endpoint, from: &Subscribe) -> Result<Incoming, Fault> {
    read(endpoint, &from.channel, start(endpoint, from).await?).await
}

/// Whether the relay is ready, has the center, and has reached the edge's version.
pub(crate) async fn is_fresh(endpoint: &Endpoint, from: &Subscribe) -> bool {
    let Ok(Ok(response)) = timeout(endpoint.connect_timeout, start(endpoint, from)).await else {
        return false;
    };
    matches!(response.status(), StatusCode::OK | StatusCode::NOT_MODIFIED)
        && !response.headers().contains_key(STALE_HEADER)
}

async fn deliver(
    endpoint: &Endpoint,
    channel: &ChannelName,
    response: Response,
    inbox: &Inbox,
) -> Result<(), Fault> {
    let stale = response.headers().contains_key(STALE_HEADER);
    inbox.deliver(read(endpoint, channel, response).await?).await;
    if stale {
        let message = "the relay has lost the center".into();
        inbox
            .deliver(Incoming::Message(ToEdge::Error { channel: None, code: code::STALE.into(), message }))
            .await;
    }
    Ok(())
}

async fn read(endpoint: &Endpoint, channel: &ChannelName, response: Response) -> Result<Incoming, Fault> {
    match response.status() {
        StatusCode::OK => decode(&endpoint.body(response, MAX_BODY_BYTES).await?, &mut Joiner::default()),
        StatusCode::NOT_MODIFIED => Ok(Incoming::Heartbeat),
        _ => about_channel(channel, endpoint.refusal(response).await),
    }
}
