//! Noticing that a client has stopped sending, while its request is being served.
//!
//! A client that has hung up looks the same as one that has closed only its own half and awaits the response.
//! hyper can only drop such a request at once, or not watch the connection at all. So the servers tell it not to
//! watch, and use [`Watched`] to give the request a grace period.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A connection that hyper reads and writes through a reference, while a request on the same task watches it.
pub struct Watched<Io>(Mutex<Inner<Io>>);

struct Inner<Io> {
    io: Io,
    /// A byte that the watcher read while it looked for the end of the stream. The next read returns it first.
    peeked: Option<u8>,
}

impl<Io: AsyncRead + Unpin> Watched<Io> {
    pub fn new(io: Io) -> Self {
        Self(Mutex::new(Inner { io, peeked: None }))
    }

    /// The connection, and any byte that was taken from it and not yet read.
    pub fn into_inner(self) -> (Io, Option<u8>) {
        let Inner { io, peeked } = self.0.into_inner();
        (io, peeked)
    }

    /// Returns once the request should be given up.
    ///
    /// That is at once if the connection breaks. If the client only stops sending, this calls `on_stop`, and
    /// returns `grace` later.
    pub async fn abandoned(&self, grace: Duration, on_stop: impl FnOnce()) -> io::Error {
        match poll_fn(|context| self.poll_end(context)).await {
            // TLS reports `UnexpectedEof` when a client closes its half without a `close_notify`.
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return error,
            _ => on_stop(),
        }
        // The timer is boxed, so that it does not enlarge the future of every request.
        Box::pin(tokio::time::sleep(grace)).await;
        ErrorKind::ConnectionAborted.into()
    }

    fn poll_end(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Inner { io, peeked } = &mut *self.0.lock();
        if peeked.is_none() {
            let mut byte = [0];
            let mut buffer = ReadBuf::new(&mut byte);
            ready!(Pin::new(io).poll_read(context, &mut buffer))?;
            let [byte] = buffer.filled() else { return Poll::Ready(Ok(())) };
            *peeked = Some(*byte);
            // hyper may be waiting for this very byte.
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<Io: AsyncRead + Unpin> AsyncRead for &Watched<Io> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Inner { io, peeked } = &mut *self.0.lock();
        let Some(byte) = peeked.take_if(|_| buffer.remaining() > 0) else {
            return Pin::new(io).poll_read(context, buffer);
        };
        buffer.put_slice(&[byte]);
        // Also read what follows the byte, or a body would arrive one byte at a time. The result can be
        // ignored, because the next read meets the same end or error.
        if buffer.remaining() > 0 {
            _ = Pin::new(io).poll_read(context, buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl<Io: AsyncWrite + Unpin> AsyncWrite for &Watched<Io> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().io).poll_shutdown(context)
    }
}
