//! One gRPC connection of a Nacos 2.x or 3.x client: its calls, and the stream on which it is told of changes.

use std::{future::poll_fn, io, pin::pin, task::Poll, time::Duration};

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
use crate::{OPENING_TIMEOUT, Peer, body::FREE_BYTES};

/// A client's further calls wait their turn.
const MAX_CALLS: u32 = 16;
const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Clients check their connections every 5 s, so one that is silent for this long is gone.
const SILENCE: Duration = Duration::from_secs(45);
const OK: &str = "0";
const UNIMPLEMENTED: &str = "12";

pub(crate) async fn serve(io: impl AsyncRead + AsyncWrite + Unpin, peer: &Peer<'_>) -> io::Result<()> {
    let mut builder = h2::server::Builder::new();
    builder.max_concurrent_streams(MAX_CALLS).max_header_list_size(MAX_HEADER_BYTES);
    let handshake = Box::pin(timeout(OPENING_TIMEOUT, builder.handshake(io)));
    let mut connection = handshake.await?.map_err(io::Error::other)?;
    let (session, mut calls) = (Session::new(peer), FuturesUnordered::new());
    let (mut review, mut was_called) = (pin!(sleep(OPENING_TIMEOUT)), false);
    poll_fn(|context| {
        loop {
            while let Poll::Ready(Some(is_over)) = calls.poll_next_unpin(context) {
                // The client connects again, and then lists what it listens to.
                if is_over {
                    return Poll::Ready(Ok(()));
                }
            }
            // A call that its client has reset no longer counts as a stream.
            if calls.len() > 4 * MAX_CALLS as usize {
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
        while review.as_mut().poll(context).is_ready() {
            let deadline = session.heard_at() + SILENCE;
            if !was_called || deadline <= Instant::now() {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            review.as_mut().reset(deadline);
        }
        Poll::Pending
    })
    .await
}

/// Returns whether the connection ends with it.
async fn call(request: Request<RecvStream>, responder: SendResponse<Bytes>, session: &Session<'_>) -> bool {
    // Boxed, so that neither kind carries the other's room.
    let (outcome, is_over) = match request.uri().path() {
        "/BiRequestStream/requestBiStream" => {
            (Box::pin(push(request.into_body(), responder, session)).await, true)
        }
        "/Request/request" => (Box::pin(unary(request.into_body(), responder, session)).await, false),
        _ => (start(responder).and_then(|mut stream| finish(&mut stream, UNIMPLEMENTED)), false),
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a call ended badly");
    }
    is_over
}

async fn unary(
    mut body: RecvStream,
    responder: SendResponse<Bytes>,
    session: &Session<'_>,
) -> Result<(), h2::Error> {
    let pieces = stream::poll_fn(|context| poll_piece(&mut body, context));
    let pieces = session.respond(session.peer().gateways.bodies.read(pieces).await).await;
    let mut stream = start(responder)?;
    pieces.into_iter().try_for_each(|piece| stream.send_data(piece, false))?;
    finish(&mut stream, OK)
}

async fn push(
    body: RecvStream,
    responder: SendResponse<Bytes>,
    session: &Session<'_>,
) -> Result<(), h2::Error> {
    let mut stream = start(responder)?;
    let tell = async {
        while let Some(frames) = session.next_pushes().await {
            for frame in frames {
                // Nothing piles up for a client that does not read.
                stream.reserve_capacity(frame.len());
                while stream.capacity() == 0 {
                    poll_fn(|context| stream.poll_capacity(context)).await.ok_or(h2::Reason::CANCEL)??;
                }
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

fn poll_piece(
    body: &mut RecvStream,
    context: &mut std::task::Context,
) -> Poll<Option<Result<Bytes, h2::Error>>> {
    body.poll_data(context).map(|piece| {
        piece.map(|piece| {
            piece.and_then(|piece| body.flow_control().release_capacity(piece.len()).map(|()| piece))
        })
    })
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
