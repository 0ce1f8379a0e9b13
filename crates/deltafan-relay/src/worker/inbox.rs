//! How the rest of the relay reaches the workers.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use deltafan_core::{
    ChannelName, EdgeId,
    protocol::{Answer, Subscribe},
};
use deltafan_link::{Up, quic::Sender};
use deltafan_server::token::Claims;
use tokio::sync::{mpsc, oneshot};

use super::Socket;
use crate::{
    connections::Permit,
    fanout::{Delivery, EdgeError, Identity, SubscriberKind},
    flag::Flag,
    replication::ShardEvent,
    wire::{Feedback, StreamStyle},
};

const MAX_QUEUED_COMMANDS: usize = 4096;

pub(crate) enum Command {
    /// Take over a connection whose request has been accepted.
    Stream(Box<Handover>),
    /// Subscribe for an HTTP request that waits for one delivery.
    Pull(Box<Pull>),
    /// The pull with this ticket has its response, or its client has gone.
    EndPull(u64),
    Feedback(Box<HttpFeedback>),
    /// Carry out the steps that a gateway's edge has queued.
    Attend(Arc<deltafan_gateway::Edge>),
    /// Send reports to this link from now on.
    Link(Sender<Up>),
    Event(ShardEvent),
    /// Close the streams of these revoked tokens.
    Revoked(Arc<[String]>),
    /// An update that streams were waiting for has been encoded.
    Encoded,
    /// Close the streams within this time, send a last report, reply on the sender, and stop.
    Drain(Duration, oneshot::Sender<()>),
}

/// An accepted request for a stream.
pub(crate) struct Opening {
    pub(crate) identity: Identity,
    pub(crate) claims: Arc<Claims>,
    pub(crate) style: StreamStyle,
    /// The HTTP response that starts the stream.
    pub(crate) head: Bytes,
    /// An SSE stream's one subscription.
    pub(crate) subscribe: Option<Subscribe>,
}

/// A connection on its way from the HTTP side to a worker.
pub(crate) struct Handover {
    pub(crate) opening: Opening,
    pub(crate) socket: Socket,
    /// Bytes that the client sent after its request, and that the HTTP side has already read.
    pub(crate) early_bytes: Vec<u8>,
    pub(crate) permit: Permit,
    pub(crate) span: tracing::Span,
}

pub(crate) struct Pull {
    /// The number by which [`Command::EndPull`] names this pull.
    pub(crate) ticket: u64,
    pub(crate) identity: Identity,
    pub(crate) subscribe: Subscribe,
    pub(crate) acked: Option<Answer>,
    pub(crate) kind: SubscriberKind,
    /// Receives a `current` notice if there is one, and then the one delivery that ends the pull.
    pub(crate) deliveries: mpsc::Sender<Delivery>,
}

/// An answer or other feedback that an edge posted over HTTP.
pub(crate) struct HttpFeedback {
    pub(crate) identity: Identity,
    pub(crate) channel: ChannelName,
    pub(crate) feedback: Feedback,
    pub(crate) reply: oneshot::Sender<Result<(), EdgeError>>,
}

/// The worker has stopped, as it does at the end of a drain.
#[derive(Debug)]
pub(crate) struct Stopped;

/// The sending end of one worker's queue.
#[derive(Clone)]
pub(crate) struct Inbox {
    commands: mpsc::Sender<Command>,
    wakeup: Arc<Wakeup>,
}

/// Wakes a worker, with one system call however many commands it has yet to look at.
struct Wakeup {
    waker: mio::Waker,
    is_pending: Flag,
}

impl Inbox {
    pub(crate) async fn send(&self, command: Command) -> Result<(), Stopped> {
        self.commands.send(command).await.map_err(|_| Stopped)?;
        self.wake();
        Ok(())
    }

    /// Sends without waiting. If the queue is full, a new task waits in the caller's place.
    pub(crate) fn send_soon(&self, command: Command) {
        match self.commands.try_send(command) {
            Err(mpsc::error::TrySendError::Full(command)) => {
                let inbox = self.clone();
                tokio::spawn(async move { inbox.send(command).await });
            }
            _ => self.wake(),
        }
    }

    fn wake(&self) {
        let was_pending = self.wakeup.is_pending.set(true);
        if !was_pending {
            // Waking fails only if the worker is gone.
            let _ = self.wakeup.waker.wake();
        }
    }
}

/// The receiving end, which the worker holds.
pub(super) struct CommandQueue {
    commands: mpsc::Receiver<Command>,
    inbox: Inbox,
}

impl CommandQueue {
    pub(super) fn new(waker: mio::Waker) -> Self {
        let (sender, commands) = mpsc::channel(MAX_QUEUED_COMMANDS);
        let wakeup = Arc::new(Wakeup { waker, is_pending: Flag::default() });
        Self { commands, inbox: Inbox { commands: sender, wakeup } }
    }

    pub(super) fn inbox(&self) -> Inbox {
        self.inbox.clone()
    }

    /// Lets the next command wake the worker. Call it before taking commands, or one could arrive unnoticed.
    pub(super) fn rearm(&self) {
        self.inbox.wakeup.is_pending.set(false);
    }

    pub(super) fn pop(&mut self) -> Option<Command> {
        self.commands.try_recv().ok()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }
}

/// Every worker's inbox, by shard number.
#[derive(Clone)]
pub(crate) struct Workers(pub(crate) Arc<[Inbox]>);

impl Workers {
    /// The worker that deals with this edge or observer. The observers with one bound token share a worker, which
    /// can therefore count what they hold.
    pub(crate) fn of(&self, who: &Identity) -> &Inbox {
        match &who.edge {
            Some(edge) => self.of_edge(edge),
            None if who.token_is_bound => self.chosen_by(&who.token),
            None => &self.0[fastrand::usize(..self.0.len())],
        }
    }

    /// The one worker that deals with this edge.
    pub(crate) fn of_edge(&self, edge: &EdgeId) -> &Inbox {
        self.chosen_by(edge)
    }

    fn chosen_by(&self, name: &impl Hash) -> &Inbox {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        &self.0[hash as usize % self.0.len()]
    }
}
