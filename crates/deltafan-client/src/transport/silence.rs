//! Noticing a stream that has gone silent. Any byte is a sign of life, however long its message takes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncRead;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::Endpoint;
use crate::error::Fault;

pub(super) struct SilenceTimer {
    /// Is notified whenever bytes arrive.
    arrived: Arc<Notify>,
    /// How long the stream may be silent now.
    limit: Duration,
    /// How long it may be silent once its first bytes have come.
    later_limit: Duration,
}

impl SilenceTimer {
    /// The first byte must come soon, because a proxy that buffers a stream lets its headers through and nothing else.
    pub(super) fn new(endpoint: &Endpoint) -> Self {
        let later_limit = endpoint.silence_timeout.saturating_add(endpoint.heartbeat.unwrap_or_default());
        Self { arrived: Arc::default(), limit: endpoint.connect_timeout, later_limit }
    }

    /// Wraps the stream whose bytes count.
    pub(super) fn over<Bytes: AsyncRead>(
        &self,
        bytes: Bytes,
    ) -> InspectReader<Bytes, impl FnMut(&[u8]) + use<Bytes>> {
        let arrived = Arc::clone(&self.arrived);
        InspectReader::new(bytes, move |_| arrived.notify_one())
    }

    /// Waits for the next message for as long as bytes keep coming.
    pub(super) async fn wait<Message>(
        &mut self,
        next: impl Future<Output = Message>,
    ) -> Result<Message, Fault> {
        let mut next = pin!(next);
        loop {
            let message = tokio::select! {
                biased;
                message = &mut next => Some(message),
                arrived = timeout(self.limit, self.arrived.notified()) => arrived.map(|()| None)?,
            };
            self.limit = self.later_limit;
            if let Some(message) = message {
                return Ok(message);
            }
        }
    }
}
