//! A relay's replication and one shard, with three edges and an observer that keep the edge's rule.

use std::time::{Duration, Instant};

use deltafan_core::{
    Manifest, Position, Replica,
    protocol::{Answer, FromEdge, Update},
    replica::{Received, Step},
};
use deltafan_link::{Down, Up};
use deltafan_relay::{
    Limit,
    fanout::{Delivery, Identity, Notice, Shard, ShardSettings, SubscriberId, SubscriberKind},
    replication::{HistoryLimits, Output, Replication, ReplicationSettings},
};

use crate::scene::{Event, KEY, channel};

const SUBSCRIBERS: [(Option<&str>, &str); 4] = [
    (Some("canary"), "env=canary"),
    (Some("rejects"), "env=live"),
    (Some("silent"), "env=live"),
    (None, "a=b"),
];
pub(crate) const CANARY: SubscriberId = 0;
const REJECTS: SubscriberId = 1;
const SILENT: SubscriberId = 2;

pub(crate) struct Relay {
    replication: Replication,
    shard: Shard,
    now: Instant,
    replicas: Vec<Replica>,
    first_received: Option<Received<Manifest>>,
    pub(crate) sent: Vec<Up>,
}

impl Relay {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        let history = HistoryLimits { versions: 1, size_bytes: 1 << 20 };
        let settings = ReplicationSettings {
            warm: Vec::new(),
            keep_unused: Duration::from_secs(20),
            history,
            parent: None,
        };
        let mut shard = Shard::new(ShardSettings {
            shard: 0,
            region: "eu".parse().expect("a region"),
            max_subscriptions: 3,
            max_channels: Limit { overall: 4, per_token: 4 },
            max_slots: Limit { overall: 8, per_token: 8 },
        });
        let mut replicas = Vec::new();
        for (edge, labels) in SUBSCRIBERS {
            let (edge, labels) = (edge.map(|id| id.parse().expect("an id")), labels.parse().expect("labels"));
            let id = shard.connect(
                Identity {
                    edge,
                    profile: deltafan_core::Profile { labels, ..Default::default() },
                    key: KEY.update_key(),
                    token: "fleet".parse().expect("an id"),
                    token_is_bound: false,
                    checks_expiry: false,
                    instance: None,
                },
                SubscriberKind::Stream,
            );
            replicas.push(Replica::new(channel(), None));
            shard.subscribe(id, replicas[id].subscription(), now);
        }
        let replication = Replication::new(settings, Default::default(), [], now);
        let mut relay = Self { replication, shard, now, replicas, first_received: None, sent: Vec::new() };
        relay.settle();
        relay
    }

    pub(crate) fn hear(&mut self, message: Down) {
        self.replication.handle_message(message, self.now);
        self.settle();
    }

    pub(crate) fn undergo(&mut self, event: Event) {
        self.now += event.duration();
        match event {
            Event::Relink | Event::Restart | Event::Restore => self.replication.handle_link_lost(self.now),
            Event::OldEdge => {
                self.replicas[CANARY] = Replica::new(channel(), self.first_received.clone());
                self.resubscribe(CANARY);
            }
            _ => {}
        }
        self.settle();
    }

    /// Takes a subscriber's message. [`Self::settle`] carries out what follows.
    pub(crate) fn hear_edge(&mut self, id: SubscriberId, message: FromEdge) {
        let (shard, now) = (&mut self.shard, self.now);
        // A refusal is as good an outcome as any.
        let _ = match (message, shard.identity_of(id).cloned()) {
            (FromEdge::Subscribe(subscribe), _) => return shard.subscribe(id, subscribe, now),
            (FromEdge::Unsubscribe { channel }, _) => return shard.unsubscribe(id, &channel, now),
            (FromEdge::Goodbye { channel: None }, _) => {
                shard.goodbye_on(id, None, now);
                Ok(())
            }
            (FromEdge::Goodbye { channel: Some(channel) }, Some(edge)) => shard.goodbye(&edge, &channel, now),
            (FromEdge::Report { channel, id, version, digest }, Some(edge)) => {
                shard.audited(&edge, &channel, id, Position { version, digest }, now)
            }
            (FromEdge::Receiving { channel }, Some(edge)) => shard.still_receiving(&edge, &channel, now),
            (message, Some(edge)) => match message.into_answer() {
                Ok((channel, answer)) => shard.answer(&edge, &channel, answer, now),
                Err(_) => Ok(()),
            },
            _ => Ok(()),
        };
    }

    pub(crate) fn settle(&mut self) {
        self.replication.handle_timeout(self.now);
        self.shard.handle_timeout(self.now);
        loop {
            if let Some(output) = self.replication.poll_output() {
                self.carry_out(output);
            } else if let Some(interest) = self.shard.poll_interest() {
                self.replication.handle_interest(0, interest, self.now);
            } else if let Some(id) = self.shard.next_ready() {
                while let Some(delivery) = self.shard.next_delivery(id, self.now) {
                    self.deliver(id, delivery);
                }
            } else {
                break;
            }
        }
        self.shard.report_now(self.now);
        self.sent.extend(std::iter::from_fn(|| self.shard.poll_up()));
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Send(message) => self.sent.push(message),
            Output::Tell(None | Some(0), event) => self.shard.handle_event(event, self.now),
            Output::Run(job) => self.replication.handle_done(job.run(), self.now),
            _ => {}
        }
    }

    fn deliver(&mut self, id: SubscriberId, delivery: Delivery) {
        match delivery {
            Delivery::Update(difference) if id != SILENT && difference.to.channel == channel() => {
                self.receive(id, difference.to_update());
            }
            Delivery::Update(_) => {}
            Delivery::Notice(notice) => {
                if let (Notice::Audit(channel, audit), Some(own)) = (*notice, self.replicas[id].received()) {
                    let (version, digest) = (own.version, own.content.digest());
                    self.hear_edge(id, FromEdge::Report { channel, id: audit, version, digest });
                }
            }
        }
    }

    fn receive(&mut self, id: SubscriberId, update: Update) {
        let (replica, version) = (&mut self.replicas[id], update.version);
        let answers = match replica.receive(update, &KEY.update_key()) {
            Step::Apply(_) if id == REJECTS => replica.answer(Answer::Nack { version, reason: "no".into() }),
            Step::Apply(_) => replica.answer(Answer::Ack {
                version,
                digest: None,
                result: Some("done".into()),
                results: Default::default(),
            }),
            Step::Repeat => replica.last_answers(),
            Step::Resubscribe => return self.resubscribe(id),
            step => panic!("the relay passed on what it does not hold, or the center did not sign: {step:?}"),
        };
        self.first_received = self.first_received.take().or_else(|| replica.received().cloned());
        answers.into_iter().for_each(|answer| self.hear_edge(id, answer));
    }

    fn resubscribe(&mut self, id: SubscriberId) {
        self.shard.subscribe(id, self.replicas[id].subscription(), self.now);
    }
}
