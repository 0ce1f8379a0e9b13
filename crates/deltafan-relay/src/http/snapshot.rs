//! A public channel's content at one URL, made for a cache in front.

use std::time::Duration;

use deltafan_core::{ChannelName, protocol::code};
use deltafan_server::Refusal;
use http::{HeaderValue, StatusCode, header, request::Parts};

use super::{Front, Response, reply};
use crate::fanout::Difference;

const PLAIN_TEXT: &str = "digits and letters make a header value";

pub(super) fn cache_control(max_age: Duration) -> HeaderValue {
    let seconds = max_age.as_secs();
    let value = format!("public, max-age={seconds}, stale-while-revalidate={seconds}, stale-if-error=604800");
    value.try_into().expect(PLAIN_TEXT)
}

pub(super) async fn answer(
    request: &Parts,
    channel: &ChannelName,
    front: &Front,
) -> Result<Response, Refusal> {
    front.shared.metrics.pulls.inc();
    let difference = public_snapshot(channel, front)?;
    // The signature stands for channel, version, content and key: for all that the body depends on.
    let signature =
        difference.sig.as_bytes().iter().take(8).fold(0, |word, byte| word << 8 | u64::from(*byte));
    let stem = format!("\"{}-{signature:016x}", difference.to.version());
    let compression = reply::compression(&request.headers);
    // A cache that holds any compression of it is up to date. One that recompresses adds `W/`.
    let mut held =
        reply::list(&request.headers, header::IF_NONE_MATCH).map(|tag| tag.trim_start_matches("W/"));
    let held = held.find(|tag| *tag == "*" || tag.starts_with(&stem));
    let tag =
        held.filter(|tag| *tag != "*").and_then(|tag| HeaderValue::from_str(tag).ok()).unwrap_or_else(|| {
            let suffix = compression.name().map(|name| format!("-{name}")).unwrap_or_default();
            format!("{stem}{suffix}\"").try_into().expect(PLAIN_TEXT)
        });
    let mut response = match held {
        Some(_) => reply::empty(StatusCode::NOT_MODIFIED),
        None => reply::update(front, &difference, compression).await,
    };
    let headers = response.headers_mut();
    headers.insert(header::ETAG, tag);
    headers.insert(header::CACHE_CONTROL, front.public_cache_control.clone());
    headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
    Ok(response)
}

/// Always the stable version, signed by the oldest key, which is the one that apps have had longest.
fn public_snapshot(channel: &ChannelName, front: &Front) -> Result<Difference, Refusal> {
    let view = front.shared.view(channel);
    let stable = view.as_ref().filter(|view| view.public).and_then(|view| view.stable.as_ref());
    let snapshot =
        stable.and_then(|stable| Difference::signed_by(&stable.signed.signatures.first()?.0, None, stable));
    snapshot.ok_or_else(|| {
        if view.is_none() && !front.shared.linked.get() {
            return Refusal::unavailable(
                code::UNAVAILABLE,
                "this relay has lost the center and does not hold the channel",
            );
        }
        let message =
            "there is no public channel of this name; a private one is pulled from its `updates` path";
        Refusal::not_found("not_public", message)
    })
}
