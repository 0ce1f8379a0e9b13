//! Noticing a stream that has gone silent. Any byte is a sign of life, however long its message takes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncRead;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::Endpoint;
use crate::Fault;

pub(super) struct Vigil {
    arrived: Arc<Notify>,
    patience: Duration,
    later_patience: Duration,
}

impl Vigil {
    /// The first byte must come soon: a proxy that buffers a stream lets its headers through and nothing else.
    pub(super) fn new(endpoint: &Endpoint) -> Self {
        let later_patience = endpoint.silence_timeout.saturating_add(endpoint.heartbeat.unwrap_or_default());
        Self { arrived: Arc::default(), patience: endpoint.connect_timeout, later_patience }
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
                arrived = timeout(self.patience, self.arrived.notified()) => arrived.map(|()| None)?,
            };
            self.patience = self.later_patience;
            if let Some(message) = message {
                return Ok(message);
            }
        }
    }
}
