//! Asking for updates over HTTP: the long poll, and the pulls that do not wait.

use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::protocol::{Assembler, Subscribe, ToEdge, code};
use deltafan_core::{ChannelName, Version};
use reqwest::{Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::http::about_channel;
use super::{Endpoint, Inbox, STALE_HEADER, decode};
use crate::error::Fault;
use crate::machine::Incoming;
use crate::machine::poll::{self, Ending};

/// Makes a pull that does not wait, and returns once the response's headers have come.
pub(super) async fn start(endpoint: &Endpoint, from: &Subscribe) -> Result<Response, Fault> {
    // No headers come until the relay has encoded the update, which takes a while for a large one.
    Ok(timeout(endpoint.silence_timeout, endpoint.follow("updates", from).send()).await??)
}

/// Delivers the response to a channel's first pull, and then reports that the channel needs a poll.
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

/// Makes one long poll, delivers its response, and then reports that the channel needs the next.
pub(super) async fn wait(endpoint: Endpoint, from: Subscribe, inbox: Inbox) -> Result<(), Fault> {
    let started = Instant::now();
    let wait = poll::wait(endpoint.silence_timeout);
    let request = endpoint
        .follow("updates", &from)
        .query(&[("wait", wait.as_secs())])
        .query(&[("audits", true)])
        .send();
    let response = timeout(wait + endpoint.connect_timeout * 2, request).await??;
    let ending = match response.status() {
        StatusCode::OK => Ending::Delivered,
        StatusCode::FORBIDDEN => Ending::Forbidden,
        _ => Ending::Nothing,
    };
    deliver(&endpoint, &from.channel, response, &inbox).await?;
    let pause = ending.pause(started.elapsed());
    if !pause.is_zero() {
        sleep(pause).await;
    }
    inbox.deliver(Incoming::PollEnded(from.channel)).await;
    Ok(())
}

/// Makes a pull that does not wait, beside a stream.
pub(crate) async fn pull(endpoint: &Endpoint, from: &Subscribe) -> Result<Incoming, Fault> {
    read(endpoint, &from.channel, start(endpoint, from).await?).await
}

/// Fetches the snapshot to start with in place of `rejected`.
pub(crate) async fn fallback(
    endpoint: &Endpoint,
    channel: &ChannelName,
    rejected: Version,
) -> Result<Incoming, Fault> {
    let request = endpoint.listen(&format!("channels/{channel}/fallback")).query(&[("version", rejected)]);
    read(endpoint, channel, timeout(endpoint.silence_timeout, request.send()).await??).await
}

/// What a relay shows when an edge asks whether it could move there.
pub(crate) enum Freshness {
    /// The relay is ready, has the center, and has reached the edge's version.
    Fresh,
    /// It has the center, and says that the token was revoked.
    TokenRevoked,
    NotFresh,
}

pub(crate) async fn freshness(endpoint: &Endpoint, from: &Subscribe) -> Freshness {
    let Ok(Ok(response)) = timeout(endpoint.connect_timeout, start(endpoint, from)).await else {
        return Freshness::NotFresh;
    };
    match response.status() {
        _ if response.headers().contains_key(STALE_HEADER) => Freshness::NotFresh,
        StatusCode::OK | StatusCode::NOT_MODIFIED => Freshness::Fresh,
        StatusCode::UNAUTHORIZED => match timeout(endpoint.connect_timeout, endpoint.refusal(response)).await
        {
            Ok(fault) if fault.has_code(code::TOKEN_REVOKED) => Freshness::TokenRevoked,
            _ => Freshness::NotFresh,
        },
        _ => Freshness::NotFresh,
    }
}

async fn deliver(
    endpoint: &Endpoint,
    channel: &ChannelName,
    response: Response,
    inbox: &Inbox,
) -> Result<(), Fault> {
    // A refusal gives no notice of a stale relay, because that would count as a sign of life.
    let is_served =
        matches!(response.status(), StatusCode::OK | StatusCode::NOT_MODIFIED | StatusCode::CONFLICT);
    if is_served && response.headers().contains_key(STALE_HEADER) {
        let message = "the relay has lost the center".into();
        inbox
            .deliver(Incoming::Message(ToEdge::Error { channel: None, code: code::STALE.into(), message }))
            .await;
    }
    inbox.deliver(read(endpoint, channel, response).await?).await;
    Ok(())
}

async fn read(endpoint: &Endpoint, channel: &ChannelName, response: Response) -> Result<Incoming, Fault> {
    match response.status() {
        StatusCode::OK => {
            decode(&endpoint.body(response, MAX_UPDATE_BYTES).await?, &mut Assembler::default())
        }
        StatusCode::NOT_MODIFIED => Ok(Incoming::Current(channel.clone())),
        _ => about_channel(channel, endpoint.refusal(response).await),
    }
}
