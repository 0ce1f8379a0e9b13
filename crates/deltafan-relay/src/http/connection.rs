//! One HTTP connection, until it ends or becomes a stream.

use std::{
    future::{pending, poll_fn},
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use deltafan_server::Watched;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{Client, Frontend, Handled, routes};
use crate::{
    flag::Flag,
    worker::{Command, Handover, Opening, Socket},
};

/// The time allowed for the TLS handshake, and again for the first request.
pub(super) const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// The time allowed for each later request, which is how long a connection is kept alive between polls.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a request may still take once its client has stopped sending.
const HALF_CLOSED_GRACE: Duration = Duration::from_secs(10);
/// Bounds a request's head, with room for the longest token and labels.
const BUFFER_BYTES: usize = 32 << 10;
/// Keeps the kernel from holding megabytes for each slow reader, and stale updates with them.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 128 << 10;
/// Ends a connection whose peer has vanished, or takes nothing of a response.
#[cfg(target_os = "linux")]
const UNDELIVERED_TIMEOUT: Duration = Duration::from_secs(60);

#[cfg(target_os = "linux")]
pub(super) fn tune(tcp: &TcpStream, frontend: &Frontend) {
    let socket = socket2::SockRef::from(tcp);
    let _ = socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
    let _ = socket.set_tcp_user_timeout(Some(UNDELIVERED_TIMEOUT.max(frontend.state.config.stall_timeout)));
}

pub(super) async fn serve(tcp: TcpStream, tls: Option<TlsAcceptor>, frontend: Arc<Frontend>, client: Client) {
    let handover = match tls {
        None => respond(tcp, &frontend, client, |tcp| Ok(Socket::new(tcp.into_std()?, None))).await,
        // Boxed, so that plain connections do not carry the room for TLS.
        Some(tls) => {
            Box::pin(async {
                let stream = timeout(OPENING_TIMEOUT, tls.accept(tcp)).await??;
                let into_socket = |stream: tokio_rustls::server::TlsStream<TcpStream>| {
                    let (tcp, tls) = stream.into_inner();
                    Ok(Socket::new(tcp.into_std()?, Some(tls)))
                };
                respond(stream, &frontend, client, into_socket).await
            })
            .await
        }
    };
    match handover {
        Ok(Some(handover)) => {
            let worker = frontend.workers.of(&handover.opening.identity);
            // A worker that has stopped drops the connection, which is all that is left to do.
            let _ = worker.send(Command::Stream(handover)).await;
        }
        Ok(None) => {}
        Err(error) => tracing::debug!(%error, "a connection ended badly"),
    }
}

/// Serves requests until one asks for a stream. That one gets no response from hyper: the socket is
/// taken back, and hyper's buffers are freed.
async fn respond<Io: AsyncRead + AsyncWrite + Unpin>(
    io: Io,
    frontend: &Frontend,
    client: Client,
    into_socket: impl FnOnce(Io) -> io::Result<Socket>,
) -> io::Result<Option<Box<Handover>>> {
    // The service runs inside hyper's connection, and tells the loop below about its requests through these.
    let opening = &Mutex::new(None::<Box<Opening>>);
    let has_had_request = &Flag::default();
    let io = Watched::new(io);
    let watched = &io;
    let sender = &client;
    let service = service_fn(move |request| async move {
        has_had_request.set(true);
        let handled = tokio::select! {
            biased;
            handled = routes::handle(request, frontend, sender) => handled,
            error = watched.abandoned(HALF_CLOSED_GRACE, || sender.stopped_sending.notify_one()) => return Err(error),
        };
        match handled {
            Handled::Response(response) => return Ok(response),
            Handled::Stream(stream) => *opening.lock() = Some(stream),
        }
        // Hyper must write nothing, so this request never finishes. The connection is taken apart instead.
        pending().await
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .half_close(true)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(watched), service);
    let mut first_request_deadline = pin!(sleep(OPENING_TIMEOUT));
    let stream = poll_fn(|context| {
        if let Poll::Ready(ended) = Pin::new(&mut connection).poll(context) {
            return Poll::Ready(ended.map(|()| None).map_err(io::Error::other));
        }
        if !has_had_request.get() && first_request_deadline.as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        opening.lock().take().map_or(Poll::Pending, |stream| Poll::Ready(Ok(Some(stream))))
    });
    let Some(opening) = stream.await? else { return Ok(None) };
    let mut early_bytes = connection.into_parts().read_buf.to_vec();
    let (io, peeked) = io.into_inner();
    early_bytes.extend(peeked);
    let socket = into_socket(io)?;
    let permit = client.permit.into_inner();
    Ok(Some(Box::new(Handover {
        opening: *opening,
        socket,
        early_bytes,
        permit,
        span: tracing::Span::current(),
    })))
}
