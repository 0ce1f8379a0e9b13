//! Who gets which update, and what they answered: a state machine without I/O.
//!
//! A relay has one [`Shard`] for each worker thread. All streams, pulls and answers of one edge id go to the
//! same shard, so shards share nothing that changes. The worker takes a subscriber from
//! [`Shard::next_ready`], and calls [`Shard::next_delivery`] for as long as that subscriber's socket has
//! room.
//!
//! - What comes in: `edges.rs` has the calls for subscribers, and `events.rs` those for replication.
//! - Updates go down: a `subscription` is a member of its channel's `audience`. `resume` finds where it
//!   starts, `pace` and `expiries` may hold it back, and a `delivery` is what it is sent.
//! - Answers go up: each edge has a `slot` in the `slot_table`. When the `report_timer` is due, the changed
//!   slots go into a `draft` of the next report.

mod audience;
mod context;
mod delivery;
mod draft;
mod edges;
mod events;
mod expiries;
mod lookups;
mod notice;
mod pace;
mod report_timer;
mod resume;
mod slot;
mod slot_results;
mod slot_table;
mod subscription;
#[cfg(test)]
mod tests;
mod unpublished;

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroU32,
    time::{Duration, Instant},
};

use context::{Context, Link};
pub use delivery::{Delivery, Difference};
use deltafan_core::{EdgeId, Profile, Region, TokenId, UpdateKey, Version};
use deltafan_link::Up;
use deltafan_server::quota::Limit;
use expiries::CenterTime;
pub use notice::{EdgeError, Notice};
use slab::Slab;
use smallvec::SmallVec;
use subscription::Subscription;

use crate::replication::Interest;

/// A subscriber that lets more notices than this pile up loses the oldest.
const MAX_NOTICES: usize = 128;
const LOOKUP_REVIEW_PERIOD: Duration = Duration::from_secs(1);

/// Names a subscriber until it disconnects; then the number is used again.
pub type SubscriberId = usize;

/// What a shard needs to know of the relay's configuration.
#[derive(Clone, Debug)]
pub struct ShardSettings {
    /// Its number, from 0.
    pub shard: u32,
    pub region: Region,
    pub max_subscriptions: usize,
    /// The limit on the channels that subscribers follow, published or not.
    pub max_channels: Limit,
    /// The limit on slots, each of which is one edge on one channel. The slots of edges that left while the
    /// center was away count too.
    pub max_slots: Limit,
}

/// Who is at the other end of a stream or a pull.
#[derive(Clone, Debug)]
pub struct Identity {
    /// `None` for an observer.
    pub edge: Option<EdgeId>,
    pub profile: Profile,
    /// The edge itself skips messages that have expired, so it may be sent a version that still holds one.
    pub checks_expiry: bool,

    /// A number that is the same on all streams of one running client. It tells a reconnect apart from a
    /// second machine with the same edge id.
    pub instance: Option<NonZeroU32>,
    /// The key with which it checks signatures.
    pub key: UpdateKey,
    /// The token that its use of the relay is counted against.
    pub token: TokenId,
    /// The token may use only this one edge id.
    pub token_is_bound: bool,
}

/// How a subscriber is connected, which decides how long its edge is online.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriberKind {
    /// A WebSocket or SSE stream: the edge is online while it lasts.
    Stream,
    /// One pull or long poll: the edge stays online for a while after it.
    Pull,
    /// A long poll that an audit may end, as an update does.
    AuditedPull,
}

#[derive(Debug)]
struct Subscriber {
    identity: Identity,
    kind: SubscriberKind,
    subscriptions: SmallVec<[Subscription; 1]>,
    /// The subscription to try first, so that a busy channel does not starve the others.
    turn: u32,
    /// It is listed in [`Shard::ready`].
    ready: bool,
    /// It is listed in [`Shard::paced`].
    waits_for_pace: bool,
    /// Its socket has not yet taken the last delivery.
    receiving: bool,
}

/// A share of the relay's subscribers.
#[derive(Debug)]
pub struct Shard {
    settings: ShardSettings,
    subscribers: Slab<Subscriber>,
    /// The subscribers that may have something to be sent.
    ready: VecDeque<SubscriberId>,
    /// The notices that are waiting to be sent. They are not a field of the subscriber, because nearly all
    /// subscribers have none.
    notices: BTreeMap<SubscriberId, VecDeque<Notice>>,
    /// The subscribers with an update that is held back, each with the time at which to try again.
    paced: VecDeque<(Instant, SubscriberId)>,
    context: Context,
}

impl Shard {
    /// A shard with no subscribers, on a relay that is not yet linked.
    pub fn new(settings: ShardSettings) -> Self {
        let context = Context::new(&settings);
        Self {
            settings,
            subscribers: Slab::new(),
            ready: VecDeque::new(),
            notices: BTreeMap::new(),
            paced: VecDeque::new(),
            context,
        }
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
        let first = Some(subscriber.turn as usize).filter(|turn| *turn < count).unwrap_or(0);
        for index in (first..count).chain(0..first) {
            let subscription = &mut subscriber.subscriptions[index];
            if let Some(delivery) = subscription.next(&subscriber.identity, &mut self.context, now) {
                subscriber.turn = index as u32 + 1;
                return Some(delivery);
            }
            if !subscription.held {
                self.context.audiences[subscription.audience].wait_for_view(id, &mut subscription.listed_for);
            } else if !std::mem::replace(&mut subscriber.waits_for_pace, true) {
                self.paced.push_back((now + pace::FIRST_HOLD, id));
            }
        }
        let notices = self.notices.get_mut(&id)?;
        let mut notice = notices.pop_front();
        if notices.is_empty() {
            self.notices.remove(&id);
        }
        if let Some(Notice::Pong(versions)) = &mut notice {
            *versions = Version::sum(subscriber.subscriptions.iter().map(Subscription::version));
        }
        notice.map(Delivery::from)
    }

    /// Takes the center's time, in Unix milliseconds. Until then, any message may have expired.
    pub fn set_center_time(&mut self, center_ms: u64, now: Instant) {
        self.context.center_time = Some(CenterTime { center_ms, at: now });
    }

    /// Says whether a delivery is still on its way into the subscriber's socket.
    pub fn set_receiving(&mut self, id: SubscriberId, receiving: bool) {
        if let Some(subscriber) = self.subscribers.get_mut(id) {
            subscriber.receiving = receiving;
        }
    }

    /// Queues a message for a subscriber, behind the updates that are due to it.
    pub fn notify(&mut self, id: SubscriberId, notice: Notice) {
        if self.subscribers.contains(id) {
            let notices = self.notices.entry(id).or_default();
            if notices.len() == MAX_NOTICES {
                notices.pop_front();
            }
            notices.push_back(notice);
            self.wake(id);
        }
    }

    /// Makes [`Self::next_ready`] come back to a subscriber.
    pub fn wake(&mut self, id: SubscriberId) {
        wake(&mut self.subscribers, &mut self.ready, id);
    }

    /// The next message for the center.
    pub fn poll_up(&mut self) -> Option<Up> {
        self.context.outbox.pop_front()
    }

    /// The next channel that this shard has begun or ceased to need.
    pub fn poll_interest(&mut self) -> Option<Interest> {
        self.context.audiences.interests.pop_front()
    }

    /// When to call [`Self::handle_timeout`].
    pub fn next_deadline(&self) -> Option<Instant> {
        let Context { audiences, slot_table, lookups_due, .. } = &self.context;
        let paced = self.paced.front().map(|(at, _)| *at);
        [self.report_due(), paced, slot_table.next_pull_expiry(), audiences.next_deadline(), *lookups_due]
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
        self.context.slot_table.expire_pulls(now);
        self.context.audiences.drop_deserted(now);
        if self.context.lookups_due.take_if(|at| *at <= now).is_some() {
            self.expire_lookups(now);
        }
        if self.report_due().is_some_and(|at| at <= now) {
            self.report_now(now);
        }
    }

    /// Says in all later reports that the relay is stopping.
    pub fn begin_drain(&mut self, now: Instant) {
        self.report_now(now);
        self.context.slot_table.begin_drain();
    }

    /// Reports all that has been heard, without waiting for more.
    pub fn report_now(&mut self, now: Instant) {
        if self.context.link == Link::Reporting {
            let reports = self.context.slot_table.take_reports(now);
            self.context.outbox.extend(reports.into_iter().map(Up::Report));
        }
    }

    fn report_due(&self) -> Option<Instant> {
        // A subscriber that is ready is about to be sent an update, and so will answer too.
        let awaited = self.context.awaited + self.ready.len();
        self.context.slot_table.report_due(awaited).filter(|_| self.context.link == Link::Reporting)
    }

    fn expire_lookups(&mut self, now: Instant) {
        for id in std::mem::take(&mut self.context.audiences.with_lookups) {
            if self.context.audiences[id].lookups.expire(now) {
                self.wake_audience(id);
            }
            if !self.context.audiences[id].lookups.is_empty() {
                self.context.audiences.with_lookups.insert(id);
                self.context.lookups_due = Some(now + LOOKUP_REVIEW_PERIOD);
            }
        }
    }

    fn wake_audience(&mut self, audience: audience::AudienceId) {
        for (_, id) in &self.context.audiences[audience].members {
            wake(&mut self.subscribers, &mut self.ready, *id);
        }
    }
}

/// [`Shard::wake`], for callers that have borrowed another part of the shard.
fn wake(subscribers: &mut Slab<Subscriber>, ready: &mut VecDeque<SubscriberId>, id: SubscriberId) {
    if subscribers.get_mut(id).is_some_and(|subscriber| !std::mem::replace(&mut subscriber.ready, true)) {
        ready.push_back(id);
    }
}
