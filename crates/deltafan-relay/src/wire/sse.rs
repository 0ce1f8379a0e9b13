//! Server-sent events, with their HTTP head and chunking.

use std::time::Duration;

use bytes::Bytes;
use deltafan_core::{
    ChannelName,
    protocol::{Subscribe, Update},
};

/// Whether the response uses HTTP's chunked transfer encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Chunking {
    Chunked,
    /// HTTP/1.0 has no chunks, and is what nginx speaks to its upstreams by default.
    None,
}

/// Starts the response, and tells a browser how soon to come back.
pub(crate) fn head(chunking: Chunking) -> Bytes {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncache-control: no-store, no-transform\r\n\
         x-accel-buffering: no\r\naccess-control-allow-origin: *\r\nconnection: close\r\n{}\r\n",
        if chunking == Chunking::Chunked { "transfer-encoding: chunked\r\n" } else { "" }
    );
    let retry = wrap(&[retry(Duration::from_secs(1)).as_bytes()], chunking);
    [head.as_bytes(), &retry].concat().into()
}

/// The field that tells a browser when to reconnect. The time is drawn between `soonest` and twice that, so
/// that many browsers do not return at once.
pub(crate) fn retry(soonest: Duration) -> String {
    format!("retry: {}\n\n", soonest.mul_f32(1.0 + fastrand::f32()).as_millis())
}

/// One message. The part that completes an update carries its position as the event's id.
pub(super) fn event(json: &[u8], completes: Option<&Update>, chunking: Chunking) -> Bytes {
    let id = completes.map(|update| format!("id: {}.{}.{}\n", update.version, update.digest, update.sig));
    wrap(&[id.unwrap_or_default().as_bytes(), b"data: ", json, b"\n\n"], chunking)
}

/// The subscription that continues after the event with this id.
pub(crate) fn resume_from(channel: ChannelName, id: &str) -> Option<Subscribe> {
    let [version, digest, sig] = id.split('.').collect::<Vec<_>>()[..] else { return None };
    Some(Subscribe {
        channel,
        version: version.parse().ok()?,
        digest: Some(digest.parse().ok()?),
        sig: Some(sig.parse().ok()?),
        snapshot: false,
        withdraw: false,
    })
}

pub(super) fn comment(chunking: Chunking) -> Bytes {
    wrap(&[b":\n\n"], chunking)
}

/// Ends the response, and says how soon to come back.
pub(crate) fn end(come_back_after: Duration, chunking: Chunking) -> Bytes {
    let last_chunk: &[u8] = if chunking == Chunking::Chunked { b"0\r\n\r\n" } else { b"" };
    [&wrap(&[retry(come_back_after).as_bytes()], chunking), last_chunk].concat().into()
}

/// Joins `pieces`, as one HTTP chunk if the response has chunks.
fn wrap(pieces: &[&[u8]], chunking: Chunking) -> Bytes {
    if chunking == Chunking::None {
        return pieces.concat().into();
    }
    let size = format!("{:x}\r\n", pieces.iter().map(|piece| piece.len()).sum::<usize>());
    [&[size.as_bytes()], pieces, &[b"\r\n"]].concat().concat().into()
}
