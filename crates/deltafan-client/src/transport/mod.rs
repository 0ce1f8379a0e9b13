//! A connection to one relay, which looks the same over WebSocket, SSE and long poll.

mod blocks;
mod endpoint;
mod http;
mod pull;
mod sse;
mod time;
mod tls;
mod vigil;
mod websocket;

use std::time::Duration;

use deltafan_core::ChannelName;
use deltafan_core::protocol::{Assembler, FromEdge, Subscribe, ToEdge, Update};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::blocks::ask_for_block;
pub(crate) use self::endpoint::{Endpoint, Relays};
pub(crate) use self::pull::{fallback, is_fresh, pull};
use crate::{Fault, Transport};

const OUTGOING_MESSAGES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) enum Incoming {
    /// A sign of life, and nothing more.
    Heartbeat,
    /// An update has begun to arrive, and more of it follows.
    Part,
    Update(Update),
    /// The relay has nothing newer of this channel than the edge has.
    Current(ChannelName),
    /// Any other message.
    Message(ToEdge),
    /// The channel's long poll has ended, and the next needs the edge's position.
    PollEnded(ChannelName),
}

pub(crate) enum Outgoing {
    Message(FromEdge),
    Poll(Subscribe),
}

/// Dropping it disconnects.
pub(crate) struct Connection {
    outgoing: mpsc::Sender<Outgoing>,
    incoming: mpsc::Receiver<Incoming>,
    task: AbortOnDropHandle<Result<(), Fault>>,
}

impl Connection {
    /// Returns at once. What is sent meanwhile waits for the connection.
    pub(crate) fn open(endpoint: Endpoint, transport: Transport) -> Self {
        let (outgoing, outbox) = mpsc::channel(OUTGOING_MESSAGES);
        // The queue holds one message, so a busy driver slows the relay, which then merges updates.
        let (inbox, incoming) = mpsc::channel(1);
        let task = match transport {
            Transport::WebSocket => tokio::spawn(websocket::run(endpoint, outbox, Inbox(inbox))),
            _ => tokio::spawn(http::run(endpoint, transport, outbox, Inbox(inbox))),
        };
        Self { outgoing, incoming, task: AbortOnDropHandle::new(task) }
    }

    /// Fails if the relay has stopped reading.
    pub(crate) fn send(&self, outgoing: Outgoing) -> Result<(), Fault> {
        match self.outgoing.try_send(outgoing) {
            Err(mpsc::error::TrySendError::Full(_)) => Err(Fault::Silent),
            // If the connection has ended, `next` gives the cause.
            _ => Ok(()),
        }
    }

    /// Cancel-safe. Must not be called again after a fault.
    pub(crate) async fn next(&mut self) -> Result<Incoming, Fault> {
        match self.incoming.recv().await {
            Some(incoming) => Ok(incoming),
            None => Err((&mut self.task).await.ok().and_then(Result::err).unwrap_or_else(closed_by_relay)),
        }
    }

    /// Sends what is waiting, then disconnects.
    pub(crate) async fn close(self) {
        drop((self.outgoing, self.incoming));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, self.task).await;
    }
}

fn closed_by_relay() -> Fault {
    Fault::Network("the relay closed the connection".into())
}

/// The transports' end of a connection.
#[derive(Clone)]
struct Inbox(mpsc::Sender<Incoming>);

impl Inbox {
    async fn deliver(&self, incoming: Incoming) {
        // This fails only while the connection is closing, when the message no longer matters.
        let _ = self.0.send(incoming).await;
    }

    async fn deliver_message(&self, message: &[u8], assembler: &mut Assembler) -> Result<(), Fault> {
        self.deliver(decode(message, assembler)?).await;
        Ok(())
    }
}

/// Each stream has its own `assembler`, so the parts of an update that was cut off die with it.
fn decode(message: &[u8], assembler: &mut Assembler) -> Result<Incoming, Fault> {
    let broken = |cause: String| Fault::Protocol(format!("the relay sent a broken message: {cause}"));
    match ToEdge::parse(message).map_err(|error| broken(error.to_string()))? {
        ToEdge::Update(part) => {
            let update = assembler.push(part).map_err(|error| broken(error.to_string()))?;
            Ok(update.map_or(Incoming::Part, Incoming::Update))
        }
        ToEdge::Current { channel, .. } => Ok(Incoming::Current(channel)),
        message => Ok(Incoming::Message(message)),
    }
}
