//! Who gets which update, and what they answered: a state machine without I/O.
//!
//! A relay has one [`Shard`] per worker thread. All streams, pulls and answers of one edge id go to
//! the same shard, so shards share nothing that changes. The shell takes a subscriber from
//! [`Shard::next_ready`], and asks [`Shard::next_delivery`] for as long as its socket has room.

mod audience;
mod claim;
mod delivery;
mod draft;
mod edges;
mod news;
mod pace;
mod recall;
mod roster;
mod seat;
mod subscription;
mod surroundings;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub use delivery::{Delivery, Difference};
use deltafan_core::{ChannelName, EdgeId, Labels, Region, UpdateKey, protocol::ToEdge};
use deltafan_link::Up;
pub use edges::Busy;
pub use news::News;
use slab::Slab;
use smallvec::SmallVec;
use subscription::Subscription;
use surroundings::{Link, Surroundings};

/// A subscriber that lets more notices than this pile up loses the oldest.
const MAX_NOTICES: usize = 128;
const RECALL_REVIEW_PERIOD: Duration = Duration::from_secs(1);

/// Names a subscriber until it disconnects; then the number is used again.
pub type SubscriberId = usize;

/// What a shard needs to know of the relay's configuration.
#[derive(Clone, Debug)]
pub struct ShardSettings {
    /// Its number, from 0.
    pub shard: u32,
    pub region: Region,
    pub max_subscriptions: usize,
    pub max_channels: usize,
    /// Pairs of edge and channel, with those that have left while the center was away.
    pub max_slots: usize,
}

/// Who is at the other end of a stream or a pull.
#[derive(Clone, Debug)]
pub struct Identity {
    /// `None` for an observer.
    pub edge: Option<EdgeId>,
    pub labels: Labels,
    /// The key with which it checks signatures.
    pub key: UpdateKey,
}

/// How long a subscriber stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// A WebSocket or SSE stream: the edge is online while it lasts.
    Stream,
    /// One pull or long poll: the edge stays online for a while after it.
    Pull,
    /// A long poll that an audit may end, as an update does.
    AuditedPull,
}

/// For [`Replication::handle_interest`](crate::replication::Replication::handle_interest).
#[derive(Clone, Debug)]
pub struct Interest {
    pub channel: ChannelName,
    pub wanted: bool,
}

#[derive(Debug)]
struct Subscriber {
    identity: Identity,
    stay: Stay,
    subscriptions: SmallVec<[Subscription; 1]>,
    /// The subscription to try first, so that a busy channel does not starve the others.
    turn: usize,
    notices: VecDeque<ToEdge>,
    ready: bool,
    waits_for_pace: bool,
    /// Its socket has not yet taken the last delivery.
    receiving: bool,
}

/// A share of the relay's subscribers.
#[derive(Debug)]
pub struct Shard {
    settings: ShardSettings,
    subscribers: Slab<Subscriber>,
    ready: VecDeque<SubscriberId>,
    paced: VecDeque<(Instant, SubscriberId)>,
    around: Surroundings,
}

impl Shard {
    /// A shard with no subscribers, on a relay that is not yet linked.
    pub fn new(settings: ShardSettings) -> Self {
        let around = Surroundings::new(&settings);
        Self { settings, subscribers: Slab::new(), ready: VecDeque::new(), paced: VecDeque::new(), around }
    }

    /// A subscriber that may have something to be sent.
    pub fn next_ready(&mut self) -> Option<SubscriberId> {
        while let Some(id) = self.ready.pop_front() {
            if self.subscribers.get_mut(id).is_some_and(|subscriber| std::mem::take(&mut subscriber.ready)) {
                return Some(id);
            }
        }
        None
    }

    /// Whether [`Self::next_ready`] may have more.
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next thing to send to a subscriber. It counts as sent: deliver it or disconnect.
    pub fn next_delivery(&mut self, id: SubscriberId, now: Instant) -> Option<Delivery> {
        let subscriber = self.subscribers.get_mut(id)?;
        let count = subscriber.subscriptions.len();
        let first = if subscriber.turn < count { subscriber.turn } else { 0 };
        for index in (first..count).chain(0..first) {
            let subscription = &mut subscriber.subscriptions[index];
            if let Some(delivery) = subscription.next(&subscriber.identity, &mut self.around, now) {
                subscriber.turn = index + 1;
                return Some(delivery);
            }
            if !subscription.held {
                self.around.audiences[subscription.audience].wait_for_view(id, &mut subscription.listed_for);
            } else if !std::mem::replace(&mut subscriber.waits_for_pace, true) {
                self.paced.push_back((now + pace::FIRST_HOLD, id));
            }
        }
        let notice = subscriber.notices.pop_front()?;
        subscriber.notices.shrink_to_fit();
        Some(Delivery::Notice(Box::new(notice)))
    }

    /// Says whether a delivery is still on its way into the subscriber's socket.
    pub fn set_receiving(&mut self, id: SubscriberId, receiving: bool) {
        if let Some(subscriber) = self.subscribers.get_mut(id) {
            subscriber.receiving = receiving;
        }
    }

    /// Queues a message for a subscriber, behind the updates that are due to it.
    pub fn notify(&mut self, id: SubscriberId, notice: ToEdge) {
        if let Some(subscriber) = self.subscribers.get_mut(id) {
            if subscriber.notices.len() == MAX_NOTICES {
                subscriber.notices.pop_front();
            }
            subscriber.notices.push_back(notice);
            self.wake(id);
        }
    }

    /// Makes [`Self::next_ready`] come back to a subscriber.
    pub fn wake(&mut self, id: SubscriberId) {
        wake(&mut self.subscribers, &mut self.ready, id);
    }

    /// The next message for the center.
    pub fn poll_up(&mut self) -> Option<Up> {
        self.around.outbox.pop_front()
    }

    /// The next channel that this shard has begun or ceased to need.
    pub fn poll_interest(&mut self) -> Option<Interest> {
        self.around.audiences.interests.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn next_deadline(&self) -> Option<Instant> {
        let Surroundings { audiences, roster, recalls_due, .. } = &self.around;
        let paced = self.paced.front().map(|(at, _)| *at);
        [self.report_due(), paced, roster.next_pull_expiry(), audiences.next_deadline(), *recalls_due]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some((_, id)) = self.paced.pop_front_if(|(at, _)| *at <= now) {
            if self.subscribers.get_mut(id).is_some_and(|paced| std::mem::take(&mut paced.waits_for_pace)) {
                self.wake(id);
            }
        }
        self.around.roster.expire_pulls(now);
        self.around.audiences.drop_deserted(now);
        if self.around.recalls_due.take_if(|at| *at <= now).is_some() {
            self.expire_recalls(now);
        }
        if self.report_due().is_some_and(|at| at <= now) {
            self.report_now(now);
        }
    }

    /// Reports all that has been heard, without waiting for more.
    pub fn report_now(&mut self, now: Instant) {
        if self.around.link == Link::Up {
            self.around.outbox.extend(self.around.roster.take_reports(now).into_iter().map(Up::Report));
        }
    }

    fn report_due(&self) -> Option<Instant> {
        self.around
            .roster
            .report_due(self.around.awaited + self.ready.len())
            .filter(|_| self.around.link == Link::Up)
    }

    fn expire_recalls(&mut self, now: Instant) {
        for id in std::mem::take(&mut self.around.audiences.recalling) {
            if self.around.audiences[id].recalls.expire(now) {
                self.wake_audience(id);
            }
            if !self.around.audiences[id].recalls.is_empty() {
                self.around.audiences.recalling.insert(id);
                self.around.recalls_due = Some(now + RECALL_REVIEW_PERIOD);
            }
        }
    }

    fn wake_audience(&mut self, audience: audience::AudienceId) {
        for (_, id) in &self.around.audiences[audience].members {
            wake(&mut self.subscribers, &mut self.ready, *id);
        }
    }
}

fn wake(subscribers: &mut Slab<Subscriber>, ready: &mut VecDeque<SubscriberId>, id: SubscriberId) {
    if subscribers.get_mut(id).is_some_and(|subscriber| !std::mem::replace(&mut subscriber.ready, true)) {
        ready.push_back(id);
    }
}
