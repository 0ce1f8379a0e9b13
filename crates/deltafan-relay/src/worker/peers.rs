//! The connection behind each of a shard's subscribers.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::stream::Stream;
use crate::fanout::{Delivery, SubscriberId};

/// Where a subscriber's deliveries go.
#[derive(Default)]
pub(super) enum Peer {
    #[default]
    Vacant,
    Stream(Stream),
    Pull(mpsc::Sender<Delivery>),
    Gateway(Arc<deltafan_gateway::Edge>),
}

/// The peers, indexed by subscriber id. A stream's id is also the poll token of its socket.
#[derive(Default)]
pub(super) struct Peers(Vec<Peer>);

impl Peers {
    pub(super) fn get(&self, id: SubscriberId) -> Option<&Peer> {
        self.0.get(id)
    }

    pub(super) fn stream(&mut self, id: SubscriberId) -> Option<&mut Stream> {
        match self.0.get_mut(id)? {
            Peer::Stream(stream) => Some(stream),
            Peer::Vacant | Peer::Pull(_) | Peer::Gateway(_) => None,
        }
    }

    /// Returns the peer that had the id until now.
    pub(super) fn replace(&mut self, id: SubscriberId, peer: Peer) -> Peer {
        if id >= self.0.len() {
            self.0.resize_with(id + 1, Peer::default);
        }
        std::mem::replace(&mut self.0[id], peer)
    }

    /// Every id in use is below this one.
    pub(super) fn id_limit(&self) -> SubscriberId {
        self.0.len()
    }

    pub(super) fn stream_ids(&self) -> impl Iterator<Item = SubscriberId> {
        self.0.iter().enumerate().filter(|(_, peer)| matches!(peer, Peer::Stream(_))).map(|(id, _)| id)
    }
}
