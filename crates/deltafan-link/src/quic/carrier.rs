//! A QUIC connection with what it runs on, from its handshake until it becomes a link.

use quinn::{Connection, RecvStream, SendStream};

use super::receiver::Failure;
use super::tuning::{self, RUNTIME};
use super::tunnel::Tunnel;
use super::{LinkKind, Message, Receiver, Sender, Traffic};

/// The two directions of the stream on which a link's messages travel in order.
#[derive(Debug)]
pub(super) struct OrderedStream {
    pub(super) send: SendStream,
    pub(super) receive: RecvStream,
}

/// A QUIC connection, with its tunnel if it runs on TCP. Dropping it closes the connection.
#[derive(Debug)]
pub(super) struct Carrier {
    connection: Connection,
    tunnel: Option<Tunnel>,
}

impl Carrier {
    pub(super) fn new(connection: Connection, tunnel: Option<Tunnel>) -> Self {
        Self { connection, tunnel }
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(super) fn kind(&self) -> LinkKind {
        if self.tunnel.is_some() { LinkKind::Tcp } else { LinkKind::Quic }
    }

    /// Trusts the peer, and starts the tasks of a link.
    pub(super) fn start<Out: Message, In: Message>(
        self,
        ordered: OrderedStream,
        traffic: &Traffic,
    ) -> (Sender<Out>, Receiver<In>) {
        let kind = self.kind();
        let Self { connection, tunnel } = self;
        tuning::trust(&connection);
        traffic.count(connection.clone());
        let failure = Failure::new(connection.clone());
        if let Some(tunnel) = tunnel {
            tunnel.trust();
            let connection = connection.clone();
            let failure = failure.clone();
            RUNTIME.spawn(async move {
                if let Err(error) = tunnel.carry(async { Ok(connection.closed().await) }).await {
                    failure.end_link(error);
                }
            });
        }
        let sender = Sender::start(connection.clone(), kind, ordered.send, failure.clone());
        let receiver = Receiver::start(connection, ordered.receive, failure);
        (sender, receiver)
    }
}
