//! Subscribers whose sockets belong to a gateway. The worker hands each one editions in place of bytes, and
//! the gateway's edge says what to answer.

use std::sync::Arc;

use deltafan_core::{Presence, Profile, Version, protocol::Subscribe};
use deltafan_gateway::{Edge, Step, View, Who};
use deltafan_server::HttpError;

use super::{Worker, peers::Peer};
use crate::{
    fanout::{Delivery, EdgeError, Identity, Notice, SubscriberId, SubscriberKind},
    replication::Edition,
};

impl Worker {
    /// Carries out the steps that the edge has queued, in order.
    pub(super) fn attend(&mut self, edge: &Arc<Edge>) {
        for step in edge.take_steps() {
            let subscriber = self.gateway_edges.get(&edge.number()).copied();
            match (step, subscriber) {
                (Step::Join(who), _) => {
                    self.disconnect_gateway_edge(edge);
                    let Some(identity) = identity(&who) else { continue };
                    let id = self.shard.connect(identity, SubscriberKind::Stream);
                    self.peers.replace(id, Peer::Gateway(Arc::clone(edge)));
                    self.gateway_edges.insert(edge.number(), id);
                    self.state.metrics.gateway_clients.inc();
                }
                (Step::Part, _) | (_, None) => self.disconnect_gateway_edge(edge),
                (Step::Follow(channel), Some(id)) => {
                    let subscribe = Subscribe {
                        channel,
                        version: Version::default(),
                        digest: None,
                        sig: None,
                        snapshot: false,
                        withdraw: false,
                    };
                    self.shard.subscribe(id, subscribe, self.now);
                }
                (Step::Leave(channel), Some(id)) => self.shard.unsubscribe(id, &channel, self.now),
                (Step::Answer(channel, answer), Some(id)) => {
                    if edge.id().is_some() {
                        self.counters.count_answer(&answer);
                    }
                    // This fails only if the subscription was refused, which the edge is about to learn.
                    let _ = self.shard.answer_on(id, &channel, answer, self.now);
                }
            }
        }
    }

    fn disconnect_gateway_edge(&mut self, edge: &Edge) {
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
                    self.counters.updates_sent.inc();
                    edge.deliver(&difference.to.channel, Ok(view_of(&difference.to)));
                }
                Delivery::Notice(notice) => self.give_notice_to_gateway(*notice, id, edge),
            }
        }
        self.attend(edge);
    }

    fn give_notice_to_gateway(&mut self, notice: Notice, id: SubscriberId, edge: &Edge) {
        match notice {
            // The edge subscribes from version 0, so it is current only if nothing is published.
            Notice::Current(channel, _) => edge.deliver(&channel, Ok(View::default())),
            Notice::Audit(channel, audit) => {
                if let Some(position) = edge.position(&channel)
                    && let Some(who) = self.shard.identity_of(id).cloned()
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
