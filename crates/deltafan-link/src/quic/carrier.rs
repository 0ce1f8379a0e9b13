//! A QUIC connection with what it runs on, from its handshake until it becomes a link.

use std::fmt;

use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};

use super::receiver::Failure;
use super::tuning::{self, RUNTIME};
use super::tunnel::Tunnel;
use super::{Message, Receiver, Sender, Traffic};

/// What a link runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    Quic,
    Tcp,
}

impl LinkKind {
    /// The name that flags, logs and the API use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Quic => "quic",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Dropping it closes the connection.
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
        (send, receive): (SendStream, RecvStream),
        traffic: &Traffic,
    ) -> (Sender<Out>, Receiver<In>) {
        let (kind, Self { connection, tunnel }) = (self.kind(), self);
        tuning::trust(&connection);
        traffic.count(connection.clone());
        let failure = Failure::new(connection.clone());
        if let Some(tunnel) = tunnel {
            tunnel.trust();
            let (connection, failure) = (connection.clone(), failure.clone());
            RUNTIME.spawn(async move {
                if let Err(error) = tunnel.carry(async { Ok(connection.closed().await) }).await {
                    failure.end_link(error);
                }
            });
        }
        (
            Sender::start(connection.clone(), kind, send, failure.clone()),
            Receiver::start(connection, receive, failure),
        )
    }
}
