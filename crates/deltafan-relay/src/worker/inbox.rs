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
    fanout::{Delivery, EdgeError, Identity},
    flag::Flag,
    replication::ShardEvent,
    wire::{Feedback, Framing, Shrinking},
};

pub(crate) enum Command {
    /// Take over a connection whose request has been accepted.
    Stream(Box<Handover>),
    Pull(Box<Pull>),
    /// The pull with this ticket has its response, or its client has gone.
    EndPull(u64),
    /// An answer or an audit report that came over HTTP.
    Feedback(Box<(Identity, ChannelName, Feedback)>, oneshot::Sender<Result<(), EdgeError>>),
    /// Take the steps that a gateway's edge has due.
    Attend(Arc<deltafan_gateway::Edge>),
    /// Where reports go from now on.
    Link(Sender<Up>),
    Event(ShardEvent),
    /// Close the streams of these revoked tokens.
    Revoked(Arc<[String]>),
    /// An update that streams were waiting for has been encoded.
    Encoded,
    /// Close the streams within this time, report, say so and stop.
    Drain(Duration, oneshot::Sender<()>),
}

/// What a request for a stream asked for.
pub(crate) struct Opening {
    pub(crate) identity: Identity,
    pub(crate) claims: Arc<Claims>,
    pub(crate) framing: Framing,
    pub(crate) shrinking: Shrinking,
    pub(crate) heartbeat_seconds: u16,
    /// The HTTP response that starts the stream.
    pub(crate) head: Bytes,
    /// An SSE stream's one subscription.
    pub(crate) subscribe: Option<Subscribe>,
}

pub(crate) struct Handover {
    pub(crate) opening: Opening,
    pub(crate) socket: Socket,
    /// What the client sent behind its request.
    pub(crate) early: Vec<u8>,
    pub(crate) permit: Permit,
    pub(crate) span: tracing::Span,
}

pub(crate) struct Pull {
    pub(crate) ticket: u64,
    pub(crate) identity: Identity,
    pub(crate) subscribe: Subscribe,
    pub(crate) acked: Option<Answer>,
    pub(crate) takes_audits: bool,
    /// Takes a `current`, and then the one delivery that ends the pull.
    pub(crate) deliveries: mpsc::Sender<Delivery>,
}

/// The worker has stopped, as it does at the end of a drain.
#[derive(Debug)]
pub(crate) struct Stopped;

/// The sending end of one worker's queue.
#[derive(Clone)]
pub(crate) struct Inbox {
    pub(super) commands: mpsc::Sender<Command>,
    pub(super) wakeup: Arc<Wakeup>,
}

/// Wakes a worker, with one system call however many commands it has yet to look at.
pub(super) struct Wakeup {
    pub(super) waker: mio::Waker,
    pub(super) is_pending: Flag,
}

impl Inbox {
    pub(crate) async fn send(&self, command: Command) -> Result<(), Stopped> {
        self.commands.send(command).await.map_err(|_| Stopped)?;
        self.wake();
        Ok(())
    }

    /// For callers that cannot wait. If the queue is full, a task waits for them.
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
        if !self.wakeup.is_pending.set(true) {
            // It fails only if the worker is gone.
            let _ = self.wakeup.waker.wake();
        }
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
