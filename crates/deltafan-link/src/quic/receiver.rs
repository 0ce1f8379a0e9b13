//! The receiving half of a link: the tasks that read its streams, and why it ended.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use quinn::{Connection, RecvStream};
use tokio::sync::mpsc;

use super::LinkError;
use super::frame::{self, Message};
use super::tuning::{self, RUNTIME};
use crate::codec::Decoded;

/// Once this many messages are unread, QUIC's flow control makes the peer wait.
const QUEUE_MESSAGES: usize = 64;
const MAX_LOGGED_NAMES: usize = 32;
const MAX_LOGGED_NAME_BYTES: usize = 64;

/// Yields the peer's messages, and then why the link ended.
#[derive(Debug)]
pub struct Receiver<M> {
    queue: mpsc::Receiver<M>,
    failure: Failure,
}

impl<M: Message> Receiver<M> {
    pub(super) fn start(connection: Connection, ordered: RecvStream, failure: Failure) -> Self {
        let (arrived, queue) = mpsc::channel(QUEUE_MESSAGES);
        let arrivals =
            Arc::new(Arrivals { queue: arrived, failure: failure.clone(), logged: Mutex::default() });
        RUNTIME.spawn(read_ordered(ordered, Arc::clone(&arrivals)));
        RUNTIME.spawn(read_overtaking(connection, arrivals));
        Self { queue, failure }
    }

    pub(super) fn failure(&self) -> Failure {
        self.failure.clone()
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

/// Keeps the fault for which this end closed a link. QUIC itself would say only that the link was closed here.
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

/// Where the tasks that read a link's streams put what they have read.
struct Arrivals<M> {
    queue: mpsc::Sender<M>,
    failure: Failure,
    /// The names of the unknown messages that have been logged.
    logged: Mutex<BTreeSet<String>>,
}

impl<M: Message> Arrivals<M> {
    /// Reads one message. Returns false if the stream has ended or failed.
    async fn read(&self, stream: &mut RecvStream) -> bool {
        match frame::read(stream, M::MAX_BYTES).await {
            // With the receiver gone, keep reading: stopping the stream would make the peer close the link
            // before it has this end's last messages.
            Ok(Some(Decoded::Known(message))) => drop(self.queue.send(message).await),
            Ok(Some(Decoded::Unknown(name))) => self.log_once(&name),
            // A writer that gives up before its first byte closes the link itself, with the reason.
            Ok(None) => return false,
            Err(error) => {
                self.failure.end_link(error);
                return false;
            }
        }
        true
    }

    fn log_once(&self, name: &str) {
        let name = deltafan_core::limits::cut(name, MAX_LOGGED_NAME_BYTES);
        let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
        if logged.len() < MAX_LOGGED_NAMES && logged.insert(name.to_owned()) {
            let peer = self.failure.connection.remote_address();
            tracing::info!(%peer, ?name, "skipping a kind of link message that this release does not know");
        }
    }
}

async fn read_ordered<M: Message>(mut stream: RecvStream, arrivals: Arc<Arrivals<M>>) {
    while arrivals.read(&mut stream).await {}
}

/// Reads each large message from its own stream, in a task. QUIC bounds the number of these tasks, because a
/// stream counts against the peer's limit until it is dropped here.
async fn read_overtaking<M: Message>(connection: Connection, arrivals: Arc<Arrivals<M>>) {
    while let Ok(mut stream) = connection.accept_uni().await {
        let arrivals = Arc::clone(&arrivals);
        tokio::spawn(async move { arrivals.read(&mut stream).await });
    }
}
