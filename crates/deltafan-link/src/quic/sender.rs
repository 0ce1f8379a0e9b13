//! The sending half of a link: a queue that is bounded in messages and in bytes, and the tasks that write it out.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::{Connection, SendStream};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

use super::frame::{self, LARGE_BYTES, Message};
use super::receiver::Failure;
use super::tuning::{self, LARGE_STREAMS, RUNTIME};
use super::{BlockLink, LinkError, LinkKind, SendError};
use crate::proof::ParentKey;

/// Enough for a burst that touches every channel, in a fleet that has a channel for each device.
/// Unused room takes no memory.
const QUEUE_MESSAGES: usize = 1 << 19;
/// The most memory that unsent messages may hold, which is enough for snapshots of ten million keys.
const QUEUE_BYTES: usize = 512 << 20;
/// No message counts for more than this, so that the largest one fits and leaves room for the small ones behind it.
const MAX_CHARGE_BYTES: usize = QUEUE_BYTES / 4;
/// How long a parting end waits for its last messages to arrive.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Queues messages for the peer. Dropping the last clone sends what is queued and then closes the link.
#[derive(Debug)]
pub struct Sender<M> {
    queue: mpsc::Sender<Queued<M>>,
    /// One permit for each byte that may still be queued.
    room: Arc<Semaphore>,
    connection: Connection,
    kind: LinkKind,
}

/// The permits that a message holds until it has been written.
struct Room {
    _in_queue: OwnedSemaphorePermit,
    /// The permit that was given to [`Sender::try_send_holding`].
    _from_caller: Option<Arc<OwnedSemaphorePermit>>,
}

enum Queued<M> {
    Message(M, Room),
    Finish { reason: String },
}

impl<M> Clone for Sender<M> {
    fn clone(&self) -> Self {
        Self {
            queue: self.queue.clone(),
            room: Arc::clone(&self.room),
            connection: self.connection.clone(),
            kind: self.kind,
        }
    }
}

impl<M: Message> Sender<M> {
    pub(super) fn start(
        connection: Connection,
        kind: LinkKind,
        ordered: SendStream,
        failure: Failure,
    ) -> Self {
        let (queue, queued) = mpsc::channel(QUEUE_MESSAGES);
        let (large, queued_large) = mpsc::channel(QUEUE_MESSAGES);
        let mut writer = Writer { ordered, queued, large, batch: Vec::new() };
        RUNTIME.spawn(write_overtaking(connection.clone(), queued_large, failure.clone()));
        let sender =
            Self { queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)), connection: connection.clone(), kind };
        RUNTIME.spawn(async move {
            tokio::select! {
                _ = connection.closed() => {}
                result = writer.run() => match result {
                    Ok(reason) => tuning::close(&connection, &reason),
                    Err(error) => failure.end_link(error),
                },
            }
        });
        sender
    }

    /// Queues a message without waiting. After [`SendError::Full`] the message is lost, so close the link.
    pub fn try_send(&self, message: M) -> Result<(), SendError> {
        self.try_send_holding(message, None)
    }

    /// As [`Self::try_send`], and holds `permit` until the message has been written. With that, a caller can limit
    /// how much of the queue one source takes.
    pub fn try_send_holding(
        &self,
        message: M,
        permit: Option<Arc<OwnedSemaphorePermit>>,
    ) -> Result<(), SendError> {
        let in_queue =
            Arc::clone(&self.room).try_acquire_many_owned(charge(&message)).map_err(|_| SendError::Full)?;
        let room = Room { _in_queue: in_queue, _from_caller: permit };
        self.queue.try_send(Queued::Message(message, room)).map_err(|error| match error {
            TrySendError::Full(_) => SendError::Full,
            TrySendError::Closed(_) => SendError::Closed,
        })
    }

    /// Queues a message, waiting for room. If cancelled, the message is not sent at all.
    pub async fn send(&self, message: M) -> Result<(), SendError> {
        let in_queue = Arc::clone(&self.room)
            .acquire_many_owned(charge(&message))
            .await
            .map_err(|_| SendError::Closed)?;
        let room = Room { _in_queue: in_queue, _from_caller: None };
        self.queue.send(Queued::Message(message, room)).await.map_err(|_| SendError::Closed)
    }

    /// Whether half of the queue is taken. A caller that can wait should then leave the rest to those that cannot.
    pub fn is_half_full(&self) -> bool {
        self.room.available_permits() < QUEUE_BYTES / 2 || self.queue.capacity() < QUEUE_MESSAGES / 2
    }

    /// Ends the link at once, dropping what is queued. The peer's receiver reports `reason`.
    pub fn close(&self, reason: &str) {
        tuning::close(&self.connection, reason);
    }

    /// Ends the link once the queued ordered messages have arrived, or after two seconds.
    pub async fn finish(&self, reason: &str) {
        if self.queue.try_send(Queued::Finish { reason: reason.to_owned() }).is_ok() {
            let _ = timeout(FLUSH_TIMEOUT, self.connection.closed()).await;
        }
        self.close(reason);
    }

    /// The part of the link on which either end asks the other for blocks.
    pub fn blocks(&self) -> BlockLink {
        BlockLink(self.connection.clone())
    }

    /// On a link that was dialed, the key of the parent at the other end. `None` if that is the center.
    pub fn parent_key(&self) -> Result<Option<ParentKey>, LinkError> {
        super::parent::key_of(&self.connection)
    }

    /// What the link runs on.
    pub fn kind(&self) -> LinkKind {
        self.kind
    }

    /// Where the peer is now, or the proxy between the two.
    pub fn remote_address(&self) -> SocketAddr {
        self.connection.remote_address()
    }

    /// QUIC's estimate of the round trip.
    pub fn round_trip(&self) -> Duration {
        self.connection.rtt()
    }
}

/// The bytes that a message takes of the queue.
fn charge<M: Message>(message: &M) -> u32 {
    (size_of::<M>() + message.owned_bytes()).min(MAX_CHARGE_BYTES) as u32
}

/// The one owner of the ordered stream.
struct Writer<M> {
    ordered: SendStream,
    queued: mpsc::Receiver<Queued<M>>,
    large: mpsc::Sender<(M, Room)>,
    /// Small messages that have been encoded, and will be written together.
    batch: Vec<u8>,
}

impl<M: Message> Writer<M> {
    /// Writes until told to finish, and returns the reason to give the peer.
    async fn run(&mut self) -> Result<String, LinkError> {
        let reason = loop {
            match self.queued.recv().await {
                Some(Queued::Message(message, room)) => self.write(message, room).await?,
                Some(Queued::Finish { reason }) => break reason,
                None => break "it has nothing more to say".to_owned(),
            }
            if self.queued.is_empty() || self.batch.len() >= LARGE_BYTES {
                self.flush().await?;
            }
        };
        self.flush().await?;
        // Wait for the peer to acknowledge the rest, since closing would discard it.
        if self.ordered.finish().is_ok() {
            let _ = timeout(FLUSH_TIMEOUT, self.ordered.stopped()).await;
        }
        Ok(reason)
    }

    async fn write(&mut self, message: M, room: Room) -> Result<(), LinkError> {
        if frame::append_if_small(&message, &mut self.batch) {
            return Ok(());
        }
        self.flush().await?;
        if message.may_overtake() {
            self.large.send((message, room)).await.map_err(|_| LinkError::ClosedHere)
        } else {
            frame::write_large(&mut self.ordered, message).await
        }
    }

    async fn flush(&mut self) -> Result<(), LinkError> {
        frame::write(&mut self.ordered, mem::take(&mut self.batch).into()).await
    }
}

/// Gives each large message a stream of its own, a few at a time.
async fn write_overtaking<M: Message>(
    connection: Connection,
    mut queued: mpsc::Receiver<(M, Room)>,
    failure: Failure,
) {
    let streams = Arc::new(Semaphore::new(LARGE_STREAMS as usize));
    while let Some((message, room)) = queued.recv().await {
        let Ok(turn) = streams.clone().acquire_owned().await else { return };
        let Ok(mut stream) = connection.open_uni().await else { return };
        let failure = failure.clone();
        tokio::spawn(async move {
            // This fails only on a closed stream, which the write then reports.
            let _ = stream.set_priority(frame::priority_of(message.owned_bytes()));
            if let Err(error) = frame::write_large(&mut stream, message).await {
                failure.end_link(error);
            }
            drop((turn, room));
        });
    }
}
