//! A connection to one relay, which looks the same over WebSocket, SSE and long poll.

mod blocks;
mod endpoint;
mod http;
mod pull;
mod silence;
mod sse;
mod time;
mod tls;
mod websocket;

use std::time::Duration;

use deltafan_core::protocol::{Assembler, ToEdge};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::blocks::ask_for_block;
pub(crate) use self::endpoint::{Endpoint, Relays};
pub(crate) use self::pull::{Freshness, fallback, freshness, pull};
use crate::config::Transport;
use crate::error::Fault;
use crate::machine::{Incoming, Outgoing};

/// With this many messages waiting to be sent, the relay is taken to have stopped reading.
const OUTGOING_MESSAGES: usize = 1024;
/// How long a connection that is closed may take to send what is waiting.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A relay that has lost the center puts this header on its responses.
const STALE_HEADER: &str = "deltafan-stale";

/// A connection, which runs in a task of its own. Dropping it disconnects.
pub(crate) struct Connection {
    outgoing: mpsc::Sender<Outgoing>,
    incoming: mpsc::Receiver<Incoming>,
    task: AbortOnDropHandle<Result<(), Fault>>,
}

impl Connection {
    /// Returns at once. What is sent meanwhile waits for the connection.
    pub(crate) fn open(endpoint: Endpoint, transport: Transport) -> Self {
        let (outgoing, outbox) = mpsc::channel(OUTGOING_MESSAGES);
        // The queue holds one message, so a busy client slows the relay, which then merges updates.
        let (inbox, incoming) = mpsc::channel(1);
        let task = match transport {
            Transport::WebSocket => tokio::spawn(websocket::run(endpoint, outbox, Inbox(inbox))),
            Transport::Sse | Transport::LongPoll => {
                tokio::spawn(http::run(endpoint, transport, outbox, Inbox(inbox)))
            }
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

    /// Waits for what the relay sends next. It is cancel-safe, and must not be called again after a fault.
    pub(crate) async fn next(&mut self) -> Result<Incoming, Fault> {
        if let Some(incoming) = self.incoming.recv().await {
            return Ok(incoming);
        }
        match (&mut self.task).await {
            Ok(Err(fault)) => Err(fault),
            _ => Err(closed_by_relay()),
        }
    }

    /// Sends what is waiting, then disconnects.
    pub(crate) async fn close(self) {
        drop(self.outgoing);
        drop(self.incoming);
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, self.task).await;
    }
}

fn closed_by_relay() -> Fault {
    Fault::Network("the relay closed the connection".into())
}

/// Where a transport puts what it receives.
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

/// Each stream has its own `assembler`, so the parts of an update that was cut off are dropped with the stream.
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
