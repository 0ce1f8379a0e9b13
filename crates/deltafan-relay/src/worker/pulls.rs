//! Subscribers that stand for an HTTP pull. The request's task writes the response.

use super::{Pull, Worker, peers::Peer};
use crate::fanout::{Delivery, Notice, SubscriberId};

impl Worker {
    pub(super) fn begin_pull(&mut self, pull: Pull) {
        if self.drain.is_some() {
            // Dropping the pull's sender tells the request that the relay is stopping.
            return;
        }
        let id = self.shard.connect(pull.identity, pull.kind);
        let channel = pull.subscribe.channel.clone();
        self.peers.replace(id, Peer::Pull(pull.deliveries));
        self.pulls.insert(pull.ticket, id);
        self.state.metrics.polls.inc();
        self.shard.subscribe(id, pull.subscribe, self.now);
        if let Some(ack) = pull.acked {
            self.counters.count_answer(&ack);
            // This fails only if the subscription was refused, which the pull is about to learn.
            let _ = self.shard.answer_on(id, &channel, ack, self.now);
        }
        self.serve(id);
    }

    pub(super) fn serve_pull(&mut self, id: SubscriberId) {
        while let Some(Peer::Pull(deliveries)) = self.peers.get(id)
            && let Some(delivery) = self.shard.next_delivery(id, self.now)
        {
            let ends_pull = delivery.ends_pull();
            let is_current =
                matches!(&delivery, Delivery::Notice(notice) if matches!(**notice, Notice::Current(..)));
            if !ends_pull && !is_current {
                continue;
            }
            let request_is_gone = deliveries.try_send(delivery).is_err();
            if ends_pull || request_is_gone {
                // The shard keeps the subscriber, which is sent nothing more, until `end_pull`.
                self.peers.replace(id, Peer::Vacant);
            }
        }
    }

    pub(super) fn end_pull(&mut self, ticket: u64) {
        if let Some(id) = self.pulls.remove(&ticket) {
            self.peers.replace(id, Peer::Vacant);
            self.shard.disconnect(id, self.now);
            self.state.metrics.polls.dec();
        }
    }
}
