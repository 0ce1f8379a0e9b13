//! Lets a client that is still sending hear an early refusal.
//!
//! Closing a socket with unread data resets it. Many clients write their whole body before they read, so they
//! would report a broken pipe in place of the 401 or 413.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use bytes::Bytes;
use http::header::EXPECT;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

const LINGER: Duration = Duration::from_secs(5);

/// Wraps the body. If a handler drops it unread, the rest is still read and discarded, for up to [`LINGER`].
pub(super) async fn linger(request: Request) -> Request {
    // A client that has sent `Expect` sends no body until the first read, and discarding would ask it to.
    let is_sending = !request.headers().contains_key(EXPECT);
    request.map(|body| Body::new(Lingering { body, is_sending }))
}

struct Lingering {
    body: Body,
    is_sending: bool,
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_sending = matches!(frame, Some(Ok(_)));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if self.is_sending
            && !self.body.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let mut body = mem::take(&mut self.body);
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { timeout(LINGER, discard).await });
        }
    }
}
