//! A public channel's content at one URL, in a form that a cache in front of the relay can keep.

use std::time::Duration;

use deltafan_core::{ChannelName, protocol::code};
use deltafan_server::HttpError;
use http::{HeaderValue, StatusCode, header, request::Parts};
use tokio::time::timeout;

use super::{
    Frontend, Response, codings,
    headers::items,
    reply,
    update::{BodyForm, Update},
};
use crate::{fanout::Difference, state::RelayState, wire::Compression};

/// How long a request waits for the public channels to reach a relay that has just joined.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(2);
const VALID_HEADER: &str = "digits and letters make a header value";

pub(super) fn cache_control(max_age: Duration) -> HeaderValue {
    let seconds = max_age.as_secs();
    let value = format!("public, max-age={seconds}, stale-while-revalidate={seconds}, stale-if-error=604800");
    value.try_into().expect(VALID_HEADER)
}

pub(super) async fn respond(
    request: &Parts,
    channel: &ChannelName,
    frontend: &Frontend,
) -> Result<Response, HttpError> {
    frontend.state.metrics.pulls.inc();
    let difference = find(channel, &frontend.state).await?;
    let tag_of = |compression| etag(&difference, compression);
    // A cache that recompresses a response puts `W/` before its tag.
    let is_held = |tag: &str| {
        items(&request.headers, header::IF_NONE_MATCH).any(|held| held.trim_start_matches("W/") == tag)
    };
    let unchanged = || reply::empty(StatusCode::NOT_MODIFIED);
    // Most polls already hold the tag of the compression that they prefer, and end before anything is
    // encoded.
    let (mut response, tag) = match codings::accepted(&request.headers).next().map(tag_of) {
        Some(tag) if is_held(&tag) => (unchanged(), tag),
        _ => {
            let update =
                Update::encode(&frontend.state, &difference, BodyForm::Json, &request.headers).await?;
            let tag = tag_of(update.compression());
            let is_unchanged = is_held(&tag) || is_held("*");
            let response = if is_unchanged { unchanged() } else { update.into_response(&frontend.state) };
            (response, tag)
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::ETAG, tag.try_into().expect(VALID_HEADER));
    headers.insert(header::CACHE_CONTROL, frontend.public_cache_control.clone());
    headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
    Ok(response)
}

/// The tag holds the start of the signature, which stands for the channel, the version, the content and the
/// key. Apart from the compression, that is all that the body depends on.
fn etag(difference: &Difference, compression: Compression) -> String {
    let version = difference.to.version();
    let signature =
        difference.identity().as_bytes().iter().take(8).fold(0, |word, byte| word << 8 | u64::from(*byte));
    match compression.name() {
        Some(name) => format!("\"{version}-{signature:016x}-{name}\""),
        None => format!("\"{version}-{signature:016x}\""),
    }
}

async fn find(channel: &ChannelName, state: &RelayState) -> Result<Difference, HttpError> {
    if let Some(snapshot) = public_snapshot(channel, state) {
        return Ok(snapshot);
    }
    // A cache passes a 404 on to the apps, but serves its own copy after a 503. So the relay says 404 only if
    // it is sure that there is no such public channel.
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

/// The snapshot is always of the stable version. It is signed by the oldest key, which apps have had longest.
fn public_snapshot(channel: &ChannelName, state: &RelayState) -> Option<Difference> {
    let view = state.views.get(channel).filter(|view| view.public)?;
    let stable = view.stable.as_ref()?;
    let (oldest_key, _) = stable.signed.signatures.first()?;
    Difference::signed_by(oldest_key, None, stable)
}
