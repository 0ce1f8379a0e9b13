//! One gRPC connection of a Nacos 2.x or 3.x client: its calls, and the stream on which it is told of changes.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    task::{Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream, stream::FuturesUnordered};
use h2::{RecvStream, SendStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Request, Response, header};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, timeout},
};

use super::{
    frames::{Payload, frame_bytes},
    session::Session,
};
use crate::{
    body::FREE_BYTES,
    peer::{OPENING_TIMEOUT, Peer},
};

/// A client may have this many calls at once. Further ones wait their turn.
const MAX_CALLS: u32 = 16;
/// A call that its client has reset no longer counts toward `MAX_CALLS`, though the work on it goes on. So the
/// calls in progress need a limit of their own.
const MAX_CALLS_IN_PROGRESS: usize = 4 * MAX_CALLS as usize;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Clients check their connections every 5 s, so one that is silent for this long is gone.
const SILENCE: Duration = Duration::from_secs(45);
/// A piece of up to one HTTP/2 frame goes out without a wait.
const SMALL_PIECE_BYTES: usize = 16 << 10;
// These are two of gRPC's status codes.
const OK: &str = "0";
const UNIMPLEMENTED: &str = "12";

fn builder() -> h2::server::Builder {
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(MAX_CALLS).max_header_list_size(MAX_HEADER_BYTES);
    // A stream then has capacity only while nothing of it is waiting, which `drain` relies on.
    builder.max_send_buffer_size(1);
    builder
}

pub(crate) async fn serve(io: impl AsyncRead + AsyncWrite + Unpin, peer: &Peer<'_>) -> io::Result<()> {
    let handshake = Box::pin(timeout(OPENING_TIMEOUT, builder().handshake(io)));
    let mut connection = handshake.await?.map_err(io::Error::other)?;
    let session = Session::new(peer);
    let mut calls = FuturesUnordered::new();
    let mut silence_timer = pin!(sleep(OPENING_TIMEOUT));
    let mut was_called = false;
    poll_fn(|context| {
        loop {
            while let Poll::Ready(Some(ended)) = calls.poll_next_unpin(context) {
                // The connection ends with its stream. The client connects again, and lists what it listens to.
                if ended == CallKind::Stream {
                    return Poll::Ready(Ok(()));
                }
            }
            if calls.len() > MAX_CALLS_IN_PROGRESS {
                return Poll::Ready(Err(io::Error::other("the client abandons its calls")));
            }
            match connection.poll_accept(context) {
                Poll::Ready(Some(Ok((request, responder)))) => calls.push(call(request, responder, &session)),
                Poll::Ready(Some(Err(cause))) => return Poll::Ready(Err(io::Error::other(cause))),
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                Poll::Pending => break,
            }
            was_called = true;
        }
        while silence_timer.as_mut().poll(context).is_ready() {
            let deadline = session.heard_at() + SILENCE;
            if !was_called || deadline <= Instant::now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            silence_timer.as_mut().reset(deadline);
        }
        Poll::Pending
    })
    .await
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallKind {
    /// The long call on which the client is told of changes.
    Stream,
    /// One request and its response.
    Unary,
    Unknown,
}

/// Serves one call to its end, and returns which kind it was.
async fn call(
    request: Request<RecvStream>,
    responder: SendResponse<Bytes>,
    session: &Session<'_>,
) -> CallKind {
    let kind = match request.uri().path() {
        "/BiRequestStream/requestBiStream" => CallKind::Stream,
        "/Request/request" => CallKind::Unary,
        _ => CallKind::Unknown,
    };
    // The futures are boxed, so that a call takes only the memory that its own kind needs.
    let result = match kind {
        CallKind::Stream => Box::pin(push(request.into_body(), responder, session)).await,
        CallKind::Unary => Box::pin(unary(request.into_body(), responder, session)).await,
        CallKind::Unknown => start(responder).and_then(|mut stream| finish(&mut stream, UNIMPLEMENTED)),
    };
    if let Err(error) = result {
        tracing::debug!(%error, "a call ended badly");
    }
    kind
}

async fn unary(
    mut body: RecvStream,
    responder: SendResponse<Bytes>,
    session: &Session<'_>,
) -> Result<(), h2::Error> {
    let pieces = stream::poll_fn(|context| poll_piece(&mut body, context));
    let mut sent = None;
    let pieces = session.respond(session.peer().gateways.bodies.read(pieces).await, &mut sent).await;
    send(responder, pieces).await?;
    if let Some(sent) = sent {
        session.check_behind(sent);
    }
    Ok(())
}

/// Sends a response. It waits for a large piece to go out before it sends the next. So once this returns, a check
/// on the client's stream cannot overtake the value.
async fn send(responder: SendResponse<Bytes>, pieces: Vec<Bytes>) -> Result<(), h2::Error> {
    let mut stream = start(responder)?;
    let mut follows_large = false;
    for piece in pieces {
        if follows_large {
            drain(&mut stream).await?;
        }
        follows_large = piece.len() > SMALL_PIECE_BYTES;
        stream.send_data(piece, false)?;
    }
    finish(&mut stream, OK)
}

/// Waits until the stream has written all that it was given, and the client has room for more.
async fn drain(stream: &mut SendStream<Bytes>) -> Result<(), h2::Error> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        poll_fn(|context| stream.poll_capacity(context)).await.ok_or(h2::Reason::CANCEL)??;
    }
    Ok(())
}

/// Serves the client's stream, in both directions, until either ends.
async fn push(
    body: RecvStream,
    responder: SendResponse<Bytes>,
    session: &Session<'_>,
) -> Result<(), h2::Error> {
    let mut stream = start(responder)?;
    let tell = async {
        while let Some(frames) = session.next_pushes().await {
            // Waiting here keeps frames from piling up for a client that does not read.
            drain(&mut stream).await?;
            for frame in frames {
                stream.send_data(frame, false)?;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = hear(body, session) => ended,
        ended = tell => ended,
    }
}

/// Reads what the client says on its stream: its labels, and its replies.
async fn hear(mut body: RecvStream, session: &Session<'_>) -> Result<(), h2::Error> {
    let mut unread = Vec::new();
    while let Some(piece) = poll_fn(|context| poll_piece(&mut body, context)).await {
        unread.extend_from_slice(&piece?);
        let mut rest = &unread[..];
        while let Some(size) = frame_bytes(rest) {
            if size > FREE_BYTES {
                return Err(h2::Reason::ENHANCE_YOUR_CALM.into());
            }
            let Some(frame) = rest.split_off(..size) else { break };
            session.hear(&Payload::decode(frame).map_err(|_| h2::Reason::PROTOCOL_ERROR)?);
        }
        unread = rest.to_vec();
    }
    Ok(())
}

/// Takes the next piece of a body, and lets the client send as much again.
fn poll_piece(
    body: &mut RecvStream,
    context: &mut std::task::Context,
) -> Poll<Option<Result<Bytes, h2::Error>>> {
    let Some(piece) = ready!(body.poll_data(context)?) else { return Poll::Ready(None) };
    body.flow_control().release_capacity(piece.len())?;
    Poll::Ready(Some(Ok(piece)))
}

fn start(mut responder: SendResponse<Bytes>) -> Result<SendStream<Bytes>, h2::Error> {
    let mut head = Response::new(());
    head.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    responder.send_response(head, false)
}

fn finish(stream: &mut SendStream<Bytes>, status: &'static str) -> Result<(), h2::Error> {
    let mut trailers = HeaderMap::with_capacity(1);
    trailers.insert("grpc-status", HeaderValue::from_static(status));
    stream.send_trailers(trailers)
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinHandle;

    use super::*;

    const VALUE_BYTES: usize = 200_000;

    /// A response of which the client has had a first piece, and has made no room for the rest.
    struct Stalled {
        sending: JoinHandle<Result<(), h2::Error>>,
        call: SendStream<Bytes>,
        body: RecvStream,
        received_bytes: usize,
    }

    async fn stalled() -> Stalled {
        let (near, far) = tokio::io::duplex(4096);
        let sending = tokio::spawn(async {
            let mut connection = builder().handshake(far).await?;
            let (_, responder) = connection.accept().await.unwrap()?;
            tokio::spawn(async move { while let Some(Ok(_)) = connection.accept().await {} });
            send(responder, vec![vec![0; VALUE_BYTES].into(), Bytes::from_static(b"}")]).await
        });
        let (mut client, connection) = h2::client::handshake(near).await.unwrap();
        tokio::spawn(connection);
        let (response, call) =
            client.send_request(Request::post("http://relay/").body(()).unwrap(), true).unwrap();
        let mut body = response.await.unwrap().into_body();
        let received_bytes = body.data().await.unwrap().unwrap().len();
        assert!(!sending.is_finished());
        Stalled { sending, call, body, received_bytes }
    }

    #[tokio::test]
    async fn a_large_response_is_sent_only_once_the_client_has_made_room_for_it() {
        let Stalled { sending, call: _call, mut body, received_bytes: mut received } = stalled().await;
        body.flow_control().release_capacity(received).unwrap();
        while let Some(piece) = poll_fn(|context| poll_piece(&mut body, context)).await {
            received += piece.unwrap().len();
        }
        assert_eq!(received, VALUE_BYTES + 1);
        sending.await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn a_response_that_the_client_gives_up_on_is_not_sent() {
        let Stalled { sending, mut call, body: _body, .. } = stalled().await;
        call.send_reset(h2::Reason::CANCEL);
        assert!(sending.await.unwrap().is_err());
    }
}
