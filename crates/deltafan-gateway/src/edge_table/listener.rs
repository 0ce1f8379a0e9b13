//! A poll's or a connection's hold on the items that its client listens to.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, Labels};
use deltafan_server::HttpError;
use tokio::{sync::futures::Notified, time::timeout_at};

use super::EdgeTable;
use crate::{
    edge::{Edge, Item, Lacking, Receipt},
    refusal::unavailable,
    view::View,
};

/// How long a request waits for the relay to hear about a channel. Clients give up on a read after 3 s.
const CENTER_PATIENCE: Duration = Duration::from_millis(2500);
/// An edge loses labels at most this often. Processes that share an edge and differ in their labels would
/// otherwise make it join again at every request.
const RELABEL_PAUSE: Duration = Duration::from_secs(15);

/// One poll or connection that listens to some items. Dropping it ends their watches, unless another listener of
/// the edge has them too.
pub(crate) struct Listener {
    handle: Handle,
    /// These are sorted.
    items: Vec<Item>,
    /// How long the watches last after this is dropped.
    linger: Duration,
    /// The last delivery that [`Self::lacking`] has looked at.
    seen: u64,
}

/// A reference to an edge. Unlike a [`Listener`], it keeps none of the edge's watches alive.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) edges: Arc<EdgeTable>,
    pub(super) edge: Arc<Edge>,
}

impl Listener {
    pub(super) fn new(handle: Handle) -> Self {
        Self { handle, items: Vec::new(), linger: Duration::ZERO, seen: 0 }
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(crate) fn items(&self) -> &[Item] {
        &self.items
    }

    /// The items that the client lacks. One counts as new if it has changed since the last call.
    pub(crate) fn lacking(&mut self) -> Vec<Lacking<'_>> {
        self.handle.edge.state.lock().watches.lacking(&self.items, &mut self.seen)
    }

    /// Adds all of `items` at once, so that no version is acked for the first few alone.
    pub(crate) fn watch<'a>(&mut self, items: impl IntoIterator<Item = &'a Item>) -> Result<(), HttpError> {
        let now = Instant::now();
        let Handle { edges, edge } = &self.handle;
        edges.change(edge, |state| {
            state.check_not_ended()?;
            for item in items {
                if let Err(place) = self.items.binary_search(item) {
                    edges.make_room(state, item)?;
                    state.watches.add(item, now);
                    self.items.insert(place, item.clone());
                }
                state.watches.retry(&item.channel);
            }
            self.items.shrink_to_fit();
            Ok(())
        })
    }

    pub(crate) fn unwatch<'a>(&mut self, items: impl IntoIterator<Item = &'a Item>) {
        let now = Instant::now();
        self.handle.edges.change(&self.handle.edge, |state| {
            for item in items {
                if let Ok(place) = self.items.binary_search(item) {
                    state.watches.remove(&self.items.remove(place), now);
                }
                state.watches.stop_lingering(item, now);
            }
            state.watches.expire(now);
        });
    }

    /// Drops the listener, but keeps its watches for this long, for the client's next poll.
    pub(crate) fn leave_for(mut self, linger: Duration) {
        self.linger = linger;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let now = Instant::now();
        self.handle.edges.change(&self.handle.edge, |state| {
            for item in &self.items {
                state.watches.remove(item, now + self.linger);
            }
            state.watches.expire(now);
        });
    }
}

impl Handle {
    /// Resolves once the client lacks something new, or the edge has ended.
    ///
    /// Call this before looking at the edge, or a change between the look and the wait is missed.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.edge.changed.notified()
    }

    /// Fails with the cause if the edge has ended.
    pub(crate) fn check(&self) -> Result<(), HttpError> {
        self.edge.state.lock().check_not_ended()
    }

    pub(crate) fn follows(&self, channel: &ChannelName) -> bool {
        self.edge.state.lock().watches.follows(channel)
    }

    /// What the edge is to have of a channel that it follows. It waits for that only briefly after `asked_at`.
    pub(crate) async fn view(&self, channel: &ChannelName, asked_at: Instant) -> Result<View, HttpError> {
        loop {
            let changed = self.changed();
            self.check()?;
            if let Some(view) = self.edge.state.lock().watches.view(channel) {
                return view;
            }
            // The timer is boxed, so that it does not enlarge every poll that waits.
            Box::pin(timeout_at((asked_at + CENTER_PATIENCE).into(), changed)).await.map_err(|_| {
                unavailable(format!("this relay is still fetching the channel {channel}; try again"))
            })?;
        }
    }

    pub(crate) fn lacks(&self, item: &Item) -> bool {
        matches!(self.receipt(item), Some(Receipt::Lacks | Receipt::Sent))
    }

    pub(crate) fn receipt(&self, item: &Item) -> Option<Receipt> {
        self.edge.state.lock().watches.receipt(item).cloned()
    }

    /// Takes the labels of a request that carries all of its client's, unless the edge has just lost some.
    pub(crate) fn relabel(&self, labels: &Labels) {
        self.edges.change(&self.edge, |state| {
            if state.who.labels != *labels
                && state.relabelled_at.is_none_or(|at| at.elapsed() >= RELABEL_PAUSE)
            {
                state.relabelled_at = Some(Instant::now());
                state.rejoin_with(labels);
            }
        });
    }

    pub(crate) fn has_labels(&self, labels: &Labels) -> bool {
        self.edge.state.lock().who.labels == *labels
    }

    /// Whether the client has ever shown that it can confirm what it is sent. `shows_now` is remembered.
    pub(crate) fn can_confirm(&self, shows_now: bool) -> bool {
        let mut state = self.edge.state.lock();
        state.can_confirm |= shows_now;
        state.can_confirm
    }

    /// Notes whether the client has the item's value in `view`.
    pub(crate) fn note(&self, item: &Item, view: &View, receipt: Receipt) {
        self.edges.change(&self.edge, |state| state.watches.note(item, view, receipt));
    }
}
