//! Server-sent events, with their HTTP head and chunking.

use std::time::Duration;

use bytes::Bytes;
use deltafan_core::{
    ChannelName,
    protocol::{Subscribe, Update},
};

/// Starts the response, and tells a browser how soon to come back.
pub(crate) fn head(chunked: bool) -> Bytes {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncache-control: no-store, no-transform\r\n\
         x-accel-buffering: no\r\naccess-control-allow-origin: *\r\nconnection: close\r\n{}\r\n",
        if chunked { "transfer-encoding: chunked\r\n" } else { "" }
    );
    [head.as_bytes(), &wrap(&[retry(Duration::from_secs(1)).as_bytes()], chunked)].concat().into()
}

/// Spreads the return of many browsers between `soonest` and twice that.
pub(crate) fn retry(soonest: Duration) -> String {
    format!("retry: {}\n\n", soonest.mul_f32(1.0 + fastrand::f32()).as_millis())
}

/// One message. The part that completes an update carries its position as the event's id.
pub(super) fn event(json: &[u8], completes: Option<&Update>, chunked: bool) -> Bytes {
    let id = completes.map(|update| format!("id: {}.{}.{}\n", update.version, update.digest, update.sig));
    wrap(&[id.unwrap_or_default().as_bytes(), b"data: ", json, b"\n\n"], chunked)
}

/// The subscription that continues after the event with this id.
pub(crate) fn resume_from(channel: ChannelName, id: &str) -> Option<Subscribe> {
    let [version, digest, sig] = id.split('.').collect::<Vec<_>>()[..] else { return None };
    let (digest, sig) = (Some(digest.parse().ok()?), Some(sig.parse().ok()?));
    Some(Subscribe { channel, version: version.parse().ok()?, digest, sig, snapshot: false, withdraw: false })
}

pub(super) fn comment(chunked: bool) -> Bytes {
    wrap(&[b":\n\n"], chunked)
}

/// Ends the response, and says how soon to come back.
pub(crate) fn end(come_back_after: Duration, chunked: bool) -> Bytes {
    let last_chunk: &[u8] = if chunked { b"0\r\n\r\n" } else { b"" };
    [&wrap(&[retry(come_back_after).as_bytes()], chunked), last_chunk].concat().into()
}

fn wrap(pieces: &[&[u8]], chunked: bool) -> Bytes {
    if !chunked {
        return pieces.concat().into();
    }
    let size = format!("{:x}\r\n", pieces.iter().map(|piece| piece.len()).sum::<usize>());
    [&[size.as_bytes()], pieces, &[b"\r\n"]].concat().concat().into()
}
