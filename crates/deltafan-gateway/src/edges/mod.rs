//! The relay's client instances. Each is an edge for as long as it listens to something.

mod edge;
mod listener;
mod watches;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, EdgeId};
use deltafan_server::{HttpError, quota::Quota};
pub use edge::Edge;
use edge::State;
pub(crate) use listener::{Handle, Listener};
use parking_lot::Mutex;
pub use watches::Step;
pub(crate) use watches::{Item, Receipt};

use crate::{Relay, Settings, View, Who, unavailable};

pub(crate) const MAX_WATCHES_PER_EDGE: usize = 4096;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
const REVIEWS_PER_YIELD: usize = 512;
/// The relay keeps nothing of a name that is no channel, so the gateway follows it on for the next read.
const UNPUBLISHED_LINGER: Duration = Duration::from_secs(15);

#[derive(PartialEq, Eq, Hash)]
enum Name {
    Edge(EdgeId),
    Observer(u64),
}

impl Name {
    fn of(edge: &Edge) -> Self {
        edge.id().cloned().map_or(Self::Observer(edge.number()), Self::Edge)
    }
}

/// The locks are taken in this order: the table, an edge, the quota.
pub(crate) struct Edges {
    relay: Arc<dyn Relay>,
    settings: Settings,
    table: Mutex<HashMap<Name, Arc<Edge>>>,
    watches: Mutex<Quota<String>>,
    next_number: AtomicU64,
}

impl Edges {
    pub(crate) fn new(relay: Arc<dyn Relay>, settings: Settings) -> Self {
        Self { relay, settings, table: Mutex::default(), watches: Mutex::default(), next_number: 0.into() }
    }

    /// A listener of `who`'s edge, which is new if need be.
    pub(crate) fn listen(self: &Arc<Self>, who: &Who) -> Listener {
        let mut table = self.table.lock();
        let known = who.edge.clone().and_then(|id| table.get(&Name::Edge(id)).cloned());
        let edge = known.unwrap_or_else(|| {
            let edge = Arc::new(Edge::new(self.next_number.fetch_add(1, Ordering::Relaxed), who.clone()));
            table.insert(Name::of(&edge), Arc::clone(&edge));
            edge
        });
        edge.state.lock().is_idle = false;
        drop(table);
        Listener::new(self.update(edge, who))
    }

    /// `who`'s edge, if it is listening here.
    pub(crate) fn find(self: &Arc<Self>, who: &Who) -> Option<Handle> {
        let edge = Arc::clone(self.table.lock().get(&Name::Edge(who.edge.clone()?))?);
        Some(self.update(edge, who))
    }

    /// Some labels come only with some requests, so this only adds. See [`Handle::relabel`].
    fn update(self: &Arc<Self>, edge: Arc<Edge>, who: &Who) -> Handle {
        self.change(&edge, |state| {
            if state.who.labels != who.labels && who.labels.includes(&state.who.labels) {
                state.rejoin_with(&who.labels);
            }
        });
        Handle { edges: Arc::clone(self), edge }
    }

    /// What a read by `who` gets. If `edge` follows the channel, that is the version which it was told of.
    pub(crate) async fn read(
        self: &Arc<Self>,
        who: &Who,
        edge: Option<&Handle>,
        channel: &ChannelName,
    ) -> Result<View, HttpError> {
        let asked_at = Instant::now();
        if let Some(edge) = edge.filter(|edge| edge.follows(channel)) {
            return edge.view(channel, asked_at).await;
        }
        if let Some(view) = self.relay.view(who, channel) {
            return Ok(view);
        }
        let mut observer = self.listen(&Who::observer(Arc::clone(&who.claims)));
        observer.watch([&Item { channel: channel.clone(), key: None }])?;
        let stable = observer.handle().view(channel, asked_at).await;
        let view = stable.map(|stable| self.relay.view(who, channel).unwrap_or(stable));
        if !view.as_ref().is_ok_and(|view| view.content.is_some()) {
            observer.leave_for(UNPUBLISHED_LINGER);
        }
        view
    }

    /// Changes an edge, and sees to what follows from that.
    fn change<T>(&self, edge: &Arc<Edge>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = edge.state.lock();
        let result = change(&mut state);
        let freed = state.counted - state.watches.len();
        if freed > 0 {
            self.watches.lock().give_back(Some(&state.who.claims.id), freed);
            state.counted -= freed;
        }
        let is_due = if state.ended.is_some() { state.has_joined } else { state.watches.is_due() };
        if is_due && !std::mem::replace(&mut state.is_queued, true) {
            drop(state);
            self.relay.attend(edge);
        }
        result
    }

    /// Counts `item` against the limits, unless the edge watches it already.
    fn make_room(&self, state: &mut State, item: &Item) -> Result<(), HttpError> {
        if state.watches.receipt(item).is_some() {
            return Ok(());
        }
        let max_channels = self.settings.max_subscriptions;
        let too_many =
            |what| HttpError::bad_request("too_many_subscriptions", format!("a client may listen to {what}"));
        if !state.watches.follows(&item.channel) && state.watches.channels() >= max_channels {
            return Err(too_many(format!("{max_channels} channels (--max-subscriptions)")));
        }
        if state.counted >= MAX_WATCHES_PER_EDGE {
            return Err(too_many(format!("{MAX_WATCHES_PER_EDGE} configurations")));
        }
        let (mut quota, token) = (self.watches.lock(), Some(&state.who.claims.id));
        quota.check(token, 1, self.settings.max_watches).map_err(|_| {
            unavailable("this relay's clients listen to all that --max-slots or --max-slots-per-token allows")
        })?;
        quota.take(token, 1);
        state.counted += 1;
        Ok(())
    }

    pub(crate) async fn keep_reviewing(&self) {
        loop {
            tokio::time::sleep(REVIEW_PERIOD).await;
            let edges: Vec<_> = self.table.lock().values().cloned().collect();
            for some in edges.chunks(REVIEWS_PER_YIELD) {
                let now = Instant::now();
                some.iter().for_each(|edge| self.review(edge, now));
                tokio::task::yield_now().await;
            }
        }
    }

    fn review(&self, edge: &Arc<Edge>, now: Instant) {
        // Held, so that no listener finds an edge as it ends.
        let mut table = self.table.lock();
        let has_ended = self.change(edge, |state| {
            state.watches.expire(now);
            // A new listener has had a whole period to add its first watch.
            let was_idle = std::mem::replace(&mut state.is_idle, state.watches.len() == 0);
            let ending = match self.relay.recheck(&state.who.claims) {
                Ok(()) if was_idle && state.is_idle => unavailable("the client listens to nothing"),
                Ok(()) => return false,
                Err(refusal) => refusal,
            };
            (state.ended, state.watches) = (Some(Box::new(ending)), Default::default());
            true
        });
        if has_ended {
            table.remove(&Name::of(edge));
            edge.changed.notify_waiters();
        }
    }
}
