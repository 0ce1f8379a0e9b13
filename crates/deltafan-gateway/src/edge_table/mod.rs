//! The table of the gateways' edges. A client instance has an edge for as long as it listens to something.

mod listener;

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
pub(crate) use listener::{Handle, Listener};
use parking_lot::Mutex;

use crate::{
    edge::{Edge, Item, State},
    refusal::unavailable,
    relay::Relay,
    settings::Settings,
    view::View,
    who::Who,
};

pub(crate) const MAX_WATCHES_PER_EDGE: usize = 4096;
const REVIEW_PERIOD: Duration = Duration::from_secs(1);
const REVIEWS_PER_YIELD: usize = 512;
/// The relay keeps nothing about an unpublished name that nobody follows. So after a read of one, the gateway goes
/// on following it for this long, and the next read need not wait for the center.
const UNPUBLISHED_LINGER: Duration = Duration::from_secs(15);

/// An edge's key in the table. An observer has no id, so it goes by its number.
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
pub(crate) struct EdgeTable {
    relay: Arc<dyn Relay>,
    settings: Settings,
    table: Mutex<HashMap<Name, Arc<Edge>>>,
    /// The quota of watches, by the id of their token.
    watches: Mutex<Quota<String>>,
    next_number: AtomicU64,
}

impl EdgeTable {
    pub(crate) fn new(relay: Arc<dyn Relay>, settings: Settings) -> Self {
        Self { relay, settings, table: Mutex::default(), watches: Mutex::default(), next_number: 0.into() }
    }

    /// Adds a listener to `who`'s edge. It makes that edge if there is none.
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

    /// Gives the edge any new labels of `who`, and returns a handle to it.
    ///
    /// This never removes a label, because some labels come only with some requests. [`Handle::relabel`] can.
    fn update(self: &Arc<Self>, edge: Arc<Edge>, who: &Who) -> Handle {
        self.change(&edge, |state| {
            if state.who.labels != who.labels && who.labels.includes(&state.who.labels) {
                state.rejoin_with(&who.labels);
            }
        });
        Handle { edges: Arc::clone(self), edge }
    }

    /// What a read by `who` gets. If `edge` follows the channel, that is the version which the edge was given.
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
        // The relay does not follow the channel yet. An observer makes it do so.
        let mut observer = self.listen(&Who::observer(Arc::clone(&who.claims)));
        observer.watch([&Item { channel: channel.clone(), key: None }])?;
        let stable = observer.handle().view(channel, asked_at).await;
        let view = stable.map(|stable| self.relay.view(who, channel).unwrap_or(stable));
        if !view.as_ref().is_ok_and(|view| view.content.is_some()) {
            observer.leave_for(UNPUBLISHED_LINGER);
        }
        view
    }

    /// Changes an edge. Then it gives back the quota of any watches that have ended, and calls the relay if the
    /// edge has steps for it.
    fn change<T>(&self, edge: &Arc<Edge>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = edge.state.lock();
        let result = change(&mut state);
        let freed = state.counted - state.watches.len();
        if freed > 0 {
            self.watches.lock().give_back(Some(&state.who.claims.id), freed);
            state.counted -= freed;
        }
        let is_due = if state.ended.is_some() { state.has_joined } else { state.watches.is_due() };
        if is_due && !state.is_queued {
            state.is_queued = true;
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
        let mut quota = self.watches.lock();
        let token = Some(&state.who.claims.id);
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
                for edge in some {
                    self.review(edge, now);
                }
                tokio::task::yield_now().await;
            }
        }
    }

    /// Ends the edge if its token no longer works, or if it has listened to nothing for two reviews in a row.
    fn review(&self, edge: &Arc<Edge>, now: Instant) {
        // The table stays locked, so that no new listener finds the edge just as it ends.
        let mut table = self.table.lock();
        let has_ended = self.change(edge, |state| {
            state.watches.expire(now);
            // Waiting for a second review gives a new listener a whole period to add its first watch.
            let was_idle = std::mem::replace(&mut state.is_idle, state.watches.len() == 0);
            let cause = match self.relay.recheck(&state.who.claims) {
                Ok(()) if was_idle && state.is_idle => unavailable("the client listens to nothing"),
                Ok(()) => return false,
                Err(refusal) => refusal,
            };
            state.ended = Some(Box::new(cause));
            state.watches = Default::default();
            true
        });
        if has_ended {
            table.remove(&Name::of(edge));
            edge.changed.notify_waiters();
        }
    }
}
