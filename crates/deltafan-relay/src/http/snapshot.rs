//! A public channel's content at one URL, made for a cache in front.

use std::time::Duration;

use deltafan_core::{ChannelName, protocol::code};
use deltafan_server::HttpError;
use http::{HeaderValue, StatusCode, header, request::Parts};
use tokio::time::timeout;

use super::{Front, Response, codings, reply, update::Update};
use crate::{fanout::Difference, state::RelayState, wire::Compression};

/// How long a request waits for the public channels to reach a relay that has just joined.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(2);
const PLAIN_TEXT: &str = "digits and letters make a header value";

pub(super) fn cache_control(max_age: Duration) -> HeaderValue {
    let seconds = max_age.as_secs();
    let value = format!("public, max-age={seconds}, stale-while-revalidate={seconds}, stale-if-error=604800");
    value.try_into().expect(PLAIN_TEXT)
}

pub(super) async fn respond(
    request: &Parts,
    channel: &ChannelName,
    front: &Front,
) -> Result<Response, HttpError> {
    front.state.metrics.pulls.inc();
    let difference = find(channel, &front.state).await?;
    // The signature stands for channel, version, content and key: for all that the body depends on.
    let signature =
        difference.identity().as_bytes().iter().take(8).fold(0, |word, byte| word << 8 | u64::from(*byte));
    let tag_of = |compression: Compression| {
        let (dash, name) = compression.name().map_or(("", ""), |name| ("-", name));
        format!("\"{}-{signature:016x}{dash}{name}\"", difference.to.version())
    };
    // A cache that recompresses adds `W/`.
    let is_held = |tag: &str| {
        reply::list(&request.headers, header::IF_NONE_MATCH).any(|held| held.trim_start_matches("W/") == tag)
    };
    let unchanged = || reply::empty(StatusCode::NOT_MODIFIED);
    // Most polls hold the compression that they like best, and end before anything is encoded.
    let (mut response, tag) = match codings::accepted(&request.headers).next().map(tag_of) {
        Some(tag) if is_held(&tag) => (unchanged(), tag),
        _ => {
            let update = Update::encode(&front.state, &difference, false, &request.headers).await?;
            let tag = tag_of(update.compression());
            (
                if is_held(&tag) || is_held("*") { unchanged() } else { update.into_response(&front.state) },
                tag,
            )
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::ETAG, tag.try_into().expect(PLAIN_TEXT));
    headers.insert(header::CACHE_CONTROL, front.public_cache_control.clone());
    headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
    Ok(response)
}

async fn find(channel: &ChannelName, state: &RelayState) -> Result<Difference, HttpError> {
    if let Some(snapshot) = public_snapshot(channel, state) {
        return Ok(snapshot);
    }
    // A cache in front would pass a 404 on to the apps, but serves its own copy after a 503.
    let is_sure = if state.linked.get() {
        let mut holds_all_public = state.holds_all_public.subscribe();
        timeout(ARRIVAL_PATIENCE, holds_all_public.wait_for(|holds| *holds)).await.is_ok()
    } else {
        state.views.contains_key(channel)
    };
    public_snapshot(channel, state).ok_or_else(|| {
        if !is_sure {
            return HttpError::unavailable(
                code::UNAVAILABLE,
                "this relay has not yet heard about the channel",
            );
        }
        let message =
            "there is no public channel of this name; a private one is pulled from its `updates` path";
        HttpError::not_found("not_public", message)
    })
}

/// Always the stable version, signed by the oldest key, which is the one that apps have had longest.
fn public_snapshot(channel: &ChannelName, state: &RelayState) -> Option<Difference> {
    let view = state.views.get(channel).filter(|view| view.public)?;
    let stable = view.stable.as_ref()?;
    Difference::signed_by(&stable.signed.signatures.first()?.0, None, stable)
}
