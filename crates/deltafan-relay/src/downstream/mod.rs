//! The links of the relays below this one. [`Replication`](crate::replication::Replication) decides what is said on
//! them.

mod credentials;
mod share;

use std::{collections::HashMap, future::pending, io, net::SocketAddr, sync::Arc};

use credentials::{AcceptedToken, Credentials};
use deltafan_core::Role;
use deltafan_link::{
    ChannelLimit, ChildId, Down, Hello, ParentKey, Proof, Up,
    quic::{LinkError, Listener, PendingPeer, Receiver, SendError, Sender},
};
use deltafan_server::{
    files::FileError,
    token::{Claims, TokenError},
};
pub(crate) use share::Charge;
use share::Share;
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

use crate::{blobs::NoBlock, state::RelayState};

/// Once this many of the children's messages are unhandled, the parent reads no more.
const QUEUED_MESSAGES: usize = 256;
/// How many blocks are made or fetched for one child at once. Its siblings' requests wait behind no more than these.
const BLOCKS_PER_CHILD: usize = 4;

/// Why a relay cannot listen for children.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BindError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Link(#[from] LinkError),
}

pub(crate) enum ChildEvent {
    /// A relay wants to join. `known_limit` is its limit, if the center has accepted its token here before.
    Hello {
        hello: Box<Hello>,
        known_limit: Option<ChannelLimit>,
    },
    Message(Box<Up>, Charge),
    Left,
}

enum Peer {
    /// The child has said hello. Nothing more is read from it until it is welcomed.
    Pending {
        peer: Box<PendingPeer>,
        proof: Proof,
        claims: Box<Claims>,
    },
    Admitted {
        sender: Sender<Down>,
        _tasks: JoinSet<()>,
    },
}

/// A child's hello, in the form in which it is passed up.
struct CheckedHello {
    hello: Box<Hello>,
    proof: Proof,
    claims: Box<Claims>,
}

/// Where children connect, and what the parent shows them there.
struct Port {
    listener: Listener,
    credentials: Credentials,
}

/// The links of all children. Without `--quic`, it has none and does nothing.
pub(crate) struct Downstream {
    port: Option<Port>,
    peers: HashMap<ChildId, Peer>,
    last_id: ChildId,
    heard: mpsc::Sender<(ChildId, ChildEvent)>,
    events: mpsc::Receiver<(ChildId, ChildEvent)>,
    state: Arc<RelayState>,
}

impl Downstream {
    pub(crate) fn bind(state: Arc<RelayState>) -> Result<Self, BindError> {
        let open = |address| -> Result<_, BindError> {
            let credentials = Credentials::load(&state.config.data)?;
            Ok(Port {
                listener: Listener::bind_as_parent(address, Arc::clone(credentials.identity()))?,
                credentials,
            })
        };
        let port = state.config.quic.map(open).transpose()?;
        let (heard, events) = mpsc::channel(QUEUED_MESSAGES);
        Ok(Self { port, peers: HashMap::new(), last_id: 0, heard, events, state })
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.port.as_ref().map(|port| port.listener.local_addr())
    }

    pub(crate) fn key(&self) -> Option<ParentKey> {
        self.port.as_ref().map(|port| port.credentials.identity().key())
    }

    /// Takes the center's certificate for [`Self::key`].
    pub(crate) fn certify(&self, certificate: &[u8]) {
        if let Some(port) = &self.port {
            port.credentials.certify(certificate);
        }
    }

    /// The next thing that a child does. Cancel-safe.
    pub(crate) async fn next(&mut self) -> (ChildId, ChildEvent) {
        loop {
            let Some(port) = &self.port else { return pending().await };
            let (first, peer) = tokio::select! {
                Some((child, event)) = self.events.recv() => {
                    if matches!(event, ChildEvent::Left) {
                        self.remove(child);
                    }
                    return (child, event);
                }
                Some(accepted) = port.listener.accept() => accepted,
            };
            match self.check(first) {
                Ok(CheckedHello { hello, proof, claims }) => {
                    let is_still_valid = |token: &AcceptedToken| {
                        self.state.verifier.recheck(&token.claims, self.state.clock.now()).is_ok()
                    };
                    let known_limit =
                        port.credentials.find(&proof).filter(is_still_valid).map(|token| token.limit);
                    self.last_id += 1;
                    self.peers.insert(self.last_id, Peer::Pending { peer: Box::new(peer), proof, claims });
                    return (self.last_id, ChildEvent::Hello { hello, known_limit });
                }
                Err(reason) => peer.refuse(&reason),
            }
        }
    }

    /// Sends a message to a child. The first must be its welcome, which admits it.
    pub(crate) fn send(&mut self, child: ChildId, message: Down) {
        if let Down::Welcome { place, .. } = &message
            && let Some(Peer::Pending { peer, proof, claims }) = self.peers.remove(&child)
        {
            let limit = place.limit.clone().within(&self.state.limit.read());
            self.admit(child, *peer, limit.clone());
            if let Some(port) = self.port.as_ref().filter(|_| !place.is_cut_off) {
                port.credentials.remember(AcceptedToken { proof, claims: *claims, limit });
            }
        }
        if let Some(Peer::Admitted { sender, .. }) = self.peers.get(&child)
            && sender.try_send(message) == Err(SendError::Full)
        {
            sender.close("the relay does not keep up with its parent");
        }
    }

    pub(crate) fn dismiss(&mut self, child: ChildId, reason: &str) {
        match self.remove(child) {
            Some(Peer::Pending { peer, .. }) => peer.refuse(reason),
            Some(Peer::Admitted { sender, .. }) => {
                tracing::info!(peer = %sender.remote_address(), reason, "ended the link of a relay below");
                sender.close(reason);
            }
            None => {}
        }
    }

    pub(crate) async fn close(self) {
        if let Some(Port { listener, credentials }) = self.port {
            tokio::join!(listener.close("the parent is stopping"), credentials.finish());
        }
    }

    /// Checks the form of a child's first message. Only the center can tell whether its token is genuine. The error is
    /// the reason to give the child.
    fn check(&self, first: Up) -> Result<CheckedHello, String> {
        let Up::Hello(mut hello) = first else { return Err("a link starts with a hello".into()) };
        let shown = Claims::unverified(&hello.token).ok().zip(hello.joining.proof);
        let (claims, proof) = shown.ok_or_else(|| TokenError::Invalid.to_string())?;
        claims.require_role(&[Role::Relay]).map_err(|refusal| refusal.to_string())?;
        let proof = proof.passed_up();
        hello.joining.proof = Some(proof);
        Ok(CheckedHello { hello: Box::new(hello), proof, claims: Box::new(claims) })
    }

    fn admit(&mut self, child: ChildId, peer: PendingPeer, limit: ChannelLimit) {
        tracing::info!(peer = %peer.remote_address(), link = %peer.kind(), "a relay joined below");
        let (sender, receiver) = peer.admit();
        let state = Arc::clone(&self.state);
        let mut tasks = JoinSet::new();
        let share = Share::new(state.metrics.children_held_back.clone());
        tasks.spawn(listen(child, receiver, share, self.heard.clone()));
        let block_turns = Arc::new(Semaphore::new(BLOCKS_PER_CHILD));
        tasks.spawn(sender.blocks().serve(move |request| {
            let state = Arc::clone(&state);
            let is_allowed = limit.covers(&request.channel);
            let block_turns = Arc::clone(&block_turns);
            async move {
                let _turn = block_turns.acquire().await;
                if !is_allowed {
                    return Ok(None);
                }
                match state.blobs.block_for_child(request).await {
                    Ok(block) => Ok(Some(block)),
                    Err(NoBlock::Gone) => Ok(None),
                    Err(NoBlock::Unavailable(cause)) => Err(io::Error::other(cause)),
                }
            }
        }));
        self.state.blobs.set_child(child, Some(sender.blocks()));
        self.state.metrics.children.inc();
        self.peers.insert(child, Peer::Admitted { sender, _tasks: tasks });
    }

    fn remove(&mut self, child: ChildId) -> Option<Peer> {
        let peer = self.peers.remove(&child)?;
        if matches!(peer, Peer::Admitted { .. }) {
            self.state.blobs.set_child(child, None);
            self.state.metrics.children.dec();
        }
        Some(peer)
    }
}

/// Passes on a child's messages, no faster than its share allows, and then that it has left.
async fn listen(
    child: ChildId,
    mut receiver: Receiver<Up>,
    share: Share,
    events: mpsc::Sender<(ChildId, ChildEvent)>,
) {
    let cause = loop {
        match receiver.recv().await {
            Ok(message) => {
                let charge = share.charge(&message).await;
                _ = events.send((child, ChildEvent::Message(Box::new(message), charge))).await;
            }
            Err(cause) => break cause,
        }
    };
    tracing::info!(%cause, "a relay below left");
    _ = events.send((child, ChildEvent::Left)).await;
}
