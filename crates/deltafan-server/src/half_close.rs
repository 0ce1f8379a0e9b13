//! Noticing that a client has stopped sending, while its request is being served.
//!
//! A client that has hung up looks the same as one that has closed only its own half and awaits the response.
//! hyper either drops the request at once or never looks, so the servers tell it not to look, and look here.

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
    /// What the watcher read in place of the end.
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

    /// Returns when the connection breaks, or `grace` after the client has stopped sending and `on_stop` was called.
    pub async fn abandoned(&self, grace: Duration, on_stop: impl FnOnce()) -> io::Error {
        match poll_fn(|context| self.poll_end(context)).await {
            // TLS reports a half-close without its own goodbye as that error.
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return error,
            _ => on_stop(),
        }
        // Boxed, so that every request does not carry the room for a timer.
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
        // With what follows it, or a body would arrive a byte at a time. An end shows again at the next read.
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
