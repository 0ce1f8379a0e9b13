//! The receiving half of a link: the tasks that read its streams, and why it ended.

use std::sync::{Arc, Mutex, PoisonError};

use quinn::{Connection, RecvStream};
use tokio::sync::mpsc;

use super::LinkError;
use super::frame::{self, Message};
use super::tuning::{self, RUNTIME};

/// Past this, QUIC's flow control makes the peer wait.
const QUEUE_MESSAGES: usize = 64;

/// Yields the peer's messages, and then why the link ended.
#[derive(Debug)]
pub struct Receiver<M> {
    queue: mpsc::Receiver<M>,
    failure: Failure,
}

impl<M: Message> Receiver<M> {
    pub(super) fn start(connection: Connection, ordered: RecvStream, failure: Failure) -> Self {
        let (arrived, queue) = mpsc::channel(QUEUE_MESSAGES);
        RUNTIME.spawn(read_ordered(ordered, arrived.clone(), failure.clone()));
        RUNTIME.spawn(read_overtaking(connection, arrived, failure.clone()));
        Self { queue, failure }
    }

    /// The next message. All that arrived comes before the error that ends the link. Cancel-safe.
    pub async fn recv(&mut self) -> Result<M, LinkError> {
        self.queue.recv().await.ok_or_else(|| self.failure.take())
    }

    /// The next message if one is already here, so that a burst can be handled as one.
    pub fn try_recv(&mut self) -> Option<M> {
        self.queue.try_recv().ok()
    }
}

/// Keeps the fault for which this end closed a link; QUIC itself would only say that it did.
#[derive(Debug, Clone)]
pub(super) struct Failure {
    connection: Connection,
    first: Arc<Mutex<Option<LinkError>>>,
}

impl Failure {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, first: Arc::default() }
    }

    /// Closes the link, telling both the peer and the local receiver why.
    pub(super) fn end_link(&self, error: LinkError) {
        let mut first = self.first.lock().unwrap_or_else(PoisonError::into_inner);
        if self.connection.close_reason().is_none() {
            tuning::close(&self.connection, &error.to_string());
            *first = Some(error);
        }
    }

    fn take(&self) -> LinkError {
        let first = self.first.lock().unwrap_or_else(PoisonError::into_inner).take();
        first.or_else(|| self.connection.close_reason().map(Into::into)).unwrap_or(LinkError::ClosedHere)
    }
}

async fn read_ordered<M: Message>(mut stream: RecvStream, arrived: mpsc::Sender<M>, failure: Failure) {
    loop {
        match frame::read(&mut stream, M::MAX_BYTES).await {
            // With the receiver gone, keep reading: stopping the stream would make the peer close the link
            // before it has this end's last messages.
            Ok(Some(message)) => drop(arrived.send(message).await),
            Ok(None) => return,
            Err(error) => return failure.end_link(error),
        }
    }
}

/// QUIC bounds these tasks: a stream counts against the peer's limit until it is dropped here.
async fn read_overtaking<M: Message>(connection: Connection, arrived: mpsc::Sender<M>, failure: Failure) {
    while let Ok(mut stream) = connection.accept_uni().await {
        let (arrived, failure) = (arrived.clone(), failure.clone());
        tokio::spawn(async move {
            match frame::read(&mut stream, M::MAX_BYTES).await {
                Ok(Some(message)) => drop(arrived.send(message).await),
                // The writer gave up before its first byte, and closes the link itself, with the reason.
                Ok(None) => {}
                Err(error) => failure.end_link(error),
            }
        });
    }
}
