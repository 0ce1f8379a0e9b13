//! Subscribers whose sockets belong to a gateway. They are handed editions, and say what to answer.

use std::sync::Arc;

use deltafan_core::{Presence, Profile, protocol::Subscribe};
use deltafan_gateway::{Edge, Step, View, Who};
use deltafan_server::HttpError;

use super::{Peer, Worker};
use crate::{
    fanout::{Delivery, EdgeError, Identity, Notice, SubscriberId, SubscriberKind},
    replication::Edition,
    wire::Feedback,
};

impl Worker {
    /// Takes the steps that the edge has due.
    pub(super) fn attend(&mut self, edge: &Arc<Edge>) {
        for step in edge.take_steps() {
            match (step, self.gateway_edges.get(&edge.number()).copied()) {
                (Step::Join(who), _) => {
                    self.part(edge);
                    let Some(identity) = identity(&who) else { continue };
                    let id = self.shard.connect(identity, SubscriberKind::Stream);
                    self.peers.replace(id, Peer::Gateway(Arc::clone(edge)));
                    self.gateway_edges.insert(edge.number(), id);
                    self.state.metrics.gateway_clients.inc();
                }
                (Step::Part, _) | (_, None) => self.part(edge),
                (Step::Follow(channel), Some(id)) => {
                    let (version, digest, sig, snapshot, withdraw) = Default::default();
                    let subscribe = Subscribe { channel, version, digest, sig, snapshot, withdraw };
                    self.shard.subscribe(id, subscribe, self.now);
                }
                (Step::Leave(channel), Some(id)) => self.shard.unsubscribe(id, &channel, self.now),
                (Step::Answer(channel, answer), Some(id)) => {
                    edge.id().inspect(|_| self.count(&Feedback::Answer(answer.clone())));
                    // It comes back only if the subscription was refused, which the edge is about to learn.
                    let _ = self.shard.answer_on(id, &channel, answer, self.now);
                }
            }
        }
    }

    fn part(&mut self, edge: &Edge) {
        if let Some(id) = self.gateway_edges.remove(&edge.number()) {
            self.peers.replace(id, Peer::Vacant);
            self.shard.disconnect(id, self.now);
            self.state.metrics.gateway_clients.dec();
        }
    }

    pub(super) fn serve_gateway_edge(&mut self, id: SubscriberId, edge: &Arc<Edge>) {
        while let Some(delivery) = self.shard.next_delivery(id, self.now) {
            match delivery {
                Delivery::Update(difference) => {
                    self.counts.updates_sent.inc();
                    edge.deliver(&difference.to.channel, Ok(view_of(&difference.to)));
                }
                Delivery::Notice(notice) => self.pass_on(*notice, id, edge),
            }
        }
        self.attend(edge);
    }

    fn pass_on(&mut self, notice: Notice, id: SubscriberId, edge: &Edge) {
        match notice {
            // The edge subscribes from nothing, so nothing is published.
            Notice::Current(channel, _) => edge.deliver(&channel, Ok(View::default())),
            Notice::Audit(channel, audit) => {
                if let Some((position, who)) =
                    edge.position(&channel).zip(self.shard.identity_of(id).cloned())
                {
                    let _ = self.shard.audited(&who, &channel, audit, position, self.now);
                }
            }
            Notice::Pong(_)
            | Notice::Error(None, _)
            | Notice::Error(_, EdgeError::Stale | EdgeError::Deleted) => {}
            Notice::Error(Some(channel), error) => {
                edge.deliver(&channel, Err(HttpError::unavailable(error.code(), error.to_string())));
            }
        }
    }
}

fn identity(who: &Who) -> Option<Identity> {
    Some(Identity {
        edge: who.edge.clone(),
        profile: Profile {
            labels: who.labels.clone(),
            presence: Presence::Ephemeral,
            only_receives: true,
            ..Profile::default()
        },
        checks_expiry: false,
        instance: None,
        key: who.claims.update_key,
        token: who.claims.id.parse().ok()?,
        token_is_bound: who.claims.edge.is_some(),
    })
}

/// An edition in the form that a gateway reads.
pub(crate) fn view_of(edition: &Edition) -> View {
    View { position: edition.position(), content: (!edition.deleted).then(|| edition.content.clone()) }
}
